"""The first stage of a run: loads and checks the inputs, builds the model, and locks the output directory."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from muap_fast.artifacts.checkpoint import Checkpoint, load_checkpoint
from muap_fast.artifacts.run_directory import RunPlan, lock_run_directory
from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.backbones.frozen_embedders import FrozenImageEmbedder
from muap_fast.config.model import AutoOptions, InapplicableSettingError
from muap_fast.config.training import TrainOptions
from muap_fast.embedding.augmentation import ImageAugmentation
from muap_fast.engine.executor import Executor
from muap_fast.errors import ConfigError, DeviceError
from muap_fast.evaluation.cross_fit import Folds
from muap_fast.model.losses import compute_balanced_weights
from muap_fast.model.methods import get_method_class
from muap_fast.model.model import Model
from muap_fast.runtime.console import logger
from muap_fast.runtime.device_config import DeviceConfig, resolve_device_config
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.storage.run_files import CHECKPOINT
from muap_fast.training.calibration import validate_target_precision
from muap_fast.training.extra_modalities import add_extra_modalities
from muap_fast.training.fingerprints import compute_fingerprints, require_unchanged_inputs
from muap_fast.training.fusion_search import validate_search_inputs
from muap_fast.training.init_from import load_initial_weights
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.inputs import TrainingInputs
from muap_fast.training.job import Job
from muap_fast.training.lora_from import load_initial_lora
from muap_fast.training.messages import describe_run_start
from muap_fast.training.monitoring.profiling import MIN_PROFILED_STEPS
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.scoring import Scorer
from muap_fast.training.step.loader import FeatureLoader, Loader
from muap_fast.training.step.optimizer import import_apex_adam
from muap_fast.training.step.schedule import Schedule
from muap_fast.training.trainer import apply_stored_token_budget
from muap_kernels.dispatch import hardware

MIN_FP8_CAPABILITY = 90  # Hopper


def validate_device_support(options: TrainOptions, device_config: DeviceConfig) -> None:
    """Raises the errors that can be detected before any data is read."""
    get_method_class(options.model.method)
    if options.schedule.optimizer == "apex":
        import_apex_adam()
    if not options.schedule.fp8_backward:
        return
    if device_config.precision != "bf16":
        raise ConfigError(f"--fp8-backward needs --precision bf16, and this run would use {device_config.precision}")
    if device_config.on_gpu and hardware.get_hardware().capability < MIN_FP8_CAPABILITY:
        raise DeviceError(f"--fp8-backward needs a Hopper GPU or a later one, not a {torch.cuda.get_device_name()}")


def build_executor(inputs: TrainingInputs, device_config: DeviceConfig) -> Executor:
    """Returns the executor of a new model, which has the weights of --init-from or --lora-from if that is set."""
    config = inputs.config
    class_weights = None
    if config.schedule.class_weight == "balanced":
        targets = torch.from_numpy(inputs.dataset.encode_targets("train"))
        class_weights = compute_balanced_weights(targets, len(inputs.dataset.classes))
    model = Model(
        inputs.backbone,
        config.model,
        inputs.labels,
        device_config,
        class_weights=class_weights,
        seed=config.schedule.seed,
        dropout=config.schedule.backbone_dropout,
        label_smoothing=config.schedule.label_smoothing,
        fp8_backward=config.schedule.fp8_backward,
    )
    add_extra_modalities(model, inputs.dataset.extra_schema)
    if inputs.initial_adapter:
        load_initial_weights(inputs.initial_adapter, model)
    if inputs.initial_lora:
        load_initial_lora(inputs.initial_lora, model)
    return Executor(model, config.compute)


def _build_schedule(inputs: TrainingInputs, model: Model, sample_count: int) -> Schedule:
    config = inputs.config.schedule
    if model.starts_from_probe and not model.encoder.is_adapted:
        # The model is the probe itself, which full-batch L-BFGS fits without any optimizer step.
        return Schedule(config, sample_count, alternates=False, total_steps=0)
    validation_split = inputs.dataset.splits.get("val")
    can_validate = validation_split is not None and validation_split.labels is not None
    if isinstance(model.options, AutoOptions) and not (can_validate or inputs.has_initial_factors):
        # Nothing could show that LoRA is better than the other candidates.
        return Schedule(config, sample_count, alternates=False, total_steps=0)
    strata = inputs.compute_strata() if config.shuffle == "balanced" else None
    return Schedule(config, sample_count, alternates=bool(model.trainables.method.alternating()), strata=strata)


def _build_augmentation(inputs: TrainingInputs, model: Model) -> ImageAugmentation | None:
    config = inputs.config.schedule
    if config.augment == "none":
        return None
    if not isinstance(model.backbone.image_embedder, PatchEmbedder | FrozenImageEmbedder):
        family_name = model.backbone.family.display_name
        raise InapplicableSettingError(f"--augment has no effect on a {family_name}, which reads regions")
    if model.starts_from_probe and not model.encoder.is_adapted:
        raise InapplicableSettingError("--augment has no effect on a model that is only fitted on cached features")
    image_indices = inputs.dataset.splits["train"].image_indices
    assert image_indices is not None
    return ImageAugmentation.from_images(inputs.images, image_indices, config.seed, flips=config.augment == "crop-flip")


def build_loader(inputs: TrainingInputs, executor: Executor, distributed: DistributedContext) -> Loader:
    model = executor.model
    augmentation = _build_augmentation(inputs, model)
    samples = inputs.get_samples(executor, "train")
    schedule = _build_schedule(inputs, model, len(samples))
    loader_class = Loader if model.encoder.is_adapted or model.dropout or augmentation else FeatureLoader
    get_missing_mask = partial(inputs.draw_missing_mask, "train")
    return loader_class(executor, samples, get_missing_mask, schedule, distributed, augmentation)


def _load_resume_checkpoint(plan: RunPlan, inputs: TrainingInputs, fingerprints: dict[str, str]) -> Checkpoint | None:
    path = plan.directory / CHECKPOINT
    if not (plan.settings.invocation.resume and path.exists()):
        return None
    checkpoint = load_checkpoint(path)
    require_unchanged_inputs(checkpoint.fingerprints, fingerprints, inputs.dataset, plan.directory)
    return checkpoint


def _find_groups_by_split(inputs: TrainingInputs) -> dict[str, np.ndarray]:
    return {
        name: inputs.find_groups(name)
        for name, split in inputs.dataset.splits.items()
        if name != "train" and split.labels is not None
    }


def _build_scorers(
    inputs: TrainingInputs, executor: Executor, distributed: DistributedContext, groups_by_split: dict[str, np.ndarray]
) -> dict[str, Scorer]:
    """Returns a scorer for each split except train."""
    scorers = {}
    for name in inputs.dataset.splits:
        if name == "train":
            continue
        samples = inputs.get_samples(executor, name)
        scenarios = inputs.build_scenarios(name, samples)
        folds = None
        # Without a labeled test split, the run's estimate is cross-fitted on validation. That needs two groups.
        if name == "val" and groups_by_split.keys() == {"val"} and np.ptp(groups_by_split["val"]) > 0:
            train_targets = inputs.dataset.encode_targets("train")
            fits_thresholds = inputs.config.scoring.fit_thresholds
            folds = Folds(scenarios, groups_by_split["val"], inputs.selection_metric, train_targets, fits_thresholds)
        scorers[name] = Scorer(executor, samples, scenarios, distributed, folds)
    return scorers


def _validate_profile_length(job: Job) -> None:
    completed_steps = job.checkpoint.step if job.checkpoint else 0
    remaining_steps = max(0, job.final_step - completed_steps)
    if job.inputs.config.invocation.profile and remaining_steps < MIN_PROFILED_STEPS:
        raise ConfigError(f"--profile needs {MIN_PROFILED_STEPS} steps, and this run has {remaining_steps} remaining")


def prepare_job(plan: RunPlan, distributed: DistributedContext, resources: ResourceCache, run_scope: ExitStack) -> Job:
    """Returns the job for `plan`. The lock on its output directory is held until `run_scope` exits."""
    device_config = resolve_device_config(plan.settings.compute)
    validate_device_support(plan.settings, device_config)
    inputs = load_inputs(plan.settings, plan.directory, device_config, resources)
    fingerprints = compute_fingerprints(inputs)
    executor = build_executor(inputs, device_config)
    validate_search_inputs(inputs)
    validate_target_precision(inputs)

    distributed.run_on_main_and_broadcast(lambda: run_scope.enter_context(lock_run_directory(plan)))
    checkpoint = distributed.run_on_main_and_broadcast(lambda: _load_resume_checkpoint(plan, inputs, fingerprints))
    executor = apply_stored_token_budget(executor, checkpoint, inputs.config)

    loader = build_loader(inputs, executor, distributed)
    groups_by_split = _find_groups_by_split(inputs)
    scorers = _build_scorers(inputs, executor, distributed, groups_by_split)
    samples_by_split = {"train": loader.samples} | {name: scorer.samples for name, scorer in scorers.items()}
    logger.info("\n".join(describe_run_start(inputs, samples_by_split, loader, plan.directory)))
    job = Job(inputs, plan.directory, fingerprints, checkpoint, loader, scorers, groups_by_split)
    _validate_profile_length(job)
    return job
