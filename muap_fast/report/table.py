"""A table is a list of entries, each a score with a label for every dimension. Layouts and charts arrange it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mean, stdev
from typing import NamedTuple

from muap_fast.report.published import PublishedScore
from muap_fast.report.results import RunResult

# The dimensions that a table may have in addition to the study's axes. Each is a reserved name or has a space, so
# no setting has the same name.
SCORE_NAME = "score"
CASE = "case"
CLASS = "class"
TEST_PATTERN = "tested without"
TEST_RATE = "test rate"
MODEL = "predicted by"
INPUTS = "complete samples"
STEP = "optimizer step"

# The dimensions whose labels are clear without the dimension's name.
_SELF_DESCRIBING_DIMENSIONS = ("data", "method", SCORE_NAME, CASE, MODEL, INPUTS)


class Cell(NamedTuple):
    text: str = ""
    is_best: bool = False
    annotation: str = ""  # the published score, or the interval


@dataclass(frozen=True)
class Entry:
    labels: dict[str, str]  # by dimension
    values: list[float]  # in percent, one for each seed
    published: PublishedScore | None = None
    runs: tuple[RunResult, ...] = ()  # one for each seed
    ranking_group: Hashable = None  # The best of the entries that share it is bold. None is not ranked.
    lower_is_better: bool = False
    interval: tuple[float, float] | None = None  # of the mean
    is_difference: bool = False

    @property
    def mean(self) -> float:
        return mean(self.values)

    @property
    def standard_deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def ranking_score(self) -> float:
        """Higher is better. It is rounded as the mean is printed, so that scores that look equal rank equally."""
        return round(-self.mean if self.lower_is_better else self.mean, 2)

    @property
    def text(self) -> str:
        if self.interval and self.is_difference:
            low, high = self.interval
            excludes_zero = low > 0 or high < 0
            return _format_signed(self.mean) + ("*" if excludes_zero else "")
        if self.standard_deviation is None:
            return f"{self.mean:.2f}"
        return f"{self.mean:.2f} ± {self.standard_deviation:.2f}"

    @property
    def annotation(self) -> str:
        if self.interval:
            low, high = self.interval
            if self.is_difference:
                return f"[{_format_signed(low)}, {_format_signed(high)}]"
            return f"[{low:.2f}, {high:.2f}]"
        if self.published is None:
            return ""
        return f"{self.published.value:.2f}" + ("†" if self.published.departures else "")


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its files
    title: str
    entries: list[Entry]
    column_dimension: str  # whose labels head the columns
    shows_costs: bool = False
    extra_notes: tuple[str, ...] = ()
    baseline_axis: str = ""  # only in a table of differences

    def get_labels(self, dimension: str) -> list[str]:
        """Returns the distinct labels on `dimension`, in order of first appearance."""
        return list(dict.fromkeys(entry.labels[dimension] for entry in self.entries))

    @property
    def dimensions(self) -> list[str]:
        return list(self.entries[0].labels)

    @property
    def row_dimensions(self) -> list[str]:
        """The dimensions whose labels name a row. A score name that all entries share is in the notes instead."""
        excluded = {self.column_dimension}
        if len(self.get_labels(SCORE_NAME)) == 1:
            excluded.add(SCORE_NAME)
        return [dimension for dimension in self.dimensions if dimension not in excluded]

    @property
    def columns(self) -> list[str]:
        return sort_labels(self.get_labels(self.column_dimension))

    @property
    def rows(self) -> list[tuple[tuple[str, ...], list[Entry | None]]]:
        """Each row's labels on `row_dimensions`, and its entry in each of `columns`."""
        row_dimensions = self.row_dimensions
        columns = self.columns
        entries_by_row: dict[tuple[str, ...], dict[str, Entry]] = defaultdict(dict)
        for entry in self.entries:
            row_labels = tuple(entry.labels[dimension] for dimension in row_dimensions)
            entries_by_row[row_labels][entry.labels[self.column_dimension]] = entry
        return [(labels, [entries.get(column) for column in columns]) for labels, entries in entries_by_row.items()]

    @cached_property
    def max_seed_count(self) -> int:
        return max(len(entry.values) for entry in self.entries)

    @cached_property
    def _best_score_by_group(self) -> dict[Hashable, float]:
        """Omits the ranking groups in which all entries tie."""
        scores_by_group = defaultdict(set)
        for entry in self.entries:
            if entry.ranking_group is not None:
                scores_by_group[entry.ranking_group].add(entry.ranking_score)
        return {group: max(scores) for group, scores in scores_by_group.items() if len(scores) > 1}

    def format_cell(self, entry: Entry | None) -> Cell:
        if entry is None:
            return Cell()
        text = entry.text
        if len(entry.values) < self.max_seed_count:
            text += f" (n={len(entry.values)})"
        is_best = entry.ranking_score == self._best_score_by_group.get(entry.ranking_group)
        return Cell(text, is_best, entry.annotation)

    def _describe_values(self) -> str:
        if self.max_seed_count == 1:
            statistic = "one seed"
        elif self.baseline_axis:
            statistic = f"mean over {self.max_seed_count} seeds"
        else:
            statistic = f"mean ± sample standard deviation over {self.max_seed_count} seeds"
        if any(len(entry.values) < self.max_seed_count for entry in self.entries):
            statistic += ", or n where marked"
        score_names = ", ".join(self.get_labels(SCORE_NAME))
        unit = "points" if self.baseline_axis else "percent"
        return f"{score_names[0].upper()}{score_names[1:]}, in {unit}; {statistic}."

    @property
    def notes(self) -> list[str]:
        notes = [self._describe_values(), *self.extra_notes]
        if self._best_score_by_group:
            notes.append("Bold is the best on the same data and missing pattern.")
        published_scores = [entry.published for entry in self.entries if entry.published]
        if sources := ", ".join(sorted({score.source for score in published_scores if not score.is_second_hand})):
            notes.append(f"Published scores are quoted from the MuAP paper ({sources}), and weren't measured here.")
        if sources := ", ".join(sorted({score.source for score in published_scores if score.is_second_hand})):
            notes.append(
                f"Published scores from {sources} are others' results on CLIP ViT-B/16. They are second-hand, from "
                "notes on those papers, and weren't measured here."
            )
        departures = dict.fromkeys(departure for score in published_scores for departure in score.departures)
        if departures:
            notes.append(f"† Not a reproduction, and not comparable: {'; '.join(departures)}.")
        return notes


def _format_signed(value: float) -> str:
    return f"{value:+z.2f}".replace("-", "\N{MINUS SIGN}")


def format_label(dimension: str, label: str) -> str:
    """Returns `label`, preceded by `dimension` where it would be unclear by itself, as a number or a pattern is."""
    is_proper_name = label[:1].isupper() and label not in ("True", "False")
    if dimension in _SELF_DESCRIBING_DIMENSIONS or is_proper_name:
        return label
    return f"{dimension} {label}"


def is_numeric(labels: Iterable[str]) -> bool:
    """Returns whether `labels` is not empty and has only numbers."""
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return False
    return bool(numbers)


def sort_labels(labels: list[str]) -> list[str]:
    """Sorts numeric `labels` by value. Other labels keep their order."""
    return sorted(labels, key=float) if is_numeric(labels) else labels


def _merge_entries(first: Entry, second: Entry) -> Entry:
    """The result has a published score only if both have one, and then has the departures of both."""
    published = None
    if first.published and second.published:
        departures = dict.fromkeys(first.published.departures + second.published.departures)
        published = replace(second.published, departures=tuple(departures))
    return replace(second, values=first.values + second.values, published=published, runs=first.runs + second.runs)


def merge_seeds(entries: Iterable[Entry]) -> list[Entry]:
    """Merges those of `entries` that have the same labels."""
    entries_by_labels: dict[tuple[str, ...], Entry] = {}
    for entry in entries:
        labels = tuple(entry.labels.values())
        previous = entries_by_labels.get(labels)
        entries_by_labels[labels] = entry if previous is None else _merge_entries(previous, entry)
    return list(entries_by_labels.values())
