"""The state that the stages of a run share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from muap_fast.artifacts.checkpoint import Checkpoint
from muap_fast.config.model import AutoOptions
from muap_fast.engine.executor import Executor
from muap_fast.model.model import Model
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.scoring import Scorer
from muap_fast.training.step.loader import Loader


@dataclass(frozen=True)
class Job:
    """A run whose inputs are loaded and checked, whose model is built, and whose directory is locked."""

    inputs: TrainingInputs
    output_directory: Path
    fingerprints: dict[str, str]
    checkpoint: Checkpoint | None  # The checkpoint to resume from.
    loader: Loader
    scorers: dict[str, Scorer]  # One for each split except train.
    groups_by_split: dict[str, np.ndarray]  # [samples] for each labeled split except train

    @property
    def executor(self) -> Executor:
        return self.loader.executor

    @property
    def distributed(self) -> DistributedContext:
        return self.loader.distributed

    @property
    def labeled_scorers(self) -> dict[str, Scorer]:
        return {name: scorer for name, scorer in self.scorers.items() if scorer.scenarios.is_labeled}

    @property
    def validation_scorer(self) -> Scorer | None:
        """The scorer that selects among candidates, or None without a labeled validation split."""
        return self.labeled_scorers.get("val")

    @property
    def is_auto(self) -> bool:
        """Whether `training/auto` selects the adapter, in place of the trainer's validations."""
        return isinstance(self.inputs.config.model, AutoOptions)

    @property
    def final_step(self) -> int:
        """The number of completed steps at which this invocation stops."""
        total_steps = self.loader.schedule.total_steps
        max_steps = self.inputs.config.invocation.max_steps
        return total_steps if max_steps is None else min(total_steps, max_steps)

    def build_executor(self, model: Model) -> Executor:
        """Returns an executor for another model of this run. Its tuned implementations are stored with the run's."""
        return Executor(model, self.inputs.config.compute, dispatcher=self.executor.dispatcher)
