"""Runs one micro-batch through all towers of an encoder, forward and backward."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.batching.batch import Batch
from muap_fast.batching.features import Features
from muap_fast.engine.merged_weights import MergedWeights
from muap_fast.engine.tower_pass import TowerPass
from muap_fast.model.encoder import Encoder
from muap_fast.model.parameters import EncoderParameters
from muap_kernels.dispatch.dispatcher import KernelDispatcher

EXTRA_ROW_COUNT = 2  # after the samples' outputs, as `PackedSequences` describes for `output_index`


def compute_prefix_outputs(encoder: Encoder, dispatcher: KernelDispatcher, batch: Batch) -> list[Tensor]:
    """Returns, for each of `batch.towers`, the output [tokens, hidden_size] of its frozen prefix, without dropout."""
    dispatcher = dispatcher.with_token_count(batch.typical_token_count)
    return [
        TowerPass(encoder.frozen_prefixes[tower_index], dispatcher, sequences).output
        for tower_index, sequences in batch.towers.items()
    ]


class EncoderPass:
    """One pass of `batch` through `encoder`. The constructor runs the forward pass, whose result is `features`.

    If the encoder has frozen prefixes, `batch` must hold their outputs. If it has factors or weight updates,
    `merged_weights` must have merged those of `parameters`. With `training`, `PromptMethod.weight_dropout` applies.
    """

    def __init__(
        self,
        encoder: Encoder,
        dispatcher: KernelDispatcher,
        batch: Batch,
        parameters: EncoderParameters,
        merged_weights: MergedWeights | None = None,
        *,
        dropout_rate: float = 0.0,
        training: bool = False,
    ) -> None:
        assert merged_weights or not (parameters.low_rank.numel() or parameters.dense.numel())
        self._merged_towers = (merged_weights or MergedWeights(encoder)).towers
        self._encoder = encoder
        self._batch = batch
        self._parameters = parameters
        self._output_sizes = [tower.output_size for tower in encoder.towers]
        self._tower_passes: dict[int, TowerPass] = {}
        dispatcher = dispatcher.with_token_count(batch.typical_token_count)

        # There is a row for each sample, or for each of its views. Padding and placeholders write to two more.
        output_count = len(batch) * len(encoder.feature_specs) // len(encoder.towers)
        outputs = parameters.prompt_table.new_zeros(output_count + EXTRA_ROW_COUNT, sum(self._output_sizes))
        outputs_by_tower = outputs.split(self._output_sizes, dim=1)
        for tower_index, sequences in batch.towers.items():
            plan = encoder.plans[tower_index]
            tower_parameters = plan.select_parameters(parameters)
            if tower_parameters.prompts is not None and not tower_parameters.prompts.is_contiguous():
                tower_parameters = replace(tower_parameters, prompts=tower_parameters.prompts.contiguous())
            tower_pass = TowerPass(
                self._merged_towers[tower_index].tower,
                dispatcher,
                sequences,
                tower_parameters,
                encoder.placement,
                tower_index=tower_index,
                dropout_rate=dropout_rate,
                weight_dropout_rate=plan.dense_layout.weight_dropout if training else 0.0,
                training=training,
            )
            outputs_by_tower[tower_index].index_add_(0, sequences["output_index"], tower_pass.output)
            self._tower_passes[tower_index] = tower_pass
        matrix = outputs[:output_count].view(len(batch), -1)
        if encoder.encodes_placeholders:
            presence_columns = zip(batch.presence.split(1, dim=1), self._output_sizes, strict=True)
            self._is_present = torch.cat([column.expand(-1, size) for column, size in presence_columns], dim=1)
            matrix = matrix.where(self._is_present, outputs[-1])
        self.features = Features(encoder.feature_specs, matrix, batch.presence)

    def backward(self, d_features: Tensor, fp8: bool = False) -> EncoderParameters:
        """Returns the parameters' gradients, given that of `features.matrix`. It can run only once."""
        gradients = EncoderParameters(*map(torch.zeros_like, self._parameters))
        if not self._encoder.is_adapted:
            return gradients
        d_outputs = F.pad(d_features.reshape(-1, sum(self._output_sizes)), (0, 0, 0, EXTRA_ROW_COUNT))
        if self._encoder.encodes_placeholders:
            torch.sum(d_features.masked_fill(self._is_present, 0), 0, out=d_outputs[-1])
        d_outputs_by_tower = d_outputs.split(self._output_sizes, dim=1)
        for tower_index, tower_pass in self._tower_passes.items():
            d_output = d_outputs_by_tower[tower_index].index_select(0, self._batch.towers[tower_index]["output_index"])
            tower_pass.backward(d_output, self._encoder.plans[tower_index].select_parameters(gradients), fp8)
            self._merged_towers[tower_index].add_gradients(gradients)
        return gradients
