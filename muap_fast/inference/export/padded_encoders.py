"""Combines a tower with its embedders, and decides what the tower reads when a modality is missing."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.backbones.frozen_embedders import FrozenImageEmbedder, FrozenTextEmbedder
from muap_fast.batching.views import get_view_membership, select_views
from muap_fast.engine.placeholders import embed_placeholder
from muap_fast.inference.export.padded_embedders import (
    PaddedInputs,
    PaddedPatchEmbedder,
    PaddedSequences,
    PaddedTextEmbedder,
)
from muap_fast.inference.export.padded_frozen import PaddedFrozenImageEmbedder, PaddedFrozenTextEmbedder
from muap_fast.inference.export.padded_tower import PaddedTower
from muap_fast.modalities.modality import TEXT, Case, Modality
from muap_fast.model.encoder import TowerPlan
from muap_fast.model.model import Model
from muap_fast.model.parameters import EncoderParameters


class PaddedFeature(NamedTuple):
    """One item of each argument of `Head.forward`."""

    name: str
    values: Tensor  # [samples, output_size], with zeros or the placeholder's where `is_present` is False
    is_present: Tensor  # bool [samples]


def _build_embedder(model: Model, modality: Modality) -> nn.Module:
    if modality == TEXT:
        if isinstance(model.text_embedder, FrozenTextEmbedder):
            return PaddedFrozenTextEmbedder(model.text_embedder)
        return PaddedTextEmbedder(model.text_embedder)
    image_embedder = model.backbone.image_embedder
    if isinstance(image_embedder, FrozenImageEmbedder):
        return PaddedFrozenImageEmbedder(image_embedder)
    assert isinstance(image_embedder, PatchEmbedder)
    return PaddedPatchEmbedder(image_embedder, drops_missing_patches=model.options.placeholder == "drop")


class PaddedEncoder(nn.Module):
    """Runs the tower of `plan` on every sample. The input for a missing modality is its placeholder."""

    def __init__(self, model: Model, plan: TowerPlan, parameters: EncoderParameters) -> None:
        super().__init__()
        self.feature_name = plan.tower.name
        self.embedders = nn.ModuleList(_build_embedder(model, modality) for modality in plan.tower.modalities)
        self.modality_embeddings = nn.Buffer(plan.tower.modality_embeddings)
        self.tower = PaddedTower(plan, plan.select_parameters(parameters), model.encoder.placement)

    def _embed_inputs(self, inputs: PaddedInputs) -> list[PaddedSequences]:
        """Returns the tokens of each of the tower's modalities, in order."""
        sequences = []
        for index, embedder in enumerate(self.embedders):
            embeddings, is_valid = embedder(inputs)
            sequences.append(PaddedSequences(embeddings + self.modality_embeddings[index], is_valid))
        return sequences

    def _encode_samples(self, inputs: PaddedInputs) -> Tensor:
        """Returns the tower's output [samples, output_size], with the prompts of each sample's case."""
        sequences = self._embed_inputs(inputs)
        embeddings = torch.cat([sequence.embeddings for sequence in sequences], 1)
        is_valid = torch.cat([sequence.is_valid for sequence in sequences], 1)
        return self.tower(embeddings, is_valid, inputs.cases)

    def forward(self, inputs: PaddedInputs) -> list[PaddedFeature]:
        is_present = torch.ones_like(inputs.cases, dtype=torch.bool)
        return [PaddedFeature(self.feature_name, self._encode_samples(inputs), is_present)]


class PaddedUnimodalEncoder(PaddedEncoder):
    """Runs a tower with one modality only on the samples that have it. `skip_empty_scatters` skips it for none."""

    def __init__(self, model: Model, plan: TowerPlan, parameters: EncoderParameters) -> None:
        super().__init__(model, plan, parameters)
        (self.modality,) = plan.tower.modalities
        self.missing_output = nn.Buffer(torch.zeros(1, plan.tower.output_size))
        if model.encoder.encodes_placeholders:
            embeddings = (embed_placeholder(model, plan.tower) + self.modality_embeddings).cpu()[None]
            is_valid = torch.ones(embeddings.shape[:2], dtype=torch.bool)
            with torch.no_grad():
                self.missing_output = self.tower.cpu()(embeddings, is_valid, torch.tensor([self.modality.bit]))

    def forward(self, inputs: PaddedInputs) -> list[PaddedFeature]:
        is_present = inputs.is_present(self.modality)
        sample_indices = is_present.nonzero()[:, 0]
        present_inputs = PaddedInputs(*(tensor.index_select(0, sample_indices) for tensor in inputs))
        missing_outputs = self.missing_output.repeat(is_present.shape[0], 1)
        values = missing_outputs.index_copy(0, sample_indices, self._encode_samples(present_inputs))
        return [PaddedFeature(self.feature_name, values, is_present)]


class PaddedFrozenEncoder(PaddedEncoder):
    """Runs a model of transformers on every sample, because its code can't be traced on a subset of unknown size."""

    def __init__(self, model: Model, plan: TowerPlan, parameters: EncoderParameters) -> None:
        super().__init__(model, plan, parameters)
        (self.modality,) = plan.tower.modalities

    def forward(self, inputs: PaddedInputs) -> list[PaddedFeature]:
        is_present = inputs.is_present(self.modality)
        values = torch.where(is_present[:, None], self._encode_samples(inputs), 0.0)
        return [PaddedFeature(self.feature_name, values, is_present)]


class PaddedViewEncoder(PaddedEncoder):
    """Runs each sample's first available view. The tokens of a modality outside that view become padding."""

    def __init__(self, model: Model, plan: TowerPlan, parameters: EncoderParameters) -> None:
        super().__init__(model, plan, parameters)
        sequence_format = plan.tower.format
        self.view_names = tuple(view.name for view in sequence_format.views)
        is_selected = select_views(sequence_format, np.arange(len(Case)), all_available=False)
        self.view_index_by_case = nn.Buffer(torch.tensor(is_selected.argmax(1)))
        self.view_membership = nn.Buffer(torch.tensor(get_view_membership(sequence_format), dtype=torch.bool))

    def forward(self, inputs: PaddedInputs) -> list[PaddedFeature]:
        view_indices = self.view_index_by_case.index_select(0, inputs.cases)
        has_modality = self.view_membership.index_select(0, view_indices)  # [samples, modalities]
        sequences = self._embed_inputs(inputs)
        embeddings = torch.cat([sequence.embeddings for sequence in sequences], 1)
        is_valid = torch.cat(
            [sequence.is_valid & has_modality[:, index, None] for index, sequence in enumerate(sequences)], 1
        )
        # In a view with both modalities, the first is segment 1. The prompts belong to the other, segment 0.
        is_first_modality = torch.arange(embeddings.shape[1]) < sequences[0].embeddings.shape[1]
        segment_ids = (is_first_modality & has_modality.all(1, keepdim=True)).long()
        output = self.tower(embeddings, is_valid, view_indices, segment_ids)

        features = []
        for view_index, name in enumerate(self.view_names):
            is_present = view_indices == view_index
            features.append(PaddedFeature(name, torch.where(is_present[:, None], output, 0.0), is_present))
        return features


def build_padded_encoder(model: Model, plan: TowerPlan, parameters: EncoderParameters) -> PaddedEncoder:
    """Returns the module that computes the features of the tower of `plan`, which is one of `model.encoder.plans`."""
    if plan.tower.format.views:
        return PaddedViewEncoder(model, plan, parameters)
    if not plan.tower.layers:
        return PaddedFrozenEncoder(model, plan, parameters)
    if plan.tower.is_unimodal:
        return PaddedUnimodalEncoder(model, plan, parameters)
    return PaddedEncoder(model, plan, parameters)
