"""Quoted texts round-trip, and stray quotes do not merge rows."""

import csv
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muap_fast.config.data import TableOptions
from muap_fast.data.readers.formats.delimited import QuotingError
from muap_fast.data.readers.tables import TableReader
from tests.support.data_builders import (
    read_test_dataset,
    write_csv,
    write_file,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text(" a,;|\t\n\"'é😀0\\", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_round_trips_through_csv(tmp_path_factory, texts, delimiter, quoting):
    rows = [["text", "label"], *([text, "x"] for text in texts)]
    path = write_csv(tmp_path_factory.getbasetemp() / "any.csv", rows, delimiter=delimiter, quoting=quoting)
    try:
        assert read_test_dataset(path).splits["train"].texts == texts
    except QuotingError:
        # Only a text with both line breaks and delimiters can be mistaken for several rows.
        if not any("\n" in text and delimiter in text for text in texts):
            raise
    assert read_test_dataset(path, check_quotes=False).splits["train"].texts == texts


@pytest.mark.parametrize(
    ("delimiter", "merged_lines"), [*product(",;", ["", "2,b,x\n"]), *product("\t,;", ["2,b,x\n\n3,c\n"])]
)
def test_stray_quotes_do_not_merge_rows(tmp_path, delimiter, merged_lines):
    content = f'id,text,label\n0,fine,x\n1,"open,x\n{merged_lines}4,close",y\n'.replace(",", delimiter)
    with pytest.raises(QuotingError, match=r"line 3: a quote opens here.*whole rows"):
        read_test_dataset(write_file(tmp_path / "a.tsv", content))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", ", "])
@pytest.mark.parametrize(
    "content",
    [
        'image,source,text,label\n0.jpg,s,a,x\n1.jpg,"crop,b,x\n2.jpg,s,c,12",d,y\n',
        'text,label\na,x\n"open,x\nclose",y\n',
        'id,text\nk0,a\nk1,"open\nk2,12 inches"\n',
        'text,image\na,0.png\n"open,cat.jpeg\nclose",dog.jpeg\n',
        'id,text,image,note\n0,a,,\n1,"open,,\n2,close",,\n',
    ],
)
def test_two_merged_rows_are_detected_by_cell_patterns(tmp_path, content, delimiter):
    path = write_file(tmp_path / "a.csv", content.replace(",", delimiter))
    if delimiter == "\t" and len({line.count(",") for line in content.splitlines()}) == 1:  # nothing is quoted
        assert [row.text.count('"') for row in TableReader(TableOptions()).read_rows(path)] == [0, 1, 1]
    else:
        with pytest.raises(QuotingError, match=r"line 3: a quote opens here and closes on line 4.*--no-check-quotes"):
            list(TableReader(TableOptions()).read_rows(path))
    assert len(list(TableReader(TableOptions(check_quotes=False)).read_rows(path))) == 2


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize(
    "text",
    ["pets, x\nmore", "Hi,you\nbye", "a\nb\n\nc", "one, two\nthree, four\nfive", "Hi,\nyou,\nbye", "1,000\nmore"],
)
def test_quoted_line_breaks_are_text(tmp_path, delimiter, text):
    path = write_csv(tmp_path / "a.csv", [["text", "label"], [text, "x"]], delimiter=delimiter)
    assert read_test_dataset(path).splits["train"].texts == [text]
