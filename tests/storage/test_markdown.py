import pytest

from muap_fast.storage.markdown import format_markdown_table


@pytest.mark.parametrize(
    ("label_column_count", "alignments"), [(0, "--: | --:"), (1, "--- | --:"), (None, "--- | ---")]
)
def test_columns_after_labels_are_right_aligned(label_column_count, alignments):
    table = format_markdown_table(["case", "score"], [["all", "0.5"]], label_column_count)
    assert table == f"| case | score |\n| {alignments} |\n| all | 0.5 |"
