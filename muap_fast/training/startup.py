"""The stages between preparing a job and taking its first step."""

from muap_fast.artifacts.run_directory import write_editable_output
from muap_fast.artifacts.stored_settings import save_settings
from muap_fast.data.bad_rows import write_bad_rows
from muap_fast.runtime.console import logger
from muap_fast.storage import run_files
from muap_fast.training.init_from import has_initial_adapter_copy, is_selection_candidate
from muap_fast.training.job import Job
from muap_fast.training.messages import format_validation
from muap_fast.training.probe import Probe, fit_probe
from muap_fast.training.trainer import Trainer


def create_trainer(job: Job) -> Trainer:
    """Returns the trainer. If the weights of --init-from may become the adapter, they are its first candidate."""
    inputs = job.inputs
    trainer = Trainer(
        job.loader,
        None if job.is_auto else job.validation_scorer,
        inputs.config,
        job.output_directory,
        job.fingerprints,
        inputs.selection_metric,
    )
    if inputs.initial_adapter and not job.is_auto and is_selection_candidate(inputs.initial_adapter, inputs.dataset):
        trainer.selector.add_candidate(step=0, is_initial=True)
    return trainer


def fit_initial_probe(job: Job) -> Probe | None:
    """Fits the linear probe that initializes the head, if the model starts from one."""
    if not job.executor.model.starts_from_probe:
        return None
    probe = fit_probe(job)
    if probe.validation and job.loader.schedule.total_steps:
        logger.info(f"Probe, {format_validation(probe.validation.scores, job.inputs.selection_metric)}")
    return probe


def write_input_records(job: Job) -> None:
    """On the main rank, writes the files that a resumed run reads, and the list of bad rows."""
    if not job.distributed.is_main:
        return
    inputs = job.inputs
    run_directory = job.output_directory
    save_settings(run_directory, inputs.config)
    inputs.stored_split.save(run_directory)
    if inputs.initial_adapter and not has_initial_adapter_copy(run_directory):
        inputs.initial_adapter.save(run_directory / run_files.INIT_FROM)
    if inputs.initial_lora and not (run_directory / run_files.LORA_FROM).exists():
        inputs.initial_lora.save_copy(run_directory / run_files.LORA_FROM)
    if inputs.bad_rows:
        with write_editable_output(run_directory / run_files.BAD_ROWS) as temporary_path:
            write_bad_rows(inputs.bad_rows, temporary_path)


def start_or_resume_run(job: Job, trainer: Trainer, probe: Probe | None) -> None:
    """Restores `trainer` from the job's checkpoint, if there is one, and writes the run's first files."""
    if job.checkpoint:
        trainer.restore_checkpoint(job.checkpoint)
    write_input_records(job)
    if job.checkpoint:
        logger.info(f"Resuming after step {job.checkpoint.step:,}")
    if probe and trainer.completed_steps == 0:
        # The head is already fitted to the data, so --resume needs the checkpoint's fingerprints to detect a change.
        trainer.save_checkpoint()
        trainer.wait_for_checkpoint()
