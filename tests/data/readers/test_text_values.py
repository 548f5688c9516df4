"""Null markers and lists give the same text in training, in a table to predict and in a list to predict."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.config.data import TableOptions
from muap_fast.data.bad_rows import make_bad_rows_error
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.readers.text_values import parse_string_list, parse_text
from muap_fast.data.readers.values import read_rows_from_values
from tests.support.data_builders import read_test_dataset, write_csv, write_jsonl

NULL_MARKERS = ["NA", "NULL", "null", "None", "nan", "n/a", "\\N", "[]", "['']", "[None]", "#N/A", "#REF!", "#DIV/0!"]
WORDS = ["Na", "none", "#WIN!", "[deleted]", "[1, 2]", "NA beer", "['unclosed]", "0", "['\\d']"]
LISTS = {"['A lamp.', \"It's new.\"]": "A lamp. It's new.", "['a' 'b'\n 'c']": "a b c", '["None", "left"]': "None left"}


@pytest.mark.parametrize("literal_texts", [False, True])
def test_all_entry_points_agree(tmp_path, literal_texts):
    texts = [*NULL_MARKERS, *WORDS, *LISTS]
    expected = texts if literal_texts else [*[None] * len(NULL_MARKERS), *WORDS, *LISTS.values()]
    path = write_csv(tmp_path / "a.csv", [["image", "text", "label"], *(["1.png", text, "a"] for text in texts)])
    options = TableOptions(literal_texts=literal_texts)
    assert read_test_dataset(path, literal_texts=literal_texts).splits["train"].texts == expected
    assert [row.text for row in TableReader(options).read_rows(path)] == expected
    assert [row.text for row in read_rows_from_values(texts, None, "", options)] == expected


def test_paragraphs_are_joined_and_plots_are_alternatives(tmp_path):
    for column, overrides, expected in [
        ("text", {}, "a bb"),
        ("plots", {}, "bb"),
        ("text", {"reader_version": 1}, "bb"),
    ]:
        path = write_jsonl(tmp_path / "a.jsonl", [{column: ["a", "", "bb"], "label": 0}])
        assert read_test_dataset(path, **overrides).splits["train"].texts == [expected]


def test_sentences_of_words_are_joined(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": [["a", "lamp"], ["new"]], "label": 0}])
    assert read_test_dataset(path).splits["train"].texts == ["a lamp new"]


def test_row_with_only_a_null_marker_names_the_flag_that_keeps_it(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["text", "label"], ["None", "a"], ["lamp", "b"]])
    assert "--literal-texts" in str(make_bad_rows_error(read_test_dataset(path).bad_rows))
    assert read_test_dataset(path, literal_texts=True).splits["train"].texts == ["None", "lamp"]


def test_null_marker_in_one_of_several_text_columns(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["title", "body", "label"], ["lamp", "NULL", "a"]])
    assert read_test_dataset(path, text_column=["title", "body"]).splits["train"].texts == ["lamp"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(" a,[]'\"\\\né😀/"), max_size=5))
def test_serialized_lists_round_trip(items):
    for serialized in (repr(items), json.dumps(items), str(np.array(items, object))):
        assert parse_string_list(serialized) == items


def test_unpaired_surrogate_is_replaced():
    assert parse_text('["a\\ud83d"]') == "a?"
