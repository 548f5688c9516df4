"""Each step's samples, phase and learning rate. All follow from the step index, so resuming needs no other state."""

import math
from dataclasses import dataclass

import numpy as np

from muap_fast.config.resolved import ScheduleConfig
from muap_fast.data.hashes import hash_with_salt
from muap_fast.runtime.ragged import compute_positions

WARMUP_DIVISOR = 10  # The learning rate rises during the first tenth of the steps.


@dataclass(frozen=True)
class Phase:
    """Determines which parameters a step updates, and how its loss weights the prompts' KL divergence."""

    name: str
    frozen_prompt: str | None = None  # The name of the prompt whose weights and Adam state stay unchanged.
    kl_weight: float = 0.0


def _build_phase_cycle(config: ScheduleConfig, alternates: bool) -> list[Phase]:
    if not alternates:
        # A joint step combines a text step and an image step.
        return [Phase("joint", kl_weight=(config.kl_text + config.kl_image) / 2)]
    cycle = []
    if config.text_step:
        cycle.append(Phase("text", frozen_prompt="image", kl_weight=config.kl_text))
    if config.image_step:
        cycle.append(Phase("image", frozen_prompt="text", kl_weight=config.kl_image))
    return cycle + [Phase("alignment")] * config.alignment_steps


class Schedule:
    """Steps and epochs are indexed from 0.

    `alternates` is whether the method trains its prompts in alternating phases. Each stratum of `strata` [samples] is
    spread evenly over an epoch. `total_steps` replaces the length that follows from `config.epochs`.
    """

    def __init__(
        self,
        config: ScheduleConfig,
        sample_count: int,
        alternates: bool,
        strata: np.ndarray | None = None,
        total_steps: int | None = None,
    ) -> None:
        self.sample_count = sample_count
        self.strata = strata
        self.seed = config.seed
        self.batch_size = config.batch_size
        self.peak_lr = config.lr
        self._has_cosine_decay = config.lr_decay == "cosine"
        self.validations_per_epoch = config.validations
        self.steps_per_epoch = math.ceil(sample_count / self.batch_size)
        self.total_steps = config.epochs * self.steps_per_epoch if total_steps is None else total_steps
        self.epoch_count = math.ceil(self.total_steps / self.steps_per_epoch)
        self._steps_per_phase = config.phase_steps
        self._phase_cycle = _build_phase_cycle(config, alternates)

    def get_epoch(self, step_index: int) -> int:
        return step_index // self.steps_per_epoch

    def get_phase(self, step_index: int) -> Phase:
        return self._phase_cycle[step_index // self._steps_per_phase % len(self._phase_cycle)]

    def get_lr(self, step_index: int) -> float:
        """Returns the learning rate, which rises linearly to `peak_lr` and then decays toward zero."""
        warmup_steps = max(1, self.total_steps // WARMUP_DIVISOR)
        warmup_factor = (step_index + 1) / warmup_steps
        decay_factor = (self.total_steps - step_index) / max(1, self.total_steps - warmup_steps)
        if self._has_cosine_decay and decay_factor < 1:
            decay_factor = (1 - math.cos(math.pi * decay_factor)) / 2
        return self.peak_lr * min(warmup_factor, decay_factor)

    def count_validations(self, completed_steps: int) -> int:
        """Returns the number of validations due so far. They are evenly spaced, with one at each epoch's end."""
        return completed_steps * self.validations_per_epoch // self.steps_per_epoch

    def should_validate_after(self, step_index: int) -> bool:
        return self.count_validations(step_index + 1) > self.count_validations(step_index)

    def get_sample_order(self, epoch: int) -> np.ndarray:
        """Returns the sample indices in the order of `epoch`, [samples].

        The order comes from a hash. A later numpy release may change a generator's stream, which would break resuming.
        """
        hashes = hash_with_salt(np.arange(self.sample_count, dtype=np.uint64), f"order/{self.seed}/{epoch}")
        if self.strata is None:
            return hashes.argsort()
        indices_by_stratum = np.lexsort((hashes, self.strata))
        sizes = np.unique(self.strata, return_counts=True)[1]
        # The samples of a stratum are evenly spaced over the interval [0, 1), from a random offset.
        offsets = hash_with_salt(np.arange(len(sizes), dtype=np.uint64), f"starts/{self.seed}/{epoch}") / 2.0**64
        epoch_fractions = (compute_positions(sizes) + np.repeat(offsets, sizes)) / np.repeat(sizes, sizes)
        return indices_by_stratum[epoch_fractions.argsort(kind="stable")]

    def get_batch_indices(self, sample_order: np.ndarray, step_index: int) -> np.ndarray:
        """Returns the sample indices of a step, from the `sample_order` of that step's epoch."""
        start = step_index % self.steps_per_epoch * self.batch_size
        return sample_order[start : start + self.batch_size]
