"""What a unimodal tower reads in place of a missing modality, under `PromptMethod.encodes_placeholders`."""

import numpy as np
import torch
from torch import Tensor

from muap_fast.backbones.embedders import PatchEmbedder, TextEmbedder
from muap_fast.backbones.tower import Tower
from muap_fast.batching.packer import Placeholder
from muap_fast.batching.placement import PromptPlacement
from muap_fast.batching.sequence_packing import SequenceList, pack_sequences
from muap_fast.engine.tower_pass import TowerPass
from muap_fast.modalities.modality import TEXT
from muap_fast.modalities.text import tokenize_texts
from muap_fast.model.model import Model
from muap_fast.runtime.transfers import synchronize_stream
from muap_kernels.dispatch.dispatcher import KernelDispatcher


@torch.no_grad()
def embed_placeholder(model: Model, tower: Tower) -> Tensor:
    """Returns the embeddings [tokens, hidden_size] of the empty text or of a white image, whichever `tower` reads."""
    device = model.device_config.device
    if tower.modalities == (TEXT,):
        assert model.options.max_text_len is not None and isinstance(model.text_embedder, TextEmbedder)
        token_ids = tokenize_texts([None], model.backbone.tokenizer, model.options.max_text_len).ids
        return model.text_embedder(torch.from_numpy(token_ids).to(device), torch.arange(len(token_ids), device=device))
    embedder = model.backbone.image_embedder
    assert isinstance(embedder, PatchEmbedder)
    side = embedder.image_size
    return embedder(torch.full((1, 3, side, side), 255, dtype=torch.uint8, device=device))[0]


@torch.no_grad()
def build_placeholders(model: Model, autotune_cache: dict[str, str]) -> tuple[Placeholder, ...]:
    """Returns one for each tower, or none unless the model encodes them. No Triton kernel is compiled for this."""
    if not model.encoder.encodes_placeholders:
        return ()
    device = model.device_config.device
    dispatcher = KernelDispatcher(device, use_triton=False, autotune_cache=autotune_cache)
    placeholders = []
    for prefix in model.encoder.frozen_prefixes:
        embeddings = embed_placeholder(model, prefix)
        zeros = np.zeros(1, np.int64)
        sequence = SequenceList(np.array([[len(embeddings)]]), zeros[None], zeros, zeros, dropout_keys=None)
        packed = pack_sequences(prefix.format, PromptPlacement(), sequence, embeddings, padding=None)
        hidden_states = TowerPass(prefix, dispatcher.with_token_count(len(embeddings)), packed).output
        placeholders.append(Placeholder(embeddings, hidden_states))
    synchronize_stream(device)  # Batches are packed on another stream.
    return tuple(placeholders)
