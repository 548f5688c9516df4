"""The module that `torch.onnx.export` traces: a complete model, from token ids and pixels to probabilities.

It is built from the model's towers, and calls the model's head module, so it is the same for every method and head.
"""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from muap_fast.backbones.embedders import PatchEmbedder
from muap_fast.backbones.frozen_embedders import FrozenImageEmbedder
from muap_fast.data.untrained_modalities import MODALITY_NAMES
from muap_fast.engine.merged_weights import MergedTower
from muap_fast.inference.export.errors import make_unsupported_error
from muap_fast.inference.export.padded_embedders import PaddedInputs
from muap_fast.inference.export.padded_encoders import (
    PaddedEncoder,
    PaddedFeature,
    PaddedUnimodalEncoder,
    build_padded_encoder,
)
from muap_fast.modalities.modality import EXTRA_IMAGES, FEATURES, IMAGE, TEXT, TOWER_BITS
from muap_fast.model.ensemble_head import TERM_SCORES, TERM_VOCABULARY
from muap_fast.model.model import Model
from muap_fast.model.parameters import EncoderParameters


class OmittedEncoder(nn.Module):
    """Replaces `encoder`, whose modality every sample lacks."""

    def __init__(self, encoder: PaddedEncoder, output_size: int) -> None:
        super().__init__()
        self.feature_name = encoder.feature_name
        # Only such an encoder may have a placeholder's output.
        is_unimodal = isinstance(encoder, PaddedUnimodalEncoder)
        self.missing_output = nn.Buffer(
            encoder.get_buffer("missing_output") if is_unimodal else torch.zeros(1, output_size)
        )

    def forward(self, inputs: PaddedInputs) -> list[PaddedFeature]:
        values = self.missing_output.repeat(inputs.cases.shape[0], 1)
        return [PaddedFeature(self.feature_name, values, torch.zeros_like(inputs.cases, dtype=torch.bool))]


def _encode_all_images(encoder: nn.Module, inputs: PaddedInputs, extra_pixels: Tensor) -> list[PaddedFeature]:
    """Returns a feature for each image column. They form one batch, so the graph has the image tower only once."""
    modalities = (IMAGE, *EXTRA_IMAGES[: extra_pixels.shape[1]])
    presence = [inputs.is_present(modality) for modality in modalities]
    image_inputs = PaddedInputs(
        input_ids=torch.cat([inputs.input_ids] * len(modalities)),
        lengths=torch.cat([inputs.lengths] * len(modalities)),
        pixels=torch.cat([inputs.pixels, *extra_pixels.unbind(1)]),
        cases=(~torch.cat(presence)).long() * IMAGE.bit,
    )
    (output,) = encoder(image_inputs)
    values = output.values.unflatten(0, (len(modalities), -1))
    return [PaddedFeature(modality.name, values[index], presence[index]) for index, modality in enumerate(modalities)]


class PaddedModel(nn.Module):
    """A copy on the CPU of the float32 `model`, whose method returned `parameters`.

    It omits a tower that reads none of `modalities`, which are those that the model was trained on.
    """

    def __init__(
        self, model: Model, parameters: EncoderParameters, modalities: Collection[str] = MODALITY_NAMES
    ) -> None:
        super().__init__()
        if model.encoder.placement.per_sample:
            method_name = model.options.method
            raise make_unsupported_error(f"the method {method_name}, which makes each sample's prompts in Python")
        image_embedder = model.backbone.image_embedder
        if not isinstance(image_embedder, PatchEmbedder | FrozenImageEmbedder):
            raise make_unsupported_error(f"an adapter on {model.backbone.family.display_name}")
        self.patch_size = image_embedder.patch_size
        self.is_multilabel = model.labels.multilabel
        if model.trainables.head.extra_schema.image_columns:
            modalities = {*modalities, IMAGE.name}
        self.encoders = nn.ModuleList()
        for plan in model.encoder.plans:
            merged_tower = MergedTower(plan)
            merged_tower.merge_parameters(parameters)
            encoder = build_padded_encoder(model, replace(plan, tower=merged_tower.tower), parameters)
            is_used = any(modality.name in modalities for modality in plan.tower.modalities)
            self.encoders.append(encoder if is_used else OmittedEncoder(encoder, plan.tower.output_size))
        self.head = deepcopy(model.trainables.head)
        self.term_count = len(self.head.get_vocabularies().get(TERM_VOCABULARY, ()))
        self.cpu().eval().requires_grad_(False)

    def forward(
        self,
        input_ids: Tensor,
        lengths: Tensor,
        pixels: Tensor,
        cases: Tensor,
        tfidf: Tensor | None = None,
        features: Tensor | None = None,
        extra_pixels: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the probabilities and the logits, each [samples, classes], for the fields of `PaddedInputs`.

        A head with terms also needs `tfidf` [samples, terms]. One with extra modalities needs the encoded `features`
        [samples, size], `extra_pixels` [samples, further images, height, width, 3], or both.
        """
        inputs = PaddedInputs(input_ids, lengths, pixels, cases)
        tower_inputs = inputs._replace(cases=cases & TOWER_BITS) if self.head.extra_schema else inputs
        outputs: list[PaddedFeature] = []
        for encoder in self.encoders:
            if extra_pixels is not None and encoder.feature_name == IMAGE.name:
                outputs += _encode_all_images(encoder, inputs, extra_pixels)
            else:
                outputs += encoder(tower_inputs)
        if features is not None:
            outputs.append(PaddedFeature(FEATURES.name, features, inputs.is_present(FEATURES)))
        if tfidf is not None:
            outputs.append(PaddedFeature(TERM_SCORES, self.head.get_submodule("tfidf")(tfidf), inputs.is_present(TEXT)))
        logits = self.head(
            {output.name: output.values for output in outputs}, {output.name: output.is_present for output in outputs}
        )
        probabilities = logits.sigmoid() if self.is_multilabel else logits.softmax(1)
        return probabilities, logits
