"""BERT, DistilBERT, RoBERTa and XLM-R: one post-norm tower over a text."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn

from muap_fast.backbones.conversion import (
    LayerModules,
    TowerModules,
    UnsupportedArchitectureError,
    iter_weights_and_biases,
    map_bert_encoder,
    require_model_type,
)
from muap_fast.backbones.embedders import TextEmbedder
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import TextEncoder
from muap_fast.backbones.encoders.sentence_config import SentenceConfig
from muap_fast.backbones.frozen_embedders import Normalize
from muap_fast.backbones.identity import compute_weights_fingerprint
from muap_fast.batching.sequence_format import Readout, SequenceFormat
from muap_fast.modalities.modality import TEXT
from muap_fast.runtime.device_config import DeviceConfig

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")
READOUTS: dict[tuple[str, ...], Readout] = {("cls",): "first", ("mean",): "mean", ("lasttoken",): "last"}


def _get_first_position(model: Any) -> int:
    """RoBERTa and its descendants count positions from the one after the padding token's id."""
    position_embeddings = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def get_position_count(model: Any) -> int | None:
    """Returns the largest number of tokens that any text `model` has positions for, or None if it has no limit."""
    table_size = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return table_size - _get_first_position(model) if table_size > 0 else None


def _map_distilbert(model: Any) -> tuple[list[LayerModules], nn.LayerNorm]:
    """Like `map_bert_encoder`, for DistilBERT's module names."""
    layers = []
    previous_norm = model.embeddings.LayerNorm
    for block in model.transformer.layer:
        layer = LayerModules(
            attention_norm=previous_norm,
            query=block.attention.q_lin,
            key=block.attention.k_lin,
            value=block.attention.v_lin,
            output=block.attention.out_lin,
            mlp_norm=block.sa_layer_norm,
            up=block.ffn.lin1,
            down=block.ffn.lin2,
        )
        layers.append(layer)
        previous_norm = block.output_layer_norm
    return layers, previous_norm


def _map_tower(model: Any, sentence_config: SentenceConfig) -> TowerModules:
    config = model.config
    require_model_type(config, MODEL_TYPES)
    if getattr(config, "is_decoder", False):
        raise UnsupportedArchitectureError("it is a decoder")
    if sentence_config.pooling_modes not in READOUTS:
        raise UnsupportedArchitectureError(f"its pooling is {' and '.join(sentence_config.pooling_modes)}")
    if not all(isinstance(module, Normalize) for module in sentence_config.output_modules):
        raise UnsupportedArchitectureError("a Dense module follows its pooling")
    is_distilbert = config.model_type == "distilbert"
    layers, final_norm = _map_distilbert(model) if is_distilbert else map_bert_encoder(model)
    tower_config = SimpleNamespace(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        hidden_act=config.activation if is_distilbert else config.hidden_act,
        layer_norm_eps=final_norm.eps,
    )
    sequence_format = SequenceFormat((TEXT,), readout=READOUTS[sentence_config.pooling_modes])
    return TowerModules(sequence_format, tower_config, layers, final_norm, is_post_norm=True)


def _iter_fingerprint_tensors(words: Tensor, positions: Tensor, tower: TowerModules) -> Iterator[Tensor | None]:
    """The order must never change, because adapters store the fingerprint."""
    yield words
    yield positions
    for layer in tower.layers:
        yield from iter_weights_and_biases([layer.attention_norm, layer.mlp_norm, *layer.linears])
    yield from iter_weights_and_biases([tower.final_norm])


def convert_bert(
    checkpoint: Checkpoint,
    model: Any,
    tokenizer: Tokenizer,
    sentence_config: SentenceConfig,
    device_config: DeviceConfig,
) -> TextEncoder:
    """Raises UnsupportedArchitectureError for a model that the kernels cannot run."""
    modules = _map_tower(model, sentence_config)
    tower = modules.convert_tower("", device_config)
    embeddings = model.embeddings
    words = embeddings.word_embeddings.weight
    positions = embeddings.position_embeddings.weight[_get_first_position(model) :][: sentence_config.max_length]
    if hasattr(embeddings, "token_type_embeddings"):
        positions = positions + embeddings.token_type_embeddings.weight[0]

    normalizes_output = bool(sentence_config.output_modules)
    architecture = [tower.head_count, modules.config.hidden_act, tower.epsilon, tower.format.readout, normalizes_output]
    tensors = _iter_fingerprint_tensors(words, positions, modules)
    fingerprint = compute_weights_fingerprint(architecture, tokenizer, tensors)
    embedder = TextEmbedder(
        words=words.to(device_config.device, copy=True),
        positions=positions.to(device_config.device, copy=True),
        norm=nn.Identity(),  # The embeddings' LayerNorm is the first layer's.
        dtype=device_config.dtype,
    )
    tower = replace(tower, fingerprint=fingerprint, normalizes_output=normalizes_output)
    return TextEncoder(checkpoint.make_identity(fingerprint, tokenizer), tower, embedder, tokenizer)
