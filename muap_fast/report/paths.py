"""Keeps absolute paths out of a report, which users share, and may attach to an anonymous submission."""

import re
from collections.abc import Collection

# A directory's name may contain spaces, but a slash after a space or a quote starts another path.
_DIRECTORY_PATTERN = re.compile(r"""(?<![\w./:])/(?:[^/:\n]*[^/\s'"(]/)+""")


def shorten_paths(values: Collection[str]) -> dict[str, str]:
    """Maps each absolute path in `values` to the fewest trailing components that keep all `values` distinct.

    Any other value maps to itself.
    """
    components_by_value = {}
    for value in values:
        is_path = value.startswith("/") and value.strip("/")
        components_by_value[value] = value.split("/") if is_path else [value]
    component_count = 1
    while True:
        names = {value: "/".join(components[-component_count:]) for value, components in components_by_value.items()}
        if len(set(names.values())) == len(names):
            return names
        component_count += 1


def redact_directories(message: str) -> str:
    """Replaces the directories of each absolute path in `message` with an ellipsis."""
    return _DIRECTORY_PATTERN.sub("…/", message)
