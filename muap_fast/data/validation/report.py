"""Collects the findings of validation, and formats them as one error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from muap_fast.data.bad_rows import BadRow, make_bad_rows_error, truncate_middle
from muap_fast.data.readers.rows import Row
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause

MAX_LISTED_LOCATIONS = 6


class Finding(NamedTuple):
    """An ambiguity in the data that the user must resolve."""

    message: str  # the cause, and the flags that resolve it
    locations: Sequence[tuple[Row, str]] = ()  # each affected row with its offending value

    def format_lines(self) -> list[str]:
        if not self.locations:
            return [f"  {self.message}"]
        listed_locations = self.locations[:MAX_LISTED_LOCATIONS]
        lines = [f"  {row.file}, line {row.line}: {truncate_middle(value)!r}" for row, value in listed_locations]
        if len(self.locations) > len(listed_locations):
            lines.append(f"  and {len(self.locations) - len(listed_locations):,} more")
        return [*lines, f"    {self.message}"]


@dataclass
class ValidationReport:
    findings: list[Finding] = field(default_factory=list)  # any of these stops the run
    bad_rows: list[BadRow] = field(default_factory=list)  # --on-bad-rows applies to these
    notes: list[str] = field(default_factory=list)  # what was inferred, for the run's log
    split_columns: list[str] = field(default_factory=list)  # the split columns that were detected by their values

    def add_bad_row(self, row: Row, cause: Cause) -> None:
        self.bad_rows.append(BadRow(row.file, row.line, row.sample_id, cause))

    def raise_findings(self) -> None:
        """Raises one DataError with all findings, if there are any."""
        if self.findings:
            raise self._build_error()

    def raise_fatal_finding(self, finding: Finding) -> NoReturn:
        """Raises the findings so far together with `finding`, after which validation cannot continue."""
        self.findings.append(finding)
        raise self._build_error()

    def _build_error(self) -> DataError:
        finding_count = len(self.findings)
        lines = [f"the data has {finding_count} problems:" if finding_count > 1 else "the data has a problem:"]
        for finding in self.findings:
            lines += finding.format_lines()
        if self.bad_rows:
            lines.append(f"It also has {make_bad_rows_error(self.bad_rows)}")
        return DataError("\n".join(lines))
