"""Markdown tables, for the model card, reports and profiles."""

from collections.abc import Iterable, Sequence


def format_markdown_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], label_column_count: int | None = 1
) -> str:
    """Returns the table without a trailing newline. Cells are Markdown, so pass users' text through `escape_markdown`.

    The columns after the first `label_column_count` are right-aligned. With None, no column is.
    """
    if label_column_count is None:
        label_column_count = len(header)
    alignments = ["---" if index < label_column_count else "--:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows))
