"""Every format gives the same rows as the reference CSV file."""

import gzip
import json
import tracemalloc
from collections import deque
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muap_fast.config.data import DatasetOptions, TableOptions
from muap_fast.data.readers.formats.batch import ROWS_PER_BATCH
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.readers.tables import TableReader
from muap_fast.errors import DataError
from tests.support.data_builders import (
    get_red_levels,
    load_test_dataset,
    make_solid_image,
    read_test_dataset,
    write_csv,
    write_file,
    write_jsonl,
)
from tests.support.sample_tables import (
    REFERENCE_CSV,
    REFERENCE_OBJECTS,
    REFERENCE_SHEET,
    assert_matches_reference,
    set_label_feature,
    write_workbook,
)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_matches_reference(tmp_path, indent):
    assert_matches_reference(
        read_test_dataset(write_file(tmp_path / "a.json", "\ufeff" + json.dumps(REFERENCE_OBJECTS, indent=indent))),
        tmp_path,
    )


def test_invalid_array_item_is_a_bad_row(tmp_path):
    dataset = read_test_dataset(
        write_file(tmp_path / "a.json", '[{"text":"a","label":1}, 5, {"text":"b","label":1,"label":0}]')
    )
    assert [(row.line, row.cause.detail) for row in dataset.bad_rows] == [
        (2, "not a JSON object"),
        (3, "the key 'label' is given twice"),
    ]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", REFERENCE_CSV),
        ("json", json.dumps(REFERENCE_OBJECTS)),
        ("jsonl", "\n".join(map(json.dumps, REFERENCE_OBJECTS))),
    ],
)
def test_gzipped_table_matches_reference_unless_truncated(tmp_path, suffix, content):
    compressed = gzip.compress(content.encode())
    path = write_file(tmp_path / f"train.{suffix}.gz", compressed)
    assert_matches_reference(read_test_dataset(tmp_path), tmp_path)
    with pytest.raises(DataError, match="can't read"):
        read_test_dataset(write_file(path, compressed[:-9]))


def test_workbook_with_notes_sheet_and_empty_rows_matches_reference(tmp_path):
    write_workbook(
        tmp_path / "train.xlsx", about=[["From the shop"]], items=[[], *REFERENCE_SHEET[:2], [], *REFERENCE_SHEET[2:]]
    )
    dataset = read_test_dataset(tmp_path)
    assert_matches_reference(dataset, tmp_path)
    assert dataset.splits["train"].origin.lines.tolist() == [3, 5, 6]


def test_sheet_cells_are_read_as_displayed(tmp_path):
    rows = [["id", "text", "label"], [7, "=) nice", 1.0], [8.0, datetime(2020, 1, 2), 0], [9, "a_x000D_b", "#N/A"]]
    rows.append([1.5e18, "its last digits are lost", 1])
    path = write_workbook(tmp_path / "a.xlsx", items=rows)
    workbook = openpyxl.load_workbook(path)
    workbook.active["A2"].number_format = "000"
    workbook.save(path)
    actual = [(row.id, row.text, row.label) for row in TableReader(TableOptions()).read_rows(path)]
    assert actual.pop()[0] == "1.5e+18"
    assert actual == [("007", "=) nice", "1"), ("8", "2020-01-02", "0"), ("9", "a\rb", "#N/A")]


def test_several_sample_sheets_are_rejected(tmp_path):
    with pytest.raises(DataError, match=r"several sheets \(train, test\)"):
        read_test_dataset(write_workbook(tmp_path / "a.xlsx", train=REFERENCE_SHEET, test=REFERENCE_SHEET))


def test_unquoted_tsv_keeps_its_quote_characters(tmp_path):
    texts = ['"Hot" it says', '"all of it"', '"cut off', 'a 12" pan']
    path = write_file(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert read_test_dataset(path).splits["train"].texts == texts
    texts = ['"cut off', "plain", 'a pan of 12"']  # as quoting, these would merge three rows
    assert (
        read_test_dataset(write_file(path, "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)))
        .splits["train"]
        .texts
        == texts
    )
    with pytest.raises(DataError, match="line 2: broken quoting"):  # a text of two lines shows that it does quote
        read_test_dataset(write_file(path, 'text\tlabel\n"Hot" it says\tx\n"two\nlines"\tx\n'))


def test_all_quoting_errors_are_listed_in_one_message(tmp_path):
    content = 'text,label\n"a" b,x\nfine,x\n"c" d,x\n"open,x\nclose",y\n' + '"e" f,x\n' * 25
    with pytest.raises(DataError, match=r"(?s)line 2: broken.*line 4: broken.*line 5: a quote opens.*and 8 more"):
        read_test_dataset(write_file(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    "row", ["{long}.png,t,a,train", ",t,a,{long}", ",t,a|{long},train", ",t,[{long}],train", ",t,{long},test"]
)
def test_long_cells_are_truncated_in_messages(tmp_path, row):
    content = "image,text,label,split\n,t,a,train\n,u,b,train\n" + row.format(long="x/" * 1000)
    with pytest.raises(DataError, match=r"x/?\.\.\./?x") as error:
        load_test_dataset(write_file(tmp_path / "a.csv", content))
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_lines_and_indices_continue_across_batches(tmp_path, suffix):
    texts = ["" if index % 100 == 99 else f"t{index}" for index in range(2 * ROWS_PER_BATCH + 1)]
    write_csv(tmp_path / "a.csv", [["text", "image"], *([text, ""] for text in texts)])
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} if text else {} for text in texts])
    rows = TableReader(TableOptions()).read_rows(tmp_path / f"a.{suffix}")
    first_line = 2 if suffix == "csv" else 1
    assert [(row.index, row.line, row.text or "") for row in rows] == [
        (index, index + first_line, text) for index, text in enumerate(texts)
    ]


@pytest.mark.parametrize("suffix", ["tsv", "jsonl", "csv.gz"])
def test_streaming_memory_is_independent_of_row_count(tmp_path, suffix):
    def measure_peak_memory(row_count):
        line = {"jsonl": '{"text": "%s"}\n', "tsv": '"%s"\t\n', "csv.gz": "%s,\n"}[suffix]
        header = {"jsonl": "", "tsv": "text\timage\n", "csv.gz": "text,image\n"}[suffix]
        content = (header + line % ("word " * 100) * row_count).encode()
        path = write_file(tmp_path / f"a.{suffix}", gzip.compress(content) if suffix == "csv.gz" else content)
        tracemalloc.start()
        try:
            deque(TableReader(TableOptions(), inline_images=True).read_rows(path), 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(24 * ROWS_PER_BATCH) < 1.5 * measure_peak_memory(4 * ROWS_PER_BATCH)


def test_class_label_is_read_as_names_unless_disabled(tmp_path):
    feature = {"_type": "ClassLabel", "names": ["pot", "lamp"]}
    for split, labels in {"train": [1, 0], "test": [-1, -1]}.items():
        table = set_label_feature(pa.table({"text": ["a", "b"], "label": labels}), feature)
        pq.write_table(table, tmp_path / f"{split}.parquet")
    named = read_test_dataset(tmp_path)
    numbered = read_test_dataset(tmp_path, class_names=False)
    assert (named.classes, named.has_class_names, named.splits["test"].labels) == (("pot", "lamp"), True, None)
    assert (numbered.classes, numbered.has_class_names) == (("0", "1"), False)
    assert named.encode_targets("train").tolist() == numbered.encode_targets("train").tolist() == [1, 0]
    options = DatasetOptions(data=tmp_path, class_names=False)  # as for an adapter that was trained on a CSV file
    assert read_dataset(options, classes=("lamp", "pot"), only_split="train").encode_targets("train").tolist() == [0, 1]


@pytest.mark.parametrize("wrap_in_list", [lambda inner: [inner], lambda inner: {"_type": "List", "feature": inner}])
def test_list_of_class_labels_is_read_as_names(tmp_path, wrap_in_list):
    table = pa.table({"text": ["a", "b"], "label": [[0, 1], [1, 0]]})  # as numbers, these would be multi-hot vectors
    pq.write_table(
        set_label_feature(table, wrap_in_list({"_type": "ClassLabel", "names": ["x", "y"]})), tmp_path / "a.parquet"
    )
    assert read_test_dataset(tmp_path / "a.parquet").splits["train"].labels == [("x", "y")] * 2


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_first_of_several_stored_images_is_used(tmp_path, capfd, suffix):
    write_file(tmp_path / "loose.png", make_solid_image(4))
    first, second = ({"bytes": make_solid_image(red_level), "path": None} for red_level in (1, 2))
    images = [[first, second], [], None, [{"bytes": None, "path": "loose.png"}], [second]]
    table = pa.table({"image": images, "text": list("abcde"), "label": [0, 1, 0, 1, 0]})
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert get_red_levels(load_test_dataset(tmp_path / f"a.{suffix}")[0].splits["train"]) == [1, 255, 255, 4, 2]
    assert "the first is used (1 of 5 rows)" in capfd.readouterr().err
