"""A baseline's whole training step, on the engine's weights and batches: assembly, forward, backward and optimizer."""

import copy
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.baselines.packed_vilt import VARLEN_BACKENDS, PackedVilt
from bench.baselines.padded_vilt import PublishedVilt, SdpaVilt, pad_batch, rank_sdpa_backends
from bench.baselines.prompts import compute_prompt_table
from bench.baselines.siglip import SiglipBaseline
from bench.baselines.vilt import ViltBaseline
from bench.job import Job
from bench.timing import measure_rate
from bench.workloads import MASK_ALIGNMENT, get_batch_indices, get_image_source, get_text_source
from muap_fast.config.presets import DEFAULT_WEIGHT_DECAY
from muap_fast.inference.logits import compute_logits
from muap_fast.modalities.modality import TEXT, Case
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.loader import Loader
from muap_fast.training.step.optimizer import BETAS, EPSILON

# The relative error of the samples' losses, by Euclidean norm. In bf16, both sides are about 1% from float32.
LOSS_TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
MICRO_BATCH_COUNTS = (1, 2, 3, 4, 6, 8)

type BaselineBackbone = ViltBaseline | SiglipBaseline


def find_min_padding_splits(lengths: np.ndarray, max_group_count: int, granularity: int) -> list[int]:
    """Returns the indices at which to split the ascending `lengths` so that padding each group costs the fewest tokens.

    There are at most `max_group_count` groups, and each index is a multiple of `granularity`.
    """
    boundaries = np.append(np.arange(0, len(lengths), granularity), len(lengths))
    group_sizes = boundaries - boundaries[:, None]  # [start boundary, end boundary]
    group_costs = np.where(group_sizes >= 0, group_sizes * lengths[boundaries - 1], np.inf)
    # Dynamic programming: `min_costs[end]` is the cost up to that boundary, with one more group in each iteration.
    min_costs = group_costs[0]
    best_starts = []
    for _ in range(max_group_count - 1):
        costs = min_costs[:, None] + group_costs
        min_costs = costs.min(0)
        best_starts.append(costs.argmin(0))
    ends = [len(boundaries) - 1]
    for start_by_end in reversed(best_starts):
        ends.append(start_by_end[ends[-1]])
    return sorted(set(boundaries[ends].tolist()) - {0, len(lengths)})


def compare_losses(baseline_logits: Tensor, engine_logits: Tensor, targets: Tensor, precision: str) -> float:
    """Returns the relative error of the samples' losses. Raises ValueError if it exceeds `LOSS_TOLERANCES`."""
    expected = F.cross_entropy(engine_logits, targets, reduction="none")
    actual = F.cross_entropy(baseline_logits, targets, reduction="none")
    error = float((actual - expected).norm() / expected.norm())
    if not error <= LOSS_TOLERANCES[precision]:  # NaN fails too.
        raise ValueError(f"the baseline's losses differ from the engine's by {error:.2g}")
    return error


def build_optimizer(trainables: torch.nn.Module) -> torch.optim.AdamW:
    parameters_by_decay: dict[float, list[Tensor]] = {0.0: [], DEFAULT_WEIGHT_DECAY: []}
    for name, parameter in trainables.named_parameters():
        decay = 0.0 if name.endswith("bias") or "norm" in name else DEFAULT_WEIGHT_DECAY
        parameters_by_decay[decay].append(parameter)
    groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in parameters_by_decay.items()]
    return torch.optim.AdamW(groups, betas=BETAS, eps=EPSILON, fused=True)


class BaselineTrainer:
    """Trains a copy of the engine's trainables through `backbone`.

    With `sorted_group_count` above 1, each batch is sorted by length and split into at most that many micro-batches.
    """

    def __init__(self, loader: Loader, backbone: BaselineBackbone, dropout_rate: float) -> None:
        self.loader = loader
        self.backbone = backbone
        self.dropout_rate = dropout_rate
        self.sorted_group_count = 1
        self.trainables = copy.deepcopy(loader.model.trainables)
        self._trained_sample_count = 0
        self._device_config = loader.model.device_config
        self._is_published = isinstance(backbone, PublishedVilt)
        self._optimizer = build_optimizer(self.trainables)
        self._image_length = len(get_image_source(loader).placeholder)

    def _get_padded_text_lengths(self, text_lengths: np.ndarray) -> np.ndarray:
        """Returns the length that each text would be padded to if it were the longest of its micro-batch."""
        if self._is_published:
            return np.full_like(text_lengths, get_text_source(self.loader).max_text_len)
        if self._device_config.on_gpu:
            return text_lengths + -(text_lengths + self._image_length) % MASK_ALIGNMENT
        return text_lengths

    def _split_to_fit_memory(self, batch_indices: np.ndarray, sequence_length: int) -> list[np.ndarray]:
        """Splits samples of `sequence_length` tokens into micro-batches whose saved activations fit in memory."""
        tower = self.loader.model.encoder.towers[0]
        itemsize = self._device_config.dtype.itemsize
        bytes_per_token = 14 * tower.hidden_size * itemsize  # in each layer
        if self._is_published:  # Its norms and attention weights are float32, and autocast adds 16-bit copies.
            bytes_per_token += 8 * tower.hidden_size + tower.head_count * sequence_length * (4 + itemsize % 4)
        if self._device_config.on_gpu:
            available_bytes = torch.cuda.get_device_properties(self._device_config.device).total_memory // 2
        else:
            available_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3
        max_sample_count = max(1, available_bytes // (bytes_per_token * sequence_length * len(tower.layers)))
        return np.array_split(batch_indices, math.ceil(len(batch_indices) / max_sample_count))

    def _group_by_length(self, sequence_lengths: np.ndarray) -> list[np.ndarray]:
        sample_count = len(sequence_lengths)
        if self.sorted_group_count == 1:
            return [np.arange(sample_count)]
        order = sequence_lengths.argsort(kind="stable")
        granularity = max(2, sample_count // 64)
        return np.split(order, find_min_padding_splits(sequence_lengths[order], self.sorted_group_count, granularity))

    def _iter_micro_batches(self, sample_indices: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields each micro-batch's indices within `sample_indices`, and the backbone's input for it."""
        if isinstance(self.backbone, SiglipBaseline):
            yield np.arange(len(sample_indices)), self.backbone.build_batch(sample_indices)
            return
        loader = self.loader
        placement = loader.executor.packer.placement
        is_text_missing = TEXT.is_missing(loader.samples.missing_mask[sample_indices])
        text_lengths = loader.samples.sources[TEXT].count_tokens(sample_indices, is_text_missing)
        non_text_length = self._image_length + placement.inserted_length * placement.insertion_count
        if isinstance(self.backbone, PackedVilt):
            mean_length = int(text_lengths.mean()) + non_text_length
            for indices in self._split_to_fit_memory(np.arange(len(sample_indices)), mean_length):
                yield indices, self.backbone.pack_batch(loader, sample_indices[indices], text_lengths[indices])
            return
        padded_text_lengths = self._get_padded_text_lengths(text_lengths)
        sequence_lengths = padded_text_lengths + non_text_length
        for group in self._group_by_length(sequence_lengths):
            for indices in self._split_to_fit_memory(group, int(sequence_lengths[group].max())):
                padded_length = int(padded_text_lengths[indices].max())
                yield indices, pad_batch(loader, sample_indices[indices], text_lengths[indices], padded_length)

    def _run_model(self, batch: Any, table: Tensor) -> Tensor:
        return self.trainables.head(*self.backbone(batch, table))

    def step(self, step_index: int) -> Tensor:
        """Runs one optimizer step, and returns its task loss without synchronizing with the device."""
        loader = self.loader
        assert loader.samples.targets is not None
        device = self._device_config.device
        method = self.trainables.method
        phase = loader.schedule.get_phase(step_index)
        sample_indices = get_batch_indices(loader, step_index)
        sample_count = len(sample_indices)
        self.backbone.set_dropout(self.dropout_rate)

        # The micro-batches accumulate their gradients in `table_leaf`, so `f_missing` has one backward pass a step.
        table, divergence = compute_prompt_table(method)
        table_leaf = table.detach().requires_grad_()
        losses = []
        for indices, batch in self._iter_micro_batches(sample_indices):
            targets = to_device(torch.from_numpy(loader.samples.targets[sample_indices[indices]]), device)
            logits = self._run_model(batch, table_leaf)
            loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=loader.model.label_smoothing)
            loss = loss / sample_count
            loss.backward()
            losses.append(loss.detach())
        if phase.kl_weight:
            case_counts = np.bincount(loader.samples.missing_mask[sample_indices], minlength=len(Case))
            d_divergence = to_device(torch.tensor(case_counts * phase.kl_weight / sample_count).float(), device)
            torch.autograd.backward([table, divergence], [table_leaf.grad, d_divergence])
        else:
            table.backward(table_leaf.grad)

        if phase.frozen_prompt:
            method.alternating()[phase.frozen_prompt].grad = None
        for group in self._optimizer.param_groups:
            group["lr"] = loader.schedule.get_lr(step_index)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._trained_sample_count += sample_count
        return torch.stack(losses).sum()

    def run_steps(self, step_indices: range) -> int:
        """Returns the number of samples in those steps."""
        initial_count = self._trained_sample_count
        for step_index in step_indices:
            self.step(step_index)
        return self._trained_sample_count - initial_count

    def compute_logits(self, sample_indices: np.ndarray) -> Tensor:
        """Returns [len(sample_indices), classes] on the CPU, without dropout."""
        self.backbone.set_dropout(0.0)
        table, _ = compute_prompt_table(self.trainables.method)
        batch_size = self.loader.schedule.batch_size
        output_indices = []
        logits = []
        for start in range(0, len(sample_indices), batch_size):
            for indices, batch in self._iter_micro_batches(sample_indices[start : start + batch_size]):
                output_indices.append(start + indices)
                logits.append(self._run_model(batch, table).detach())
        return torch.cat(logits).cpu()[np.concatenate(output_indices).argsort()]

    def compute_loss_error(self) -> float:
        """Returns the relative error of the first batch's per-sample losses against the engine's.

        Call it before either side has trained. Raises ValueError if the error exceeds `LOSS_TOLERANCES`.
        """
        loader = self.loader
        assert loader.samples.targets is not None
        sample_indices = get_batch_indices(loader, 0)
        engine_logits = torch.from_numpy(compute_logits(loader.executor, loader.samples, sample_indices))
        # Without dropout, gradients stay enabled, so that this checks the same compiled code that trains.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.dropout_rate):
            baseline_logits = self.compute_logits(sample_indices)
        targets = torch.from_numpy(loader.samples.targets[sample_indices])
        return compare_losses(baseline_logits, engine_logits, targets, self._device_config.precision)

    def tune_sorted_group_count(self) -> None:
        """Sets `sorted_group_count` to the entry of `MICRO_BATCH_COUNTS` that measures fastest."""
        rates = {}
        for group_count in MICRO_BATCH_COUNTS:
            self.sorted_group_count = group_count
            self.step(0)
            rates[group_count] = measure_rate(lambda _: sum(self.run_steps(range(1)) for _ in range(3)))
        self.sorted_group_count = max(rates, key=rates.__getitem__)


def select_varlen_backend(job: Job, trainer: BaselineTrainer) -> None:
    """Sets the packed baseline of `trainer` to the `varlen_attn` backend whose whole steps measure fastest.

    The first epoch is not timed, because cuDNN builds a plan for each shape.
    """
    backbone = trainer.backbone
    assert isinstance(backbone, PackedVilt)
    epoch_steps = range(trainer.loader.schedule.steps_per_epoch)
    rates = {}
    for backend in VARLEN_BACKENDS:
        backbone.attention_backend = backend
        try:
            trainer.run_steps(epoch_steps)
            rates[backend] = measure_rate(lambda _: trainer.run_steps(epoch_steps))
        except RuntimeError as error:  # The backend has no kernel for this device or these shapes.
            job.record_failure("unusable_backends", f"varlen {backend.name}", error)
    backbone.attention_backend = max(rates, key=rates.__getitem__)
    job.record_metrics(choices={"varlen_attn back end": backbone.attention_backend.name})


def build_sdpa_trainer(job: Job, loader: Loader, dropout_rate: float, is_compiled: bool) -> BaselineTrainer:
    """Uses the fastest SDPA backend that gives the engine's losses. For prediction, call it with gradients disabled."""
    compile_backend = job.size.compile_backend if is_compiled else None
    for backend in rank_sdpa_backends(loader, training=torch.is_grad_enabled()):
        try:
            trainer = BaselineTrainer(loader, SdpaVilt(loader, backend, compile_backend), dropout_rate)
            trainer.compute_loss_error()
            if torch.is_grad_enabled():  # A second trainer tests the backward pass, so that `trainer` stays untrained.
                BaselineTrainer(loader, trainer.backbone, dropout_rate).step(0)
        except Exception as error:  # The compiler and cuDNN raise many exception types.
            job.record_failure("unusable_backends", backend.name, error)
        else:
            job.record_metrics(choices={"SDPA back end": backend.name})
            return trainer
    raise RuntimeError("no SDPA backend gives the engine's losses")
