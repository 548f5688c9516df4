"""Turns pydantic's errors about a stored file into one line."""

from pydantic import ValidationError

MAX_QUOTED_LENGTH = 80  # characters of an untrusted file that a message repeats


def describe_validation_error(error: ValidationError) -> str:
    """Returns the key path and the cause of the first failure in `error`."""
    details = error.errors(include_url=False)[0]
    key_path = repr(".".join(map(str, details["loc"]))[:MAX_QUOTED_LENGTH])
    if details["type"] == "extra_forbidden":
        return f"it can't set {key_path}. If a later release wrote it, upgrade muap-fast"
    if details["type"] == "missing":
        return f"it lacks {key_path}"
    return f"{key_path}: {details['msg'].removeprefix('Value error, ')}"
