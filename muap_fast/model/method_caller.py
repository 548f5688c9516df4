"""Calls a method in the right mode and with reproducible random draws, and validates what it returns."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import ATTENTION_INPUTS, Tower
from muap_fast.batching.batch import Batch
from muap_fast.batching.placement import PromptPlacement
from muap_fast.config.model import PROJECTIONS
from muap_fast.errors import MethodError
from muap_fast.model.dense import PromptAttention, WeightUpdate, build_dense_layout, list_dense_tensors
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.methods import BUILT_IN_METHODS, EmbeddedSamples, PromptMethod, Prompts
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.seeding import seed_global_generators
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.primitives.varlen import CASE_COUNT


class MethodCaller:
    """Gets the `EncoderParameters` from `method`, and raises `MethodError` if they are invalid.

    In its methods, `step` is the index of the optimizer step, or None for eval mode.
    """

    def __init__(self, method: PromptMethod, backbone: Backbone, seed: int, device: torch.device) -> None:
        self._method = method
        self._hidden_size = backbone.hidden_size
        self._towers = {tower.name: tower for tower in backbone.towers}
        self._seed = seed
        self._device = device
        self._has_checked_buffers = False
        self._no_values = torch.empty(0, device=device)
        self.parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        # These get a gradient from each micro-batch, in addition to the one through the step's `EncoderParameters`.
        self.batch_parameters = self.parameters if method.is_per_sample else []

        if method.level not in ("input", "attention"):
            raise self._make_error(f"has the level {method.level!r}, which must be 'input' or 'attention'")
        if unknown_keys := method.alternating().keys() - {"text", "image"}:
            key = unknown_keys.pop()
            raise self._make_error(f"names {key!r} in alternating(), whose keys must be 'text' and 'image'")
        with torch.no_grad(), self.enter_mode(None):
            prompts = self._validate_types(method(KernelDispatcher(device, use_triton=False)))
            factors = method.get_low_rank_factors()
            updates = {LowRankTarget(*target): update for target, update in method.get_weight_updates().items()}
            prompt_attention = method.get_prompt_attention()
        self.table_shape = prompts.table.shape
        self.initial_factors = {LowRankTarget(*target): LowRankFactors(*pair) for target, pair in factors.items()}
        self._validate_table_shape()
        self._validate_factors()
        self._validate_updates(updates)
        self._validate_prompt_attention(prompt_attention)
        self.dense_layout = build_dense_layout(updates, prompt_attention, method.weight_dropout if updates else 0.0)
        _, layer_count, prompt_length, _ = self.table_shape
        inserted_length = prompt_length if method.level == "input" else 0
        self.placement = PromptPlacement(layer_count, inserted_length, method.is_per_sample, method.overwritten_length)
        if method.is_static and method.is_per_sample:
            raise self._make_error("sets is_static, so it can't have per_sample()")
        # A subclass of a built-in method may not be static, so those do not all declare it.
        self.is_static = method.is_static or type(method) in BUILT_IN_METHODS
        if method.encodes_placeholders and (method.is_per_sample or not (layer_count or factors or updates)):
            raise self._make_error("sets encodes_placeholders, so it must adapt a tower, and not by per_sample()")

    def _make_error(self, problem: str) -> MethodError:
        return MethodError(f"the method {type(self._method).__name__} {problem}")

    def _validate_table_shape(self) -> None:
        shape = self.table_shape
        prefix = f"returned a table of shape {list(shape)}"
        width = self._hidden_size
        if not self._method.shares_prompts:
            width = sum(tower.prompt_size for tower in self._towers.values())
        has_valid_axes = len(shape) == 4 and shape[0] == CASE_COUNT and shape[3] == width
        if not has_valid_axes or (shape[1] and not shape[2]):
            raise self._make_error(f"{prefix}, which must be [{CASE_COUNT} cases, layers, tokens, {width}]")
        if self._method.level == "attention" and shape[2] % 2:
            raise self._make_error(f"{prefix}. At attention level its length must be even: half keys, half values")
        max_overwritten_length = shape[2] if self._method.level == "input" else 0
        if not 0 <= self._method.overwritten_length <= max_overwritten_length:
            raise self._make_error(
                f"has an overwritten_length of {self._method.overwritten_length}, which must be from 0 to "
                f"{max_overwritten_length}, the number of tokens that it inserts"
            )

    def _get_weight_shape(self, target: LowRankTarget, name: str, count_layers: Callable[[Tower], int]) -> torch.Size:
        """Raises if `target`, for which the method has `name`, is not in the first `count_layers` of its tower."""
        tower = self._towers.get(target.tower)
        if tower is None or target.layer not in range(count_layers(tower)) or target.projection not in PROJECTIONS:
            depths = ", ".join(f"{tower.name} with {count_layers(tower)} layers" for tower in self._towers.values())
            raise self._make_error(
                f"has {name} for {tuple(target)}, but the towers are {depths}, and the projections are "
                f"{', '.join(PROJECTIONS)}"
            )
        return tower.layers[target.layer].get_linear(target.projection).weight.shape

    def _validate_factors(self) -> None:
        for target, (a, b) in self.initial_factors.items():
            output_size, input_size = self._get_weight_shape(target, "factors", lambda tower: tower.depth)
            self._validate_tensor("factor", a)
            self._validate_tensor("factor", b)
            if a.shape[1:] != (input_size,) or b.shape != (output_size, len(a)):
                raise self._make_error(
                    f"has factors of shapes {list(a.shape)} and {list(b.shape)} for {tuple(target)}, which must be "
                    f"[rank, {input_size}] and [{output_size}, rank]"
                )

    def _validate_updates(self, updates: Mapping[LowRankTarget, WeightUpdate]) -> None:
        dropout_rate = self._method.weight_dropout
        if not 0 <= dropout_rate < 1:
            raise self._make_error(f"has a weight_dropout of {dropout_rate}, which must be at least 0 and below 1")
        for target, update in updates.items():
            shape = self._get_weight_shape(target, "an update", lambda tower: len(tower.layers))
            if not isinstance(update, WeightUpdate):
                raise self._make_error(f"returned a {type(update).__name__} as an update: return WeightUpdate(weight)")
            self._validate_shape(f"weight update for {tuple(target)}", update.weight, shape)
            if update.bias is not None:
                self._validate_shape(f"bias update for {tuple(target)}", update.bias, shape[:1])
            is_attention_input = target.projection in ATTENTION_INPUTS
            if dropout_rate and not is_attention_input:
                raise self._make_error(f"sets weight_dropout, so it can't update the projection {target.projection}")
            fused_projections = ATTENTION_INPUTS if is_attention_input else [target.projection]
            if any(target._replace(projection=name) in self.initial_factors for name in fused_projections):
                raise self._make_error(
                    f"has an update for {tuple(target)}, so it can't have factors for {', '.join(fused_projections)} "
                    "in that layer: add B A to an update instead"
                )

    def _validate_prompt_attention(self, attention_by_tower: Mapping[str, PromptAttention]) -> None:
        _, layer_count, prompt_length, _ = self.table_shape
        if attention_by_tower and (not layer_count or self._method.level != "input" or self._method.is_per_sample):
            raise self._make_error("has a prompt attention, which needs prompts at input level, and no per_sample()")
        for name, (queries, projection) in attention_by_tower.items():
            tower = self._towers.get(name)
            if tower is None or not tower.is_unimodal:
                raise self._make_error(f"has a prompt attention for {name!r}, which is not a tower of one modality")
            self._validate_tensor("prompt attention's queries", queries)
            query_count = queries.shape[1] if queries.ndim == 3 else 0
            if not 0 < query_count <= prompt_length or queries.shape != (CASE_COUNT, query_count, tower.hidden_size):
                raise self._make_error(
                    f"has queries of shape {list(queries.shape)} for {name!r}, which must be "
                    f"[{CASE_COUNT} cases, 1 to {prompt_length} queries, {tower.hidden_size}]"
                )
            self._validate_shape(f"projection for {name!r}", projection, (tower.hidden_size, tower.hidden_size))

    def _validate_shape(self, name: str, tensor: Tensor, expected_shape: tuple[int, ...]) -> None:
        self._validate_tensor(name, tensor)
        if tensor.shape != expected_shape:
            raise self._make_error(f"has a {name} of shape {list(tensor.shape)}, which must be {list(expected_shape)}")

    def _validate_tensor(self, name: str, tensor: object) -> None:
        if not isinstance(tensor, Tensor):
            raise self._make_error(f"returned a {type(tensor).__name__} as its {name}, which must be a tensor")
        if tensor.dtype != torch.float32:
            raise self._make_error(f"returned a {name} of {tensor.dtype}, which must be torch.float32")
        if tensor.device != self._device:
            raise self._make_error(
                f"returned a {name} on {tensor.device}, which must be on {self._device} like its parameters"
            )

    def _validate_types(self, prompts: object) -> Prompts:
        if not isinstance(prompts, Prompts):
            raise self._make_error(f"returned a {type(prompts).__name__}: return Prompts(table)")
        for name, tensor in prompts._asdict().items():
            if tensor is not None or name == "table":
                self._validate_tensor(name, tensor)
        return prompts

    def _validate_prompts(self, result: object, entry_count: int, entry_name: str) -> Prompts:
        """Returns `result` with a contiguous table."""
        prompts = self._validate_types(result)
        expected_shape = [entry_count, *self.table_shape[1:]]
        if (shape := list(prompts.table.shape)) != expected_shape:
            raise self._make_error(
                f"returned a table of shape {shape} instead of {expected_shape}: the shape must stay the same"
            )
        for name, term in (("divergence", prompts.divergence), ("loss", prompts.loss)):
            if term is not None and term.shape != (entry_count,):
                raise self._make_error(
                    f"returned a {name} of shape {list(term.shape)}, which must be [{entry_count}]: "
                    f"one for each {entry_name}"
                )
        return prompts._replace(table=prompts.table.contiguous())

    def enter_mode(self, step: int | None, seed_suffix: str = "") -> AbstractContextManager[None]:
        """In eval mode the draws do not depend on the run's seed, which the model of a loaded adapter lacks."""
        if type(self._method) in BUILT_IN_METHODS:
            return nullcontext()
        self._method.train(step is not None)
        seed = 0 if step is None else zlib.crc32(f"{self._seed}/{step}{seed_suffix}".encode())
        return seed_global_generators(seed, self._device)

    def call_method(self, dispatcher: KernelDispatcher) -> tuple[EncoderParameters, Prompts]:
        """Like `call_for_step`, in the current mode."""
        prompts = self._validate_prompts(self._method(dispatcher), CASE_COUNT, "case")
        factors = self._method.flatten_low_rank_factors() if self.initial_factors else self._no_values
        dense = self._no_values
        if self.dense_layout:
            tensors = list_dense_tensors(self._method.get_weight_updates(), self._method.get_prompt_attention())
            dense = torch.cat([tensor.flatten() for tensor in tensors])
        return EncoderParameters(prompts.table, factors, dense), prompts

    def call_for_step(self, dispatcher: KernelDispatcher, step: int | None) -> tuple[EncoderParameters, Prompts]:
        """Returns the encoder's parameters, with a table entry for each case, and the method's loss terms."""
        with self.enter_mode(step):
            return self.call_method(dispatcher)

    def call_for_batch(self, case_table: Tensor, batch: Batch, step: int | None) -> Prompts:
        """Returns the table that the batch's `table_index` refers to: `case_table`, or a per-sample method's."""
        if not self._method.is_per_sample:
            return Prompts(case_table)
        samples = EmbeddedSamples(batch, self._hidden_size, self._device)
        # A matrix product instead of indexing, whose backward pass would add in a nondeterministic order.
        one_hot_cases = samples.cases[:, None] == torch.arange(CASE_COUNT, device=self._device)
        sample_prompts = torch.tensordot(one_hot_cases.float(), case_table, dims=1)

        should_check_buffers = step is not None and not self._has_checked_buffers
        previous_buffers = [buffer.clone() for buffer in self._method.buffers()] if should_check_buffers else []
        with self.enter_mode(step, f"/{batch.sample_indices[0]}"):
            result = self._method.per_sample(sample_prompts, samples)
        self._has_checked_buffers |= should_check_buffers
        if not all(map(torch.equal, previous_buffers, self._method.buffers())):
            raise self._make_error(
                "changes a buffer in per_sample(), as BatchNorm does: that would differ between ranks"
            )

        prompts = self._validate_prompts(result, len(batch), "sample")
        if prompts.divergence is not None:
            raise self._make_error("returned a divergence from per_sample(): return it as the loss, with its weight")
        return prompts
