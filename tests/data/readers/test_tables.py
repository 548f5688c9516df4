"""Columns, rows and errors of a single table."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muap_fast.config.data import DatasetOptions, TableOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.readers.tables import TableReader
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from tests.support.data_builders import (
    get_red_levels,
    load_test_dataset,
    make_solid_image,
    read_test_dataset,
    write_dataset_directory,
    write_file,
    write_jsonl,
)
from tests.support.sample_tables import REFERENCE_CSV, REFERENCE_OBJECTS, assert_matches_reference


@pytest.mark.parametrize(
    "content",
    [
        REFERENCE_CSV,
        "\ufeff" + REFERENCE_CSV,
        REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace("\n", "\r"),
        REFERENCE_CSV.replace(",", ";").replace("two;", "two,"),
        REFERENCE_CSV.replace(",", "\t").replace("two\t", "two,"),
        REFERENCE_CSV.replace(",", ", ").replace("two,  ", "two, "),
        REFERENCE_CSV.replace("id,image,text,label", " ID ,Image,TEXT , Label"),
        "\n,,,\n" + REFERENCE_CSV.replace("cat\n", "cat\n\n,,,\n"),
        REFERENCE_CSV.replace("a/", "a\\"),
        REFERENCE_CSV.rstrip(),
    ],
)
def test_csv_dialects_match_reference(tmp_path, content):
    assert_matches_reference(read_test_dataset(write_file(tmp_path / "train.csv", content)), tmp_path)


def test_json_lines_with_omitted_keys_match_reference(tmp_path):
    assert_matches_reference(read_test_dataset(write_jsonl(tmp_path / "train.jsonl", REFERENCE_OBJECTS)), tmp_path)


def test_json_key_may_first_appear_in_later_batch(tmp_path):
    rows = [{"text": "a", "label": 0, "note": 1}] * 500 + [{"image": "1.png", "text": float("nan"), "label": 1}]
    assert read_test_dataset(write_jsonl(tmp_path / "train.jsonl", rows)).splits["train"].missing_mask[
        -2:
    ].tolist() == [2, 1]


def test_parquet_with_image_paths_matches_reference(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([row | {"id": str(row["id"])} for row in REFERENCE_OBJECTS]), tmp_path / "a.parquet"
    )
    assert_matches_reference(read_test_dataset(tmp_path / "a.parquet"), tmp_path)


@pytest.mark.parametrize("cache", [True, False])
def test_hugging_face_parquet_shards_with_image_bytes(tmp_path, cache):
    write_file(tmp_path / "data/loose.png", make_solid_image(30))
    shards = {
        "train-00000-of-00002": ([{"bytes": make_solid_image(10), "path": "gone.png"}, None], [0, 1]),
        "train-00001-of-00002": (
            [{"bytes": None, "path": "loose.png"}, {"bytes": make_solid_image(40), "path": None}],
            [1, 0],
        ),
        "test-00000-of-00001": ([{"bytes": make_solid_image(50), "path": None}] * 2, [-1, -1]),
    }
    for name, (images, labels) in shards.items():
        table = pa.table({"image": images, "text": ["a", "b"], "label": labels})
        pq.write_table(table, tmp_path / f"data/{name}.parquet", row_group_size=1)
    splits = load_test_dataset(tmp_path, cache=cache)[0].splits
    assert (get_red_levels(splits["train"]), splits["train"].ids) == ([10, 255, 30, 40], ["0", "1", "2", "3"])
    assert (get_red_levels(splits["test"]), splits["test"].labels) == ([50, 50], None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,label,text\n,a,one\n0,b,two"),
        ("a.csv", "label,text,id\n,,\na,one\nb,two,0"),
        ("a.jsonl", '{"label":"a","text":"one","image":null}\n{"id":0,"label":"b","text":"two"}'),
    ],
)
def test_default_id_does_not_collide_with_explicit_id(tmp_path, name, content):
    assert read_test_dataset(write_file(tmp_path / name, content)).splits["train"].ids == ["<row 0>", "0"]


def test_short_row_is_padded_with_empty_cells(tmp_path):
    train = read_test_dataset(write_file(tmp_path / "a.csv", "id,label,text,image\n1,a,one,1.png\n2,b,two")).splits[
        "train"
    ]
    assert (train.texts, train.images) == (["one", "two"], [f"{tmp_path}/1.png", None])


@pytest.mark.parametrize(("column", "overrides"), [("split", {}), ("part", {"split_column": "part"})])
def test_only_table_of_directory_is_divided_by_split_column(tmp_path, column, overrides):
    write_file(tmp_path / "train.csv", f"text,label,{column}\na,x,train\nb,x,Test\nc,y,train")
    splits = read_test_dataset(tmp_path, **overrides).splits
    assert {name: split.texts for name, split in splits.items()} == {"train": ["a", "c"], "test": ["b"]}
    test_only = read_dataset(
        DatasetOptions(data=tmp_path, **overrides), classes=("x", "y"), multilabel=False, only_split="test"
    )
    assert (test_only.splits["test"].texts, test_only.split_files) == (["b"], {"test": "train.csv"})


def test_split_column_must_agree_with_file_names(tmp_path):
    write_file(tmp_path / "train.csv", "text,label,split\na,x,train\nb,y,val")
    write_file(tmp_path / "val.csv", "text,label,split\nc,x,dev")
    with pytest.raises(DataError, match=r"train.csv, line 3: 'val'\n.*--split-column ''"):
        read_test_dataset(tmp_path)
    assert read_test_dataset(tmp_path, split_column="").splits["train"].texts == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", REFERENCE_CSV.replace("Na", "café").encode("cp1252"), "not UTF-8"),
        ("a.csv", REFERENCE_CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", REFERENCE_CSV.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", 'text,label\nfine,a\n"open,b\nnext,a\n', "line 3: broken quoting"),
        ("a.csv", "photo,text,label\n1.png,a,b\n", "no image column.*'photo'.*--image-column"),
        ("a.csv", "text,Text,label\na,b,c\n", "two columns named"),
        ("a.csv", "image,text,class\n1.png,a,b\n", "--label-column"),
        ("a.csv", "text,label\na,x|y\n", "--task multilabel"),
        ("a.csv", "text,label,split\na,x,learn\n", "line 2: split is not train, val or test: 'learn'"),
        ("a.jsonl", '{\n  "text": "a"\n}', "one object a line"),
        ("a.json", '[\n {\n  "text": "a"\n },\n', "not valid JSON.*line 5"),
        ("a.csv.gz", "junk", "can't read.*gzip"),
        ("a.tsv", "p/1.jpg\t0\np/2.jpg\t1\n", "has no header.*Add a first line"),
        ("a.csv", "a fine cat,0\n", "add a header above it"),
        ("a.csv", "text,label,split\na,x,0\nb,y,1\n", "line 2: .*Write train, val or test"),
        ("a.csv", "id,text\n1,a\n", "join them into this table"),
        ("a.parquet", "junk", "can't read"),
        pytest.param("a.csv", "text,label\n" + "a" * (2**24 + 1), "line 2: .* limit of 16,777,216", id="huge cell"),
        pytest.param(
            "a.csv", 'text,label\n"a" b,x\nc,x\n"open\n' + "a" * 2**24, "line 4: .* limit of", id="huge unclosed quote"
        ),
        ("a.xlsx", "junk", "can't read .* as an Excel workbook"),
        ("a.ods", "junk", "save it as .csv"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read_test_dataset(write_file(tmp_path / name, content))


def test_column_flags_select_other_columns(tmp_path):
    path = write_file(tmp_path / "a.csv", "Key,Photo File,caption,class,part\nk,1.png,a,x,train\nl,2.png,b,x,Dev\n")
    names = {"id_column": "key", "text_column": "caption", "label_column": "class", "split_column": "part"}
    val = read_test_dataset(path, image_column="photo file", **names).splits["val"]
    assert (val.ids, val.texts, val.images, val.labels) == (["l"], ["b"], [f"{tmp_path}/2.png"], [("x",)])
    assert read_test_dataset(path, image_column="", **names).splits["val"].images == [None]
    with pytest.raises(DataError, match="no column 'picture'"):
        read_test_dataset(path, image_column="picture", **names)


@pytest.mark.parametrize(
    ("content", "overrides", "expected"),
    [
        ("id,SKU,image,text,caption\n1,k,,a,b", {}, ("k", "b")),
        ("id,sku,image,text,caption\n1,k,,a,b", {"text_column": "text", "id_column": ""}, ("0", "a")),
        ("id,text\n1,a", {}, ("1", "a")),
        ("caption\nb", {}, ("0", "b")),
    ],
)
def test_preferred_columns_rank_between_flags_and_defaults(tmp_path, content, overrides, expected):
    path = write_file(tmp_path / "a.csv", content)
    (row,) = TableReader(TableOptions(**overrides), preferred_columns={"id": "sku", "text": "Caption"}).read_rows(path)
    assert (row.sample_id, row.text) == expected


def test_invalid_directory_error_names_the_cause(tmp_path):
    with pytest.raises(DataError, match="doesn't exist"):
        read_test_dataset(tmp_path / "nowhere")
    with pytest.raises(DataError, match="no train, val or test table"):
        read_test_dataset(tmp_path)
    write_file(tmp_path / "dev.csv", REFERENCE_CSV)
    with pytest.raises(DataError, match="no train split; it has val"):
        read_test_dataset(tmp_path)
    write_file(tmp_path / "val.csv", REFERENCE_CSV)
    with pytest.raises(DataError, match="more than one val table"):
        read_test_dataset(tmp_path)


def test_evaluation_reads_one_split_with_adapter_classes(tmp_path):
    write_file(tmp_path / "train.csv", b"\xff not read")
    write_file(tmp_path / "test.csv", REFERENCE_CSV)
    for path in (tmp_path, write_file(tmp_path / "other/any.csv", REFERENCE_CSV)):
        dataset = read_dataset(
            DatasetOptions(data=path), classes=("dog", "eel", "cat"), multilabel=False, only_split="test"
        )
        assert (list(dataset.splits), dataset.encode_targets("test").tolist()) == (["test"], [2, 0, 2])


def test_fingerprint_depends_on_content_and_not_on_location(tmp_path):
    original_fingerprint = load_test_dataset(write_dataset_directory(tmp_path / "a"))[0].compute_fingerprint()
    directory = (tmp_path / "a").rename(tmp_path / "b")
    fingerprints = [load_test_dataset(directory)[0].compute_fingerprint()]
    assert fingerprints == [original_fingerprint]
    write_file(directory / "images/0.png", make_solid_image(9))
    fingerprints.append(load_test_dataset(directory)[0].compute_fingerprint())
    for old, new in [("text 1", "other"), ("s2", "s22"), ("3,b", "3,a")]:
        write_file(directory / "train.csv", (directory / "train.csv").read_text().replace(old, new))
        fingerprints.append(load_test_dataset(directory)[0].compute_fingerprint())
    assert len(set(fingerprints)) == 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "image,text\n,a\n,\n\n,b\n,\n,\n"),
        ("a.csv", 'text\na\n""\nb\n'),
        ("a.csv", "text\na\n\nb\n\n"),
        ("a.jsonl", '{"text":"a"}\n{}\n\n{"text":"b"}\n{}'),
    ],
)
def test_empty_row_keeps_its_index_without_id_column(tmp_path, name, content):
    rows = TableReader(TableOptions()).read_rows(write_file(tmp_path / name, content))
    assert [(row.sample_id, row.text, row.error) for row in rows] == [
        ("0", "a", None),
        ("1", None, Cause(CauseKind.NO_MODALITY, "the row is empty")),
        ("2", "b", None),
    ]


def test_empty_rows_are_kept_only_in_unlabeled_test_split(tmp_path):
    write_file(tmp_path / "train.csv", "text,label\na,x\n,\nb,y")
    write_file(tmp_path / "test.csv", "text,label\nc,\n,\nd,")
    dataset = read_test_dataset(tmp_path)
    assert [split.ids for split in dataset.splits.values()] == [["0", "1"], ["0", "2"]]
    assert [(row.file, row.line) for row in dataset.bad_rows] == [(f"{tmp_path}/test.csv", 3)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text":"a","label":"x","label":"y"}', "'label' is given twice"),
        ('{"text":"a","Text":"b","label":"x"}', "two keys named"),
        ('{"text":' + "[" * 100_000, "nested too deeply"),
        ('{"text":' + "[" * 800 + "]" * 800 + "}", "not text or a number"),
    ],
    ids=range(4),
)
def test_json_line_with_duplicate_key_or_deep_nesting_is_a_bad_row(tmp_path, line, cause):
    (bad_row,) = read_test_dataset(write_file(tmp_path / "a.jsonl", '{"text":"a","label":"x"}\n' + line)).bad_rows
    assert bad_row.line == 2
    assert cause in bad_row.cause.detail


@pytest.mark.parametrize("second", ["label", "Label"])
def test_parquet_with_duplicate_column_is_rejected(tmp_path, second):
    pq.write_table(pa.table([["a"], ["x"], ["y"]], ["text", "label", second]), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="two columns named"):
        read_test_dataset(tmp_path / "a.parquet")
