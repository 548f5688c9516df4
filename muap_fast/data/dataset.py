"""A data set: its splits and its classes."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np

from muap_fast.data.bad_rows import BadRow, truncate_middle
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema
from muap_fast.data.split import Split
from muap_fast.errors import DataError

Benchmark = Literal["hateful_memes", "mmimdb", "food101"]
MAX_LISTED_NAMES = 30


def format_name_list(names: Sequence[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Joins the first `max_count` of `names`, and appends an ellipsis if there are more."""
    if len(names) > max_count:
        return ", ".join([*names[:max_count], "..."])
    return ", ".join(names)


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]  # the class names, in the order of the logits
    multilabel: bool


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The result of `read_dataset`. `splits` has those of the keys "train", "val" and "test" that were read."""

    splits: dict[str, Split]
    classes: tuple[str, ...]
    multilabel: bool
    benchmark: Benchmark | None = None
    layout: str = "samples"
    root: str = ""
    split_files: dict[str, str] = field(default_factory=dict)  # by split name, a description of its source
    labeled_test_hint: str = ""  # tells the user how to select a test split that has labels
    bad_rows: tuple[BadRow, ...] = ()  # excluded from `splits` by the readers; `attach_images` reports them
    has_class_names: bool = False  # The labels were the integers of a ClassLabel, and were replaced by their names.
    unused_columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # the inferences of the validation stage
    extra_schema: ExtraSchema = NO_EXTRAS

    def count_training_labels(self) -> dict[str, int]:
        """Returns the number of training samples of every class."""
        train_labels = self.splits["train"].labels if "train" in self.splits else None
        counts = Counter(chain.from_iterable(train_labels or ()))
        return {name: counts[name] for name in self.classes}

    def find_unseen_labels(self, split_name: str) -> list[str]:
        """Returns the sorted labels of a scored split that aren't in `classes`."""
        return sorted(set(chain.from_iterable(self.splits[split_name].labels or ())).difference(self.classes))

    def _iter_label_warnings(self) -> Iterator[str]:
        train_counts = self.count_training_labels()
        if singleton_classes := [name for name in self.classes if train_counts[name] == 1]:
            yield f"With only one training sample: {format_name_list(singleton_classes)}"
        for name, split in self.splits.items():
            if unseen_labels := self.find_unseen_labels(name):
                listing = format_name_list([truncate_middle(label) for label in unseen_labels])
                yield f"Labels of the {name} split that training never saw, which count as errors: {listing}"
            if split.labels is None:
                yield f"The {name} set has no labels: it gets predictions only. {self.labeled_test_hint}"
            elif not self.multilabel and len(set(split.labels)) == 1:
                consequence = "AUROC has no meaning on it" if len(self.classes) == 2 else "its scores say little"
                yield f"The {name} split has only one class ({split.labels[0][0]}): {consequence}."

    def describe(self) -> str:
        """Returns a summary of the splits and classes for the log, with warnings about the labels."""
        lines = [
            f"{name}: {len(split):,} samples, {self.split_files.get(name, 'given')}"
            for name, split in self.splits.items()
        ]
        multilabel_note = ", several a sample" if self.multilabel else ""
        lines.append(f"{len(self.classes)} classes{multilabel_note}: {format_name_list(self.classes)}")
        if "train" in self.splits:
            lines += self.extra_schema.describe_columns(self.splits["train"])
        if self.unused_columns:
            column_names = [truncate_middle(name) for name in self.unused_columns]
            lines.append(f"Columns not used: {format_name_list(column_names)}")
        lines += self.notes
        lines += self._iter_label_warnings()
        return "\n  ".join([f"Data: {self.layout} in {self.root}", *lines])

    def encode_targets(self, split_name: str) -> np.ndarray:
        """Returns class indices, int64 [samples], or for a multilabel task multi-hot uint8 [samples, classes].

        The result of `find_unseen_labels` follows `classes`.
        """
        labels = self.splits[split_name].labels
        if labels is None:
            raise DataError(f"the {split_name} set has no labels. {self.labeled_test_hint}")
        index_by_class = {
            name: index for index, name in enumerate([*self.classes, *self.find_unseen_labels(split_name)])
        }
        class_indices = np.fromiter((index_by_class[name] for name in chain.from_iterable(labels)), np.int64)
        if not self.multilabel:
            return class_indices
        sample_indices = np.repeat(np.arange(len(labels)), [len(names) for names in labels])
        multi_hot = np.zeros((len(labels), len(index_by_class)), np.uint8)
        multi_hot[sample_indices, class_indices] = 1
        return multi_hot

    def compute_fingerprint(self) -> str:
        """Returns a digest of the classes and of every split's content. Runs store it, so it must not change."""
        split_fingerprints = sorted((name, split.fingerprint) for name, split in self.splits.items())
        serialized = json.dumps([self.classes, self.multilabel, split_fingerprints])
        return hashlib.sha256(serialized.encode()).hexdigest()[:32]
