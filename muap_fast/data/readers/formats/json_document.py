"""Extracts one object for each row from a JSON file that is a single object."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from muap_fast.data.readers.file_names import parse_split_name
from muap_fast.errors import DataError


def _join_coco_lists(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns one object for each image, with its captions as `text` and its categories as `label`."""
    category_names = {category["id"]: category["name"] for category in document.get("categories") or ()}
    captions_by_image = defaultdict(list)
    labels_by_image = defaultdict(set)
    for annotation in document.get("annotations") or ():
        if "caption" in annotation:
            captions_by_image[annotation["image_id"]].append(annotation["caption"])
        if "category_id" in annotation:
            labels_by_image[annotation["image_id"]].add(category_names[annotation["category_id"]])
    is_multilabel = any(len(names) > 1 for names in labels_by_image.values())
    rows = []
    for image in document["images"]:
        names = sorted(labels_by_image.get(image["id"], ()))
        label = names if is_multilabel else next(iter(names), None)
        row = {"image": image["file_name"], "text": captions_by_image.get(image["id"]), "label": label} | image
        del row["file_name"]
        rows.append(row)
    return rows


def _join_split_lists(rows_by_split: Mapping[str, list[Any]]) -> list[Any]:
    """Concatenates the lists, and adds each object's key in `rows_by_split` to it as `split`."""
    joined_rows = []
    for split, rows in rows_by_split.items():
        joined_rows += [{"split": split} | row if isinstance(row, dict) else row for row in rows]
    return joined_rows


def transpose_columns(document: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Returns the rows of a `document` that has one list for each column, or one object as pandas writes it."""
    if len(document) < 2 or {type(column) for column in document.values()} not in ({list}, {dict}):
        return None
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in document.items()}
    row_keys = next(iter(columns.values())).keys()
    if any(column.keys() != row_keys for column in columns.values()):
        return None
    return [{name: column[key] for name, column in columns.items()} for key in row_keys]


def extract_rows(document: Mapping[str, Any], table_name: str) -> list[Any] | None:
    """Returns the rows of a COCO `document`, of its list for each split, or of its only list of objects, if any."""
    object_lists = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if not object_lists:
        return None
    has_image_list = "images" in object_lists and "file_name" in object_lists["images"][0]
    if has_image_list and document.keys() & {"annotations", "categories"}:
        try:
            return _join_coco_lists(document)
        except (KeyError, TypeError) as error:
            raise DataError(f"{table_name} is not valid COCO JSON: {type(error).__name__} {error}") from None
    if all(map(parse_split_name, object_lists)):
        return _join_split_lists(object_lists)
    if len(object_lists) > 1:
        keys = ", ".join(object_lists)
        raise DataError(f"{table_name} has several lists of objects ({keys}): join them into one array")
    return next(iter(object_lists.values()))
