"""Runs a model on its device. It sizes the micro-batches, compiles and checks the kernels, and replays CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.batch import Batch
from muap_fast.batching.features import Features
from muap_fast.batching.packer import Packer
from muap_fast.batching.samples import Samples
from muap_fast.config.compute import MAX_ROW_BUDGET, ComputeOptions
from muap_fast.engine.cuda_graphs import GraphCache, StaticGraphCache
from muap_fast.engine.encoder_pass import EncoderPass, compute_prefix_outputs
from muap_fast.engine.merged_weights import MergedWeights
from muap_fast.engine.placeholders import build_placeholders
from muap_fast.engine.prefetch import prefetch_batches
from muap_fast.errors import DeviceError
from muap_fast.model.methods import Prompts
from muap_fast.model.model import Model
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.heap import retain_freed_memory
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.agreement import KernelMismatchError
from muap_kernels.dispatch.dispatcher import MAX_MEDIUM_TOKEN_COUNT, KernelDispatcher, get_size_class

CPU_TOKEN_BUDGET = 4096
MIN_RETAINING_TOKEN_COUNT = 512  # For a smaller batch, `malloc_trim` may take longer than the page faults.
# A token passes through only one tower of a dual encoder, so the launches bound its step up to a larger batch.
MAX_DUAL_ENCODER_GRAPH_TOKENS = 4 * MAX_MEDIUM_TOKEN_COUNT
MAX_HEAD_GRAPH_SAMPLES = 8  # For more, the towers run for long enough to hide the head's launches.
CHECK_SAMPLE_COUNT = 4  # in the batch on which the kernels are compared with their references
WARM_UP_GRAD_SCALE = 64.0  # Like a loss scale, it keeps fp16 gradients from underflowing into false mismatches.
MAX_ACTIVATION_BYTES = 21 * 2**29  # enough for 256 samples with short texts in one micro-batch


class Gradients(NamedTuple):
    """The result of one micro-batch."""

    task_loss: Tensor  # summed over its samples
    method_loss: Tensor | None  # summed likewise, from `PromptMethod.per_sample`
    # Of the loss times `grad_scale`: for the `EncoderParameters`, the head, and `MethodCaller.batch_parameters`.
    tensors: Sequence[Tensor]


def _get_token_capacity(model: Model) -> int:
    """Depends on the device's total memory instead of its free memory, so that a batch is always split the same way."""
    if not model.device_config.on_gpu:
        return CPU_TOKEN_BUDGET
    total_bytes = torch.cuda.get_device_properties(model.device_config.device).total_memory
    activation_bytes = min(total_bytes // 2, MAX_ACTIVATION_BYTES)
    return activation_bytes // model.encoder.get_saved_bytes_per_token()


def _build_merged_weights(model: Model, has_fixed_parameters: bool) -> MergedWeights:
    needs_contiguous = model.device_config.on_gpu or model.device_config.use_triton
    return MergedWeights(model.encoder, needs_contiguous, shares_memory=not (needs_contiguous or has_fixed_parameters))


def select_check_samples(missing_mask: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
    """Returns a few of `sample_indices`, including one of each missing case."""
    _, first_positions = np.unique(missing_mask[sample_indices], return_index=True)
    return np.union1d(sample_indices[first_positions], sample_indices[: CHECK_SAMPLE_COUNT - len(first_positions)])


@contextmanager
def translate_kernel_errors() -> Iterator[None]:
    try:
        yield
    except KernelMismatchError as error:
        raise DeviceError(f"on this device {error}. Run with --kernels torch.") from error


def _retain_activation_memory(batch: Batch) -> AbstractContextManager[None]:
    """On a CPU, lets each layer reuse the pages of the previous one."""
    is_large = batch.typical_token_count >= MIN_RETAINING_TOKEN_COUNT
    return retain_freed_memory() if is_large and batch.presence.is_cpu else nullcontext()


def _run_forward(
    model: Model, merged_weights: MergedWeights, dispatcher: KernelDispatcher, batch: Batch, *parameters: Tensor
) -> list[Tensor]:
    """Returns the feature matrix in a list, as `GraphCache` expects."""
    return [
        EncoderPass(model.encoder, dispatcher, batch, EncoderParameters(*parameters), merged_weights).features.matrix
    ]


@torch.no_grad()
def _run_forward_and_backward(
    model: Model,
    merged_weights: MergedWeights,
    dispatcher: KernelDispatcher,
    batch: Batch,
    grad_scale: Tensor,
    *parameters: Tensor,
) -> Sequence[Tensor]:
    """Returns the summed loss, and its gradients times `grad_scale` for `parameters` and for the head."""
    assert batch.targets is not None
    encoder_parameters = EncoderParameters(*parameters)
    if batch.is_padded:
        # A CUDA graph must include the merge, because its parameters are fixed tensors whose values change.
        merged_weights.invalidate_merge()
    merged_weights.merge_parameters(encoder_parameters)
    encoder_pass = EncoderPass(
        model.encoder,
        dispatcher,
        batch,
        encoder_parameters,
        merged_weights,
        dropout_rate=model.dropout,
        training=True,
    )
    loss, d_features, *d_head = model.compute_head_gradients(encoder_pass.features, batch.targets, grad_scale)
    return loss, *encoder_pass.backward(d_features, model.fp8_backward), *d_head


class Executor:
    """Runs micro-batches through `model`: `compute_features` in evaluation, and `compute_gradients` in training.

    In its methods, `step` is the index of the optimizer step, or None outside training. With `has_fixed_parameters`,
    as in prediction, every layer keeps its merged weights between batches on a CPU too. Executors that share a
    `dispatcher` select the same implementations.
    """

    def __init__(
        self,
        model: Model,
        options: ComputeOptions,
        has_fixed_parameters: bool = False,
        dispatcher: KernelDispatcher | None = None,
    ) -> None:
        device_config = model.device_config
        self.model = model
        self.dispatcher = dispatcher or device_config.create_dispatcher()
        token_capacity = _get_token_capacity(model)
        graph_budget = 0
        if options.graphs and device_config.on_gpu and device_config.use_triton and not hardware.INTERPRETED:
            graph_budget = token_capacity // 3  # A graph keeps its activations, in addition to those of eager calls.
        is_dual_encoder = len(model.encoder.towers) > 1
        self.packer = Packer(
            formats=tuple(tower.format for tower in model.encoder.towers),
            placement=model.encoder.placement,
            device=device_config.device,
            token_budget=options.row_budget or min(token_capacity, MAX_ROW_BUDGET),
            max_graph_tokens=min(MAX_MEDIUM_TOKEN_COUNT, graph_budget),
            max_training_graph_tokens=min(MAX_DUAL_ENCODER_GRAPH_TOKENS, graph_budget) if is_dual_encoder else 0,
            placeholders=build_placeholders(model, self.dispatcher.autotune_cache),
        )
        self._has_fixed_parameters = has_fixed_parameters
        self.merged_weights = _build_merged_weights(model, has_fixed_parameters)
        self._prefix_graphs = GraphCache()
        self._forward_graphs = GraphCache()
        self._training_graphs = GraphCache()
        self._head_graphs = StaticGraphCache(device_config.device)
        self._checked_towers: set[int] = set()
        self._compiled_variants: set[tuple[str, int, bool]] = set()  # size class, tower index, training

    def with_model(self, model: Model, **packer_changes: Any) -> "Executor":
        """Returns an executor for this model or a result of its `with_options`, with changed fields of the `Packer`.

        It shares the dispatcher and the compiled kernels, but not the graphs that hold this model's launches.
        """
        executor = copy(self)
        executor.model = model
        if model is not self.model:
            executor.merged_weights = _build_merged_weights(model, self._has_fixed_parameters)
        executor.packer = replace(self.packer, **packer_changes)
        executor._forward_graphs = GraphCache()
        executor._training_graphs = GraphCache()
        executor._head_graphs = StaticGraphCache(model.device_config.device)
        return executor

    def call_method(self, step: int | None) -> tuple[EncoderParameters, Prompts]:
        """Returns the encoder's parameters and the method's loss terms, both connected to autograd."""
        return self.model.method_caller.call_for_step(self.dispatcher, step)

    @torch.no_grad()
    def compute_parameters(self) -> EncoderParameters:
        """Returns the encoder's parameters for evaluation."""
        parameters, _ = self.call_method(step=None)
        return parameters.detach()

    def iter_batches(self, samples: Samples, sample_indices: np.ndarray) -> Iterator[Batch]:
        """Yields micro-batches for `compute_features`, in order. It checks a tower's kernels before their first use."""
        packer = self.packer
        samples = replace(samples, targets=None)
        if self.dispatcher.use_triton and len(sample_indices) and len(self._checked_towers) < len(packer.formats):
            check_indices = select_check_samples(samples.missing_mask, sample_indices)
            batch = packer.pack_batch(samples, check_indices, typical_token_count=1)
            if batch.towers.keys() - self._checked_towers:
                self.warm_up(batch, training=False, check_results=True)
        micro_batches = packer.split_into_micro_batches(samples, sample_indices)
        typical_token_count = int(packer.count_tokens(samples, micro_batches[0]).sum()) if micro_batches else 0
        batches = (packer.pack_batch(samples, indices, typical_token_count) for indices in micro_batches)
        yield from islice(batches, 1)  # The first may tune the kernels, so nothing else may use the device meanwhile.
        yield from prefetch_batches(batches, packer.device) if len(micro_batches) > 2 else batches

    def run_frozen_layers(self, batch: Batch) -> Batch:
        """Returns `batch` with the outputs of each `TowerPlan.frozen_prefix`, unless it has them or there are none."""
        encoder = self.model.encoder
        if batch.has_hidden_states or not encoder.frozen_prefixes:
            return batch
        self._compile_kernels(batch, training=False)
        function = partial(compute_prefix_outputs, encoder, self.dispatcher)
        with _retain_activation_memory(batch):
            return batch.with_hidden_states(self._prefix_graphs(function, batch.select_prefix_inputs()))

    @torch.no_grad()
    def compute_features(self, batch: Batch, parameters: EncoderParameters) -> Features:
        """Runs the encoder without dropout. Consecutive calls with the same `parameters` merge their factors once."""
        batch = self.run_frozen_layers(batch)
        self._compile_kernels(batch, training=False)
        table = self.model.method_caller.call_for_batch(parameters.prompt_table, batch, step=None).table
        self.merged_weights.merge_parameters(parameters)
        function = partial(_run_forward, self.model, self.merged_weights, self.dispatcher)
        with _retain_activation_memory(batch):
            (matrix,) = self._forward_graphs(function, batch, *parameters._replace(prompt_table=table))
        return Features(self.model.encoder.feature_specs, matrix, batch.presence)

    @torch.no_grad()
    def compute_logits(self, features: Features) -> Tensor:
        """Returns the head's logits [samples, classes]."""
        # A head that is still being fitted replaces its tensors, so a graph would read the old ones.
        is_capturable = self._has_fixed_parameters and self.model.method_caller.is_static
        if not (is_capturable and self.packer.max_graph_tokens and len(features) <= MAX_HEAD_GRAPH_SAMPLES):
            return self.model.compute_logits(features)

        def run_head(matrix: Tensor, presence: Tensor) -> list[Tensor]:
            return [self.model.compute_logits(Features(features.specs, matrix, presence))]

        (logits,) = self._head_graphs(len(features), run_head, features.matrix, features.presence)
        return logits.clone()

    def compute_gradients(
        self, batch: Batch, step: int, parameters: EncoderParameters, grad_scale: Tensor
    ) -> Gradients:
        """Runs `batch` forward to its loss and backward, and returns the loss and its gradients.

        `parameters` must be detached. `grad_scale` is a scalar on the device that multiplies the gradients.
        """
        batch = self.run_frozen_layers(batch)
        if batch.is_padded:
            self.merged_weights.invalidate_merge()  # A replay overwrites the weights without `merge_parameters`.
        function = partial(_run_forward_and_backward, self.model, self.merged_weights, self.dispatcher)
        if not self.packer.placement.per_sample:
            loss, *gradients = self._training_graphs(function, batch, grad_scale, *parameters)
            return Gradients(loss, None, gradients)

        # The backward pass of `per_sample` runs now, so that no activation outlives its micro-batch.
        method_caller = self.model.method_caller
        with torch.enable_grad():
            case_table = parameters.prompt_table.detach().requires_grad_()
            prompts = method_caller.call_for_batch(case_table, batch, step)
            loss, d_prompts, *other_gradients = self._training_graphs(
                function, batch, grad_scale, *parameters._replace(prompt_table=prompts.table.detach())
            )
            method_loss = torch.zeros_like(loss) if prompts.loss is None else prompts.loss.sum()
            # The empty sum connects the objective to autograd even if the prompts depend on nothing that trains.
            objective = (prompts.table * d_prompts).sum() + grad_scale * method_loss + case_table[:0].sum()
        leaves = [case_table, *method_caller.batch_parameters]
        d_case_table, *d_method = torch.autograd.grad(objective, leaves, materialize_grads=True)
        return Gradients(loss, method_loss.detach(), [d_case_table, *other_gradients, *d_method])

    def _call_all_operations(self, dispatcher: KernelDispatcher, batch: Batch, training: bool) -> None:
        model = self.model
        method_caller = model.method_caller
        step = 0 if training else None
        if model.encoder.frozen_prefixes and not batch.has_hidden_states:
            prefix_outputs = compute_prefix_outputs(model.encoder, dispatcher, batch.select_prefix_inputs())
            batch = batch.with_hidden_states(prefix_outputs)
        parameters, _ = method_caller.call_for_step(dispatcher, step)
        table = method_caller.call_for_batch(parameters.prompt_table, batch, step).table
        parameters = parameters._replace(prompt_table=table).detach()
        self.merged_weights.merge_parameters(parameters)
        if training:
            grad_scale = table.new_full((), WARM_UP_GRAD_SCALE)
            _, d_table, *_ = _run_forward_and_backward(
                model, self.merged_weights, dispatcher, batch, grad_scale, *parameters
            )
            if table.requires_grad:
                torch.autograd.grad(table, method_caller.parameters, d_table, allow_unused=True)
        _run_forward(model, self.merged_weights, dispatcher, batch, *parameters)

    def _run_without_side_effects(self, dispatcher: KernelDispatcher, batch: Batch, training: bool) -> None:
        """Calls every operation that `batch` needs, and then restores buffers such as running statistics."""
        trainables = self.model.trainables
        buffers = {name: buffer.clone() for name, buffer in trainables.named_buffers()}
        try:
            # Autograd stays on this thread, because `compile_ahead` does not apply to its GPU thread.
            with (
                translate_kernel_errors(),
                torch.set_grad_enabled(training),
                torch.autograd.set_multithreading_enabled(False),
            ):
                self._call_all_operations(dispatcher, batch, training)
        finally:
            for name, buffer in buffers.items():
                trainables.get_buffer(name).detach().copy_(buffer)

    def _compile_kernels(self, batch: Batch, training: bool) -> None:
        """Compiles the kernels for batches of this size in parallel, when the first such batch arrives."""
        if not self.dispatcher.use_triton or hardware.INTERPRETED:
            return
        size_class = get_size_class(batch.typical_token_count)
        variants = {(size_class, tower_index, mode) for tower_index in batch.towers for mode in (False, training)}
        if not variants <= self._compiled_variants:
            with self.dispatcher.compile_ahead() as compiling_dispatcher:
                self._run_without_side_effects(compiling_dispatcher, batch, training)
            self._compiled_variants |= variants

    def warm_up(self, batch: Batch, *, training: bool, check_results: bool = False) -> None:
        """Compiles and tunes the kernels of `batch`. With `check_results`, it compares each with its reference."""
        self._compile_kernels(batch, training)
        self._run_without_side_effects(replace(self.dispatcher, check_results=check_results), batch, training)
        if check_results:
            self._checked_towers.update(batch.towers)
        self.save_autotune_cache()

    def save_autotune_cache(self) -> None:
        """Stores the kernel implementations that were tuned so far, for later processes on this device."""
        self.model.device_config.save_autotune_cache(self.dispatcher.autotune_cache)
