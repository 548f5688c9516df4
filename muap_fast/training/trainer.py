"""The training loop: optimizer steps, validations and checkpoints."""

import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path

from muap_fast.artifacts.checkpoint import Checkpoint, CheckpointWriter
from muap_fast.config.resolved import TrainConfig
from muap_fast.engine.executor import Executor
from muap_fast.errors import Stopped
from muap_fast.runtime.console import show_progress
from muap_fast.storage.run_files import CHECKPOINT, PROFILE
from muap_fast.training.monitoring.log import RecordListener, RunLog
from muap_fast.training.monitoring.monitor import Monitor
from muap_fast.training.monitoring.profiling import Profiler
from muap_fast.training.monitoring.stopping import collect_stop_signals
from muap_fast.training.scoring import Scorer
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.optimizer import Optimizer
from muap_fast.training.step.train_step import TrainStep
from muap_fast.training.step.warm_up import warm_up_kernels
from muap_fast.training.weight_selection import WeightSelector


def _is_from_same_device(checkpoint: Checkpoint, executor: Executor) -> bool:
    return checkpoint.plan["signature"] == executor.model.device_config.signature


def apply_stored_token_budget(executor: Executor, checkpoint: Checkpoint | None, config: TrainConfig) -> Executor:
    """Returns an executor that splits batches as the run of `checkpoint` did, which bit-identical resuming requires.

    It is `executor` itself without a checkpoint from the same type of device, or if `config` sets --row-budget.
    """
    if checkpoint is None or config.compute.row_budget or not _is_from_same_device(checkpoint, executor):
        return executor
    return executor.with_model(executor.model, token_budget=checkpoint.plan["row_budget"])


class Trainer:
    """Trains the model of `loader`, and writes its log and its checkpoints to `output_directory`.

    `selection_metric` under `validation_scorer` selects the weights. Each checkpoint records `fingerprints`.
    """

    def __init__(
        self,
        loader: Loader,
        validation_scorer: Scorer | None,
        config: TrainConfig,
        output_directory: Path,
        fingerprints: dict[str, str],
        selection_metric: str = "loss",
    ) -> None:
        self._loader = loader
        self._executor = loader.executor
        self._model = loader.model
        self._distributed = loader.distributed
        self._invocation = config.invocation
        self._output_directory = output_directory
        self._fingerprints = fingerprints
        self._optimizer = Optimizer(
            self._model.trainables,
            config.schedule.optimizer,
            scales_loss=self._model.device_config.precision == "fp16",
            head_lr_scale=config.schedule.classifier_lr_scale,
            weight_decay=config.schedule.weight_decay,
        )
        self._checkpoint_writer = CheckpointWriter(output_directory / CHECKPOINT)
        self.selector = WeightSelector(self._model.trainables, validation_scorer, selection_metric)
        self.completed_steps = 0
        self.training_seconds = 0.0

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._model.trainables.load_tensors(checkpoint.weights)
        self._optimizer.load_state(checkpoint.optimizer)
        self.selector.load_state(checkpoint, self._loader.schedule.count_validations(checkpoint.step))
        self.completed_steps = checkpoint.step
        self.training_seconds = checkpoint.training_seconds
        if _is_from_same_device(checkpoint, self._executor):
            self._executor.dispatcher.autotune_cache.update(checkpoint.plan["implementations"])

    def save_checkpoint(self) -> None:
        """Starts writing a checkpoint in the background, on the main rank."""
        if not self._distributed.is_main:
            return
        checkpoint = Checkpoint(
            step=self.completed_steps,
            fingerprints=self._fingerprints,
            plan={
                "signature": self._model.device_config.signature,
                "row_budget": self._executor.packer.token_budget,
                "implementations": dict(self._executor.dispatcher.autotune_cache),
            },
            training_seconds=self.training_seconds,
            weights=self._model.trainables.copy_tensors(),
            optimizer=self._optimizer.export_state(),
            **self.selector.export_state(),
        )
        self._checkpoint_writer.write(checkpoint)

    def wait_for_checkpoint(self) -> None:
        self._checkpoint_writer.wait()

    def train_until(self, final_step: int, on_record: RecordListener | None = None) -> None:
        """Trains until `final_step` steps are complete. On the main rank, `on_record` gets each record of the log.

        Afterward the model has the weights that validated best or, without validation, the last ones.
        """
        with ExitStack() as stack:
            log = None
            if self._distributed.is_main:
                log = stack.enter_context(closing(RunLog(self._output_directory, self.completed_steps, on_record)))
            stack.callback(self.wait_for_checkpoint)
            if self.completed_steps < final_step:
                warm_up_kernels(self._loader)
                self._run_steps(final_step, log)
        # The last weights are a candidate even between scheduled validations. No checkpoint records this candidate,
        # so it cannot change a resumed run.
        last_step_index = self.completed_steps - 1
        is_validated = last_step_index >= 0 and self._loader.schedule.should_validate_after(last_step_index)
        if not is_validated or self.selector.best is None:
            self.selector.add_candidate(self.completed_steps)
        self.selector.load_best_weights()

    def _run_steps(self, final_step: int, log: RunLog | None) -> None:
        schedule = self._loader.schedule
        device_config = self._model.device_config
        with ExitStack() as stack:
            train_step = stack.enter_context(closing(TrainStep(self._executor, self._optimizer, self._distributed)))
            batches = stack.enter_context(closing(self._loader.iter_steps(range(self.completed_steps, final_step))))
            profiler = None
            if self._invocation.profile and self._distributed.is_main:
                profiler = Profiler(self._output_directory / PROFILE, device_config.on_gpu)
                stack.callback(profiler.close)
            stop_signals = stack.enter_context(collect_stop_signals())
            progress = stack.enter_context(show_progress("Training", final_step, self.completed_steps))
            monitor = Monitor(device_config, schedule, log, progress, self.training_seconds)
            last_checkpoint_time = time.monotonic()

            for batch in batches:
                phase = schedule.get_phase(batch.step_index)
                stats = train_step.step(batch, phase, schedule.get_lr(batch.step_index), bool(stop_signals))
                monitor.add_step(batch, stats, self._loader.data_stopwatch.pop_seconds())
                self.completed_steps += 1
                if profiler:
                    profiler.record_step()

                should_stop = self._should_stop(monitor, stop_signals)
                should_validate = schedule.should_validate_after(batch.step_index)
                is_checkpoint_due = time.monotonic() - last_checkpoint_time >= self._invocation.checkpoint_seconds
                if should_stop or should_validate or is_checkpoint_due or self.completed_steps == final_step:
                    monitor.check_pending_steps()
                    scores = self.selector.add_candidate(self.completed_steps) if should_validate else {}
                    monitor.drain_pending_steps(scores)
                    self.training_seconds = monitor.training_seconds
                    last_checkpoint_time = time.monotonic()
                    self.save_checkpoint()
                    monitor.restart_clock()
                if should_stop:
                    self._raise_stopped(stop_signals)

    def _should_stop(self, monitor: Monitor, stop_signals: list[int]) -> bool:
        """A single process stops at once. Several ranks stop at the step by which all have seen the request."""
        if stop_signals and self._distributed.world_size == 1:
            return True
        return self.completed_steps >= monitor.stop_after_step

    def _raise_stopped(self, stop_signals: list[int]) -> None:
        self._distributed.run_on_main_and_broadcast(self.wait_for_checkpoint)
        # `stop_signals` is empty on a rank that stops because another rank received a signal.
        raise Stopped(
            f"Stopped after step {self.completed_steps:,}. Continue with --resume --output {self._output_directory}",
            stop_signals[0] if stop_signals else signal.SIGTERM,
        )
