"""Turns a run's splits into what training consumes: samples, strata and scenarios."""

from dataclasses import dataclass, field

import numpy as np

from muap_fast.batching.samples import Samples
from muap_fast.embedding.make_samples import make_samples, precompute_splits
from muap_fast.engine.executor import Executor
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.modalities.modality import Case
from muap_fast.modalities.text import TokenizedTexts
from muap_fast.training.run_data import RunData


@dataclass(frozen=True)
class TrainingInputs(RunData):
    """Adds the tokenized training texts to `RunData`, and builds the `Samples` of each split."""

    train_tokens: TokenizedTexts
    _samples_by_executor: dict[Executor, dict[str, Samples]] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_mask_redrawn(self) -> bool:
        """Whether the training split gets a new missing mask in each epoch."""
        return self.config.missing.missing == "auto"

    def compute_strata(self) -> np.ndarray:
        """Returns [training samples] stratum ids: one for each class or label set, in each case.

        The cases exclude the modalities that the pattern `auto` removes for one epoch.
        """
        targets = self.dataset.encode_targets("train")
        if targets.ndim == 2:
            _, targets = np.unique(np.packbits(targets, axis=1), axis=0, return_inverse=True)
        return targets.ravel() * len(Case) + self.draw_missing_mask("train")

    def get_covering_missing_masks(self, split_name: str) -> list[np.ndarray]:
        """Returns masks such that each modality that a sample ever has in the run is present in one of them."""
        missing_masks = [self.get_initial_missing_mask(split_name)]
        if split_name == "train" and self.is_mask_redrawn:
            missing_masks.append(self.dataset.splits[split_name].missing_mask)
        return missing_masks

    def build_scenarios(self, split_name: str, samples: Samples) -> Scenarios:
        """Returns the cases in which `samples` are scored: with --score-missing and `auto`, also without a modality."""
        scores_missing = (
            self.config.scoring.score_missing and self.config.missing.get_spec(split_name).missing == "auto"
        )
        drawn_mask = None
        if scores_missing and samples.targets is not None:
            drawn_mask = self.draw_missing_mask(split_name, epoch=0)
        return Scenarios(
            self.labels, samples.targets, samples.missing_mask, drawn_mask, modalities=samples.split.modalities
        )

    def _make_samples(self, executor: Executor, split_name: str) -> Samples:
        split = self.dataset.splits[split_name]
        return make_samples(
            executor.model,
            split,
            self.images,
            missing_mask=self.get_initial_missing_mask(split_name),
            targets=None if split.labels is None else self.dataset.encode_targets(split_name),
            tokens=self.train_tokens if split_name == "train" else None,
        )

    def get_samples(self, executor: Executor, split_name: str) -> Samples:
        """Returns the `Samples` of the split `split_name` for the model of `executor`.

        The first call for `executor` prepares every split, because the cache plans its disk space for all.
        """
        if executor not in self._samples_by_executor:
            samples_and_masks = {
                name: (self._make_samples(executor, name), self.get_covering_missing_masks(name))
                for name in self.dataset.splits
            }
            self._samples_by_executor[executor] = precompute_splits(executor, samples_and_masks)
        return self._samples_by_executor[executor][split_name]
