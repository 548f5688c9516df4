"""The --on-bad-rows policy, and how bad rows are reported."""

import csv

import pytest

from muap_fast.data.bad_rows import BadRow, enforce_bad_row_policy, make_bad_rows_error, write_bad_rows
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from tests.support.data_builders import get_red_levels, load_test_dataset, make_solid_image, write_file

TRAIN_CSV = """id,image,text,label
1,good.jpg,"two
lines",a
2,good.jpg,fine,b

3,gone.png,text,a
4,cut.png,text,a
5,cut.png,,a
6,good.jpg,text,
1,good.jpg,text,a
8,,,a
9,good.jpg,stray, comma,a
"""
EXPECTED_BAD_ROWS = [
    ("test.jsonl", 2, "label unknown to the training set"),
    ("test.jsonl", 3, "unreadable row"),
    ("test.jsonl", 4, "unreadable row"),
    ("train.csv", 6, "image not found"),
    ("train.csv", 7, "broken image"),
    ("train.csv", 8, "broken image"),
    ("train.csv", 9, "no label"),
    ("train.csv", 10, "repeated id"),
    ("train.csv", 11, "neither text nor image"),
    ("train.csv", 12, "unreadable row"),
]


@pytest.fixture
def data_directory(tmp_path):
    write_file(tmp_path / "good.jpg", make_solid_image(5))  # a PNG, whatever its name
    write_file(tmp_path / "cut.png", make_solid_image(6)[:50])
    write_file(tmp_path / "train.csv", TRAIN_CSV)
    write_file(
        tmp_path / "test.jsonl", '{"text":"t","label":"a"}\n{"text":"t","label":"-1"}\n{"text":\n{"text":{"a":1}}'
    )
    return tmp_path


@pytest.mark.parametrize("cache", [True, False])
def test_one_error_lists_all_bad_rows(data_directory, cache):
    for _ in ("cold", "warm"):
        with pytest.raises(DataError) as error:
            load_test_dataset(data_directory, cache=cache)
        lines = str(error.value).splitlines()
        assert lines[0] == "10 bad rows:"
        for line, (file, line_number, cause) in zip(lines[1:-1], EXPECTED_BAD_ROWS, strict=True):
            assert line.startswith(f"  {data_directory / file}, line {line_number}: {cause}")


@pytest.mark.parametrize(
    ("policy", "expected_mask", "expected_red_levels"),
    [("skip", [0, 0], [5, 5]), ("missing", [0, 0, 2, 2], [5, 5, 255, 255])],
)
def test_skip_removes_bad_rows_and_missing_keeps_their_texts(
    data_directory, policy, expected_mask, expected_red_levels
):
    dataset, bad_rows = load_test_dataset(data_directory, on_bad_rows=policy)
    train = dataset.splits["train"]
    assert train.missing_mask.tolist() == expected_mask
    assert get_red_levels(train) == expected_red_levels
    assert len(dataset.encode_targets("train")) == len(expected_mask)
    assert [row.line for row in bad_rows] == [line for _, line, _ in EXPECTED_BAD_ROWS]


@pytest.mark.parametrize(
    ("rows", "message"), [("gone.png,t,a\ngone.png,t,b", "every row of the train"), (",t,a\n,u,a", "two classes")]
)
def test_unusable_training_split_raises(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        load_test_dataset(write_file(tmp_path / "train.csv", "image,text,label\n" + rows), on_bad_rows="skip")


def test_error_for_empty_split_cites_a_row_of_that_split(tmp_path):
    write_file(tmp_path / "test.csv", "image,text,label\nlost.png,t,a\n,u,b")
    write_file(tmp_path / "train.csv", "image,text,label\ngone.png,t,a\ngone.png,u,b")
    with pytest.raises(DataError, match=r"every row of the train split is bad, such as .*train.csv, line 2"):
        load_test_dataset(tmp_path, on_bad_rows="skip")


def test_common_cause_does_not_hide_rare_cause():
    rows = [BadRow("a.csv", line, "", Cause(CauseKind.IMAGE_NOT_FOUND, "x")) for line in range(500)]
    rows.append(BadRow("a.csv", 999, "", Cause(CauseKind.NO_LABEL)))
    message = str(make_bad_rows_error(rows))
    assert "line 999: no label" in message
    assert "and 480 more: image not found" in message


def test_bad_rows_file_escapes_formulas(tmp_path):
    write_bad_rows([BadRow("a.csv", 2, "=1+1", Cause(CauseKind.NO_LABEL))], tmp_path / "bad.csv")
    rows = list(csv.reader((tmp_path / "bad.csv").read_text().splitlines()))
    assert rows == [["file", "line", "id", "cause"], ["a.csv", "2", "'=1+1", "no label"]]


@pytest.mark.parametrize("policy", ["stop", "skip", "missing"])
def test_empty_split_raises_under_every_policy(policy):
    enforce_bad_row_policy([], policy, is_split_empty=True)
    with pytest.raises(DataError, match=r"a\.csv, line 2: no label"):
        enforce_bad_row_policy([BadRow("a.csv", 2, "", Cause(CauseKind.NO_LABEL))], policy, is_split_empty=True)
