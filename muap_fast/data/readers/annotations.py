"""Reads labels from the annotations that Label Studio exports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from muap_fast.data.readers.cells import to_python_value
from muap_fast.data.readers.nested import decode_object

MAX_ANNOTATION_DEPTH = 8


def _iterate_choice_lists(value: Any, depth: int = 0) -> Iterator[list[Any]]:
    """Yields the list under each `choices` key in the nested `value`."""
    value = to_python_value(value)
    if isinstance(value, Mapping):
        choices = to_python_value(value.get("choices"))
        if isinstance(choices, list):
            yield choices
            return
        value = list(value.values())
    if isinstance(value, list) and depth < MAX_ANNOTATION_DEPTH:
        for child in value:
            yield from _iterate_choice_lists(child, depth + 1)


def _collect_choices(annotation: Any) -> tuple[str, ...]:
    return tuple(sorted({str(choice) for choices in _iterate_choice_lists(annotation) for choice in choices}))


def can_hold_objects(cells: Sequence[Any]) -> bool:
    """False if all of `cells` are integers, or strings that serialize no object or list."""
    if not set(map(type, cells)) <= {str, int}:
        return True
    return any(str(cell).lstrip().startswith(("{", "[")) for cell in set(cells))


def is_annotation_column(cells: Sequence[Any]) -> bool:
    """Whether each of `cells` is empty or a list of objects."""
    for cell in cells:
        value = to_python_value(decode_object(cell))
        is_empty = not value or value == "[]"
        if not is_empty and not (isinstance(value, list) and isinstance(value[0], Mapping)):
            return False
    return True


def extract_choices(cell: Any) -> Any:
    """Returns the label in `cell`: one choice, a list of several, or None. A cell without annotations is unchanged.

    Raises TypeError if the annotations of one task disagree.
    """
    if type(cell) is int or (type(cell) is str and "choices" not in cell and '"result"' not in cell):
        return cell
    value = to_python_value(decode_object(cell))
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, Mapping) for item in items):
        return cell
    if all("result" in item for item in items):
        annotations = [item["result"] for item in items if not item.get("was_cancelled")]
    elif next(_iterate_choice_lists(items), None) is not None:
        annotations = [items]
    else:
        return cell
    answers = set(map(_collect_choices, annotations)) - {()}
    if not answers:
        return None
    if len(answers) > 1:
        listing = " and ".join("+".join(answer) for answer in sorted(answers))
        raise TypeError(f"the annotations disagree ({listing}); select one, as with --label-column annotations.0")
    (choices,) = answers
    return list(choices) if len(choices) > 1 else choices[0]
