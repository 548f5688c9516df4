"""The prompts' gradient through a post-LN tower, against autograd through transformers' layers in float64."""

from dataclasses import replace

import pytest
import torch
from transformers import VisualBertModel

from muap_fast.backbones.loading import BackboneCache
from muap_fast.engine.encoder_pass import EncoderPass
from tests.support.parity import ParityInputs, build_executor, build_model, compute_errors
from tests.support.reference_visualbert import write_visualbert

LAYER_COUNT = 4


def encode_sequence(reference, embeddings, prompts, prompted_layers):
    """Returns the first token's output for `embeddings` [tokens, size] and `prompts` [layers, length, size]."""
    norm = reference.embeddings.LayerNorm
    hidden_states = norm(embeddings)
    for index, layer in enumerate(reference.encoder.layer):
        if index in prompted_layers:
            hidden_states = torch.cat([hidden_states, norm(prompts[index - prompted_layers.start])])
        hidden_states, norm = layer(hidden_states[None])[0].squeeze(0), layer.output.LayerNorm
    return hidden_states[0]


@pytest.mark.parametrize("first_prompt_layer", [0, 1])
def test_the_prompt_gradient_matches_autograd(tiny_backbone, tmp_path, first_prompt_layer):
    """VisualBERT takes no prompts, so its tower replaces that of a prompted ViLT."""
    model = build_model(tiny_backbone, first_prompt_layer=first_prompt_layer)
    write_visualbert(tmp_path, hidden_size=model.backbone.hidden_size, num_hidden_layers=LAYER_COUNT)
    (tower,) = BackboneCache().load_backbone(str(tmp_path), model.device_config).towers
    plan = replace(model.encoder.plans[0], tower=tower)
    executor = build_executor(model)
    cases = [0, 1, 2, 0]
    batch = ParityInputs.from_random([5, 9, 3, 7], cases).pack_batch(executor)
    parameters = executor.compute_parameters()
    table = parameters.prompt_table
    with torch.no_grad():
        encoder = replace(model.encoder, plans=(plan,))
        engine_pass = EncoderPass(encoder, executor.dispatcher, batch, parameters, training=True)
        d_features = torch.randn(engine_pass.features.matrix.shape, generator=torch.Generator().manual_seed(0))
        d_table = engine_pass.backward(d_features.to(table.device)).prompt_table

    reference, reference_table = VisualBertModel.from_pretrained(tmp_path).double(), table.cpu().double()
    reference_table.requires_grad_()
    embeddings, spans = (
        batch.towers[0].hidden_states.cpu().double(),
        batch.towers[0].get_varlen_metadata(0).iter_sample_slices(),
    )
    features = torch.stack(
        [
            encode_sequence(reference, embeddings[span], reference_table[case], plan.prompt_layers)
            for span, case in zip(spans, cases, strict=True)
        ]
    )
    features.backward(d_features.double())
    actual = {"features": engine_pass.features.matrix.cpu(), "d_table": d_table.cpu()}
    assert max(compute_errors(actual, {"features": features.detach(), "d_table": reference_table.grad}).values()) < 1e-4
