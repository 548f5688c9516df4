"""Files as annotation tools, spreadsheets and public data sets write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muap_fast.errors import DataError
from tests.support.data_builders import make_solid_image, read_test_dataset, write_csv, write_file, write_jsonl
from tests.support.sample_tables import (
    REFERENCE_CSV,
    REFERENCE_OBJECTS,
    REFERENCE_SHEET,
    assert_matches_reference,
    write_workbook,
)

NESTED_COLUMNS = {"image_column": "data.image", "text_column": "data.text"}


def make_annotation(*choices, was_cancelled=False):
    return {"was_cancelled": was_cancelled, "result": [{"type": "choices", "value": {"choices": list(choices)}}]}


def make_task(name, *annotations):
    return {"data": {"image": f"{name}.png", "text": name}, "annotations": list(annotations)}


@pytest.mark.parametrize(
    ("preamble", "delimiter"),
    [
        ("sep=;\n", ";"),
        ("sep=^\r\n", "^"),
        ("My samples\n", ","),
        ('"Shop, 2024";;\n\nText\n', ";"),
        ('5" disks\n', "\t"),
    ],
)
def test_lines_above_header_are_skipped(tmp_path, preamble, delimiter):
    dataset = read_test_dataset(
        write_file(
            tmp_path / "a.csv", preamble + REFERENCE_CSV.replace(",", delimiter).replace(f"two{delimiter}", "two,")
        )
    )
    assert_matches_reference(dataset, tmp_path)
    assert (dataset.splits["train"].origin.lines - preamble.count("\n")).tolist() == [2, 3, 5]


def test_sheet_rows_above_header_are_skipped(tmp_path):
    write_workbook(tmp_path / "train.xlsx", items=[["Shop items"], [], ["Exported", "today"], *REFERENCE_SHEET])
    assert_matches_reference(read_test_dataset(tmp_path), tmp_path)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("name", "document"), [("train.txt", REFERENCE_OBJECTS), ("a.json", {"v": 1, "items": REFERENCE_OBJECTS})]
)
def test_json_document_with_one_list_matches_reference(tmp_path, name, document, indent):
    assert_matches_reference(
        read_test_dataset(write_file(tmp_path / name, json.dumps(document, indent=indent))), tmp_path
    )


def test_json_object_with_a_list_per_split(tmp_path):
    dataset = read_test_dataset(
        write_file(tmp_path / "a.json", json.dumps({"train": REFERENCE_OBJECTS[:2], "test": REFERENCE_OBJECTS[2:]}))
    )
    assert {name: split.ids for name, split in dataset.splits.items()} == {"train": ["007", "8"], "test": ["9"]}


@pytest.mark.parametrize("make_column", [list, lambda cells: dict(enumerate(cells))])
def test_json_object_of_columns(tmp_path, make_column):
    document = {name: make_column([row.get(name) for row in REFERENCE_OBJECTS]) for name in REFERENCE_OBJECTS[0]}
    assert_matches_reference(read_test_dataset(write_file(tmp_path / "a.json", json.dumps(document))), tmp_path)


def test_coco_lists_are_joined(tmp_path):
    document = {
        "images": [{"id": 5, "file_name": "a.png"}, {"id": 6, "file_name": "b.png"}],
        "annotations": [{"image_id": 5, "category_id": 1}, {"image_id": 5, "category_id": 2, "caption": "pets"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    train = read_test_dataset(write_file(tmp_path / "a.json", json.dumps(document))).splits["train"]
    assert (train.ids, train.texts, train.labels) == (["5", "6"], ["pets", None], [("cat", "dog"), ()])


@pytest.mark.parametrize("label_column", ["annotations", "annotations.0.result.0.value.choices.0"])
@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_nested_fields_by_dotted_names(tmp_path, suffix, label_column):
    tasks = [make_task(name, make_annotation(name.upper())) for name in "ab"]
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(tasks), path)
    elif suffix == "csv":
        write_csv(path, [tasks[0], *map(dict.values, tasks)])
    else:
        write_file(path, json.dumps(tasks))
    dataset = read_test_dataset(path, label_column=label_column, **NESTED_COLUMNS)
    train = dataset.splits["train"]
    assert (train.texts, train.labels, dataset.multilabel) == (["a", "b"], [("A",), ("B",)], False)
    assert train.images == [f"{tmp_path}/a.png", f"{tmp_path}/b.png"]
    with pytest.raises(DataError, match=r"no field 'body' in the column 'data' \(--text-column\)"):
        read_test_dataset(path, image_column="data.image", text_column="data.body")


def test_error_lists_nested_fields(tmp_path):
    with pytest.raises(DataError, match=r"'data\.image', 'data\.text'"):
        read_test_dataset(write_file(tmp_path / "a.json", json.dumps([make_task("a")])))


def test_conflicting_annotations_are_a_bad_row(tmp_path):
    tasks = [
        make_task("a", make_annotation("x"), make_annotation("y", was_cancelled=True)),
        make_task("b", make_annotation("x"), make_annotation("y")),
        make_task("c"),
    ]
    dataset = read_test_dataset(
        write_file(tmp_path / "a.json", json.dumps(tasks)), label_column="annotations", **NESTED_COLUMNS
    )
    assert (dataset.splits["train"].labels, dataset.multilabel) == ([("x",)], False)
    assert ["disagree (x and y)" in str(row.cause) for row in dataset.bad_rows] == [True, False]


def test_choices_object_in_a_csv_cell(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["text", "label"], ["t", "a"], ["t", '{"choices": ["b", "a"]}']])
    assert read_test_dataset(path).splits["train"].labels == [("a",), ("a", "b")]


def test_caption_files_in_class_directories_give_texts(tmp_path):
    captions = {"cat/1.txt": "a cat\n", "cat/2.png.txt": "a kitten", "train/1.txt": "0 0.5 0.5 0.2 0.2\n"}
    for name, content in (
        captions | dict.fromkeys(["cat/1.png", "cat/2.png", "train/1.png"], make_solid_image(1))
    ).items():
        write_file(tmp_path / name, content)
    assert read_test_dataset(tmp_path).splits["train"].texts == ["a cat", "a kitten", None]
    for settings in ({"text_column": ""}, {"reader_version": 1}):
        assert read_test_dataset(tmp_path, **settings).splits["train"].texts == [None] * 3


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_caption_files_give_texts_to_table_without_text_column(tmp_path, suffix):
    write_file(tmp_path / "1.txt", "a cat")
    rows = [{"image": "1.png", "label": "a"}, {"image": "2.png", "label": "b"}]
    write_csv(tmp_path / "a.csv", [rows[0], *map(dict.values, rows)])
    write_jsonl(tmp_path / "a.jsonl", rows)
    assert read_test_dataset(tmp_path / f"a.{suffix}").splits["train"].texts == ["a cat", None]
    assert read_test_dataset(tmp_path / f"a.{suffix}", text_column="").splits["train"].texts == [None, None]


def test_id_resolves_to_first_numbered_image(tmp_path):
    for name in ("b-1.jpg", "b-2.jpg", "c_0.png", "c_1.png"):
        write_file(tmp_path / "train_images" / name, make_solid_image(1))
    write_file(tmp_path / "train.csv", "image,text,label\na,t,0\nb,t,1\nc,t,0\nNULL,t,1")
    expected = [f"{tmp_path}/train_images/{name}" for name in ("a", "b-1.jpg", "c_0.png")]
    assert read_test_dataset(tmp_path).splits["train"].images == [*expected, None]
