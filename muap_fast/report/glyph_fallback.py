"""Replaces words that a chart's font can't draw with numbers. The page, which has more fonts, lists the words."""

import re
from dataclasses import replace

from matplotlib.font_manager import FontProperties, findfont, get_font

from muap_fast.report.table import Table


class GlyphFallback:
    def __init__(self) -> None:
        self._drawable_code_points = get_font(findfont(FontProperties())).get_charmap().keys()
        self._placeholders: dict[str, str] = {}  # by phrase

    def _get_placeholder(self, match: re.Match[str]) -> str:
        return self._placeholders.setdefault(match[0], f"[#{len(self._placeholders) + 1}]")

    def replace_in_text(self, text: str) -> str:
        """Returns `text` with a placeholder such as [#1] for each phrase whose glyphs the font lacks."""
        undrawable = "".join(character for character in text if ord(character) not in self._drawable_code_points)
        if not undrawable:
            return text
        word_pattern = f"[{re.escape(undrawable)}]+"
        return re.sub(f"{word_pattern}(?: {word_pattern})*", self._get_placeholder, text)

    def replace_in_table(self, table: Table) -> Table:
        """Applies `replace_in_text` to the dimensions and labels of `table`."""
        convert = self.replace_in_text
        entries = []
        for entry in table.entries:
            labels = {convert(dimension): convert(label) for dimension, label in entry.labels.items()}
            entries.append(replace(entry, labels=labels))
        return replace(
            table,
            entries=entries,
            column_dimension=convert(table.column_dimension),
            baseline_axis=convert(table.baseline_axis),
        )

    @property
    def legend(self) -> str:
        """The phrase behind each placeholder so far."""
        return "; ".join(f"{placeholder} is {phrase}" for phrase, placeholder in self._placeholders.items())
