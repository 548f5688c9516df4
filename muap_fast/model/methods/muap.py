"""MuAP (Dai et al., 2024): a text prompt and an image prompt.

When a modality is missing, the network `f_missing` generates its prompt from the other modality's. The two prompts
are then added under `--fusion head`, or concatenated under `--fusion cross`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.config.model import MuapOptions
from muap_fast.model.heads import INITIAL_STD
from muap_fast.model.methods.base import PromptMethod, Prompts, make_initial_prompt
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.prompt_table import (
    PROMPT_TABLE,
    FMissingWeights,
    FusedPrompts,
    stack_prompts_by_case,
)
from muap_kernels.ops.prompt_table_backward import PROMPT_TABLE_BACKWARD

DIRECTIONS = ("text", "image")  # along the first axis of the weights of `f_missing`


class _PromptTable(torch.autograd.Function):
    """Connects the fused operation and its backward operation to autograd."""

    @staticmethod
    def forward(
        ctx: Any, dispatcher: KernelDispatcher, is_cross_fusion: bool, prompts: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        output = dispatcher(PROMPT_TABLE, prompts, FMissingWeights(*weights), is_cross_fusion)
        ctx.dispatcher = dispatcher
        ctx.is_cross_fusion = is_cross_fusion
        ctx.save_for_backward(*weights, *output)
        return output.table, output.generated_prompts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors = ctx.saved_tensors
        weight_count = len(FMissingWeights._fields)
        weights = FMissingWeights(*saved_tensors[:weight_count])
        output = FusedPrompts(*saved_tensors[weight_count:])
        d_table, d_generated_prompts = (gradient.contiguous() for gradient in gradients)
        d_prompts, d_weights = ctx.dispatcher(
            PROMPT_TABLE_BACKWARD, weights, ctx.is_cross_fusion, output, d_table, d_generated_prompts
        )
        return None, None, d_prompts, *d_weights


class Muap(PromptMethod, name="muap"):
    Options = MuapOptions

    def __init__(self, options: MuapOptions, width: int) -> None:
        super().__init__(options, width)
        self.is_cross_fusion = options.fusion == "cross"
        self.text = nn.Parameter(make_initial_prompt(options, width, positions_of_ones=[2]))
        self.image = nn.Parameter(make_initial_prompt(options, width, positions_of_ones=[1]))
        # The weights of `f_missing`, stacked over both directions and all layers so that one launch serves them.
        shape = (len(DIRECTIONS), options.prompt_layers, width)
        self.norm_weight = nn.Parameter(torch.ones(shape))
        self.norm_bias = nn.Parameter(torch.zeros(shape))
        self.weight = nn.Parameter(torch.randn(*shape, width) * INITIAL_STD)
        self.bias = nn.Parameter(torch.zeros(shape))

    def _get_f_missing_weights(self) -> FMissingWeights:
        return FMissingWeights(self.norm_weight, self.norm_bias, self.weight, self.bias)

    def forward(self, run: KernelDispatcher) -> Prompts:
        """Returns each case's fused prompts, and the KL divergence between its text prompt and its image prompt."""
        prompts = torch.stack([self.text, self.image])
        weights = self._get_f_missing_weights()
        table, generated_prompts = _PromptTable.apply(run, self.is_cross_fusion, prompts, *weights)
        text_prompts, image_prompts = stack_prompts_by_case(prompts, generated_prompts)
        terms = F.kl_div(text_prompts.log_softmax(3), image_prompts.log_softmax(3), reduction="none", log_target=True)
        return Prompts(table, divergence=terms.sum((1, 2, 3)))

    def alternating(self) -> dict[str, nn.Parameter]:
        return {"text": self.text, "image": self.image}

    def public_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {"prompts.text": self.text, "prompts.image": self.image}
        for name, stacked_weights in self._get_f_missing_weights()._asdict().items():
            for index, direction in enumerate(DIRECTIONS):
                tensors[f"f_missing.{direction}.{name}"] = stacked_weights[index]
        return tensors
