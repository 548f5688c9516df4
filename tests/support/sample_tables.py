"""One table of three rows in several formats, and writers for the readers' tests."""

import json

from tests.support.data_builders import make_solid_image, write_file, write_jsonl

REFERENCE_CSV = 'id,image,text,label\n007,a/1.png,Na,cat\n8,,"two, ""short""\nlines",dog\n9,a/2.png,,cat\n'
REFERENCE_OBJECTS = [
    {"id": "007", "image": "a/1.png", "text": "Na", "label": "cat"},
    {"id": 8, "text": 'two, "short"\nlines', "label": "dog"},
    {"id": 9, "image": "a/2.png", "text": None, "label": "cat"},
]
REFERENCE_SHEET = [
    ["ID", "image", "text", "label"],
    *([row["id"], row.get("image"), row["text"], row["label"]] for row in REFERENCE_OBJECTS),
]


def assert_matches_reference(dataset, directory):
    """Asserts that `dataset` has the rows of `REFERENCE_CSV`, with image paths that start from `directory`."""
    train = dataset.splits["train"]
    assert train.ids == ["007", "8", "9"]
    assert train.texts == ["Na", 'two, "short"\nlines', None]
    assert train.images == [f"{directory}/a/1.png", None, f"{directory}/a/2.png"]
    assert train.missing_mask.tolist() == [0, 2, 1]
    assert dataset.classes == ("cat", "dog")
    assert dataset.encode_targets("train").tolist() == [0, 1, 0]
    assert dataset.bad_rows == ()


def get_joined_labels(dataset, split="train"):
    """Returns the labels of each sample of `split`, joined by +."""
    return ["+".join(names) for names in dataset.splits[split].labels]


def write_workbook(path, **rows_by_sheet):
    import openpyxl  # slow to import

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def set_label_feature(table, feature):
    """Returns the Arrow `table` with the Hugging Face `feature` declared for its `label` column."""
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": {"label": feature}}})})


def write_hateful_memes(directory, file_stems):
    """Writes two rows for each of `file_stems`, with the stem as their text. The stem `test` has no labels."""
    for file_index, stem in enumerate(file_stems):
        rows = []
        for label in (0, 1):
            red_level = 10 * file_index + label
            image_path = f"img/{red_level:05}.png"
            write_file(directory / image_path, make_solid_image(red_level))
            row = {"id": red_level, "img": image_path, "text": stem}
            if stem != "test":
                row["label"] = label
            rows.append(row)
        write_jsonl(directory / f"{stem}.jsonl", rows)
