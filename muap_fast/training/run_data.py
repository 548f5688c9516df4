"""A run's resolved config with its backbone and its splits, and what is derived from them without a model."""

from dataclasses import dataclass

import numpy as np

from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.peft_adapter import PeftAdapter
from muap_fast.artifacts.stored_split import StoredSplit
from muap_fast.backbones.backbone import Backbone
from muap_fast.config.model import LoraOptions
from muap_fast.config.resolved import TrainConfig
from muap_fast.data.bad_rows import BadRow
from muap_fast.data.dataset import Dataset, Labels
from muap_fast.data.groups import resolve_groups
from muap_fast.data.missing import resolve_missing_mask
from muap_fast.data.overlap import Overlap, TrainingSketch, find_overlap
from muap_fast.embedding.images import PreparedImages
from muap_fast.evaluation.per_class import find_rare_classes
from muap_fast.modalities.modality import ModalityName


@dataclass(frozen=True)
class RunData:
    """The inputs of one run. `dataset` has its final splits, after the validation samples were held out."""

    config: TrainConfig
    backbone: Backbone
    dataset: Dataset
    images: PreparedImages
    stored_split: StoredSplit
    bad_rows: list[BadRow]
    initial_adapter: Adapter | None  # of --init-from
    initial_lora: PeftAdapter | None  # of --lora-from
    modalities: tuple[ModalityName, ...]  # those that the adapter is trained on

    @property
    def data_fingerprint(self) -> str:
        """The fingerprint of the dataset before any sample was held out."""
        return self.stored_split.data_fingerprint

    @property
    def labels(self) -> Labels:
        return Labels(self.dataset.classes, self.dataset.multilabel)

    @property
    def selection_metric(self) -> str:
        """The validation metric that selects the best weights."""
        return self.config.scoring.metric

    @property
    def kept_classes(self) -> tuple[str, ...]:
        """The classes of the initial adapter under --keep-classes, whose weights this run does not fit."""
        return self.initial_adapter.labels.names if self.initial_adapter and self.config.schedule.keep_classes else ()

    @property
    def has_initial_factors(self) -> bool:
        """Whether --init-from or --lora-from supplies trained LoRA factors."""
        options = self.initial_adapter.options if self.initial_adapter else None
        return self.initial_lora is not None or (isinstance(options, LoraOptions) and bool(options.lora_layer_count))

    def find_rare_classes(self) -> list[str]:
        """Returns the classes with few training samples. A kept class is rare if it was in its own run."""
        counts = self.dataset.count_training_labels()
        if not (self.initial_adapter and self.kept_classes):
            return find_rare_classes(counts)
        new_counts = {name: counts[name] for name in self.dataset.classes[len(self.kept_classes) :]}
        return [*self.initial_adapter.data.get("rare_classes", ()), *find_rare_classes(new_counts)]

    @property
    def _initial_sketch(self) -> TrainingSketch | None:
        return self.initial_adapter.trained_on if self.initial_adapter else None

    def find_groups(self, split_name: str) -> np.ndarray:
        """Returns each sample's group index, [samples]. With `--group-column ''`, each sample is its own group."""
        return resolve_groups(self.dataset.splits[split_name], self.config.dataset.group_column)

    def find_overlap(self, split_name: str) -> Overlap:
        """Finds the split's samples that this run trains on, or that the initial adapter was trained on."""
        split = self.dataset.splits[split_name]
        overlap = find_overlap(self.dataset.splits["train"], split)
        if self._initial_sketch:
            return overlap | self._initial_sketch.find_overlap(split)
        return overlap

    def build_sketch(self) -> TrainingSketch:
        """Returns the sketch of this run's training samples and those of the initial adapter."""
        return TrainingSketch.from_split(self.dataset.splits["train"], self._initial_sketch)

    def draw_missing_mask(self, split_name: str, epoch: int | None = None) -> np.ndarray:
        """Returns the missing mask, uint8 [samples]. The pattern `auto` removes modalities only with an `epoch`."""
        pattern, rate = self.config.missing.get_spec(split_name)
        return resolve_missing_mask(
            self.dataset, split_name, self.config.dataset, pattern, rate, self.config.schedule.seed, epoch=epoch
        )

    def get_initial_missing_mask(self, split_name: str) -> np.ndarray:
        """Returns the missing mask of the first epoch. No modality is removed from an unlabeled split."""
        split = self.dataset.splits[split_name]
        if split.labels is None:
            return split.missing_mask
        return self.draw_missing_mask(split_name, epoch=0 if split_name == "train" else None)
