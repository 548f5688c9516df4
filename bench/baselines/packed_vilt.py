"""The baseline without padding: compiled token-wise functions, with `varlen_attn` between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from bench.baselines.prompts import encode_one_hot_cases
from bench.baselines.vilt import (
    ViltBaseline,
    apply_post_attention,
    compile_dynamic,
    get_image_indices,
    load_cached_images,
    project_qkv,
)
from bench.workloads import get_text_source
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.loader import Loader

VARLEN_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)


@dataclass(frozen=True)
class PromptInsertion:
    """The permutation that moves a layer's prompts, which are concatenated after all other tokens, to their samples."""

    source_indices: Tensor  # [tokens]: each output token's index in the concatenation
    inverse_indices: Tensor  # [tokens]
    cu_seqlens: Tensor  # int32 [samples + 1], after the insertion
    max_seqlen: int


@dataclass(frozen=True)
class PackedBatch:
    token_ids: Tensor  # [1, text tokens]
    position_ids: Tensor  # [1, text tokens]
    image_indices: Tensor  # [samples]
    one_hot_cases: Tensor  # [samples, cases]
    insertions: list[PromptInsertion]  # for each prompted layer. The first also puts each image after its text.


class _Permute(torch.autograd.Function):
    """Its backward pass is a gather too, whereas that of indexing would be a slow scatter."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, insertion: PromptInsertion) -> Tensor:
        ctx.inverse_indices = insertion.inverse_indices
        return hidden_states.index_select(0, insertion.source_indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.inverse_indices), None


def attend_per_sample(queries: Tensor, keys: Tensor, values: Tensor, cu_seqlens: Tensor, *_: Any) -> Tensor:
    """Replaces `varlen_attn`, which needs a GPU and a 16-bit dtype. The tensors are [tokens, heads, head size]."""
    lengths = cu_seqlens.diff().tolist()
    chunks = (tensor.transpose(0, 1)[None].split(lengths, dim=2) for tensor in (queries, keys, values))
    contexts = [F.scaled_dot_product_attention(*qkv)[0].transpose(0, 1) for qkv in zip(*chunks, strict=True)]
    return torch.cat(contexts)


def _add_and_project_qkv(layer: Any, residual: Tensor, update: Tensor, dropout_rate: float) -> tuple[Tensor, Tensor]:
    residual = residual + F.dropout(update, dropout_rate)
    return residual, project_qkv(layer, residual)


class PackedVilt(ViltBaseline):
    """Has weights in the engine's precision, a fused QKV matrix, and the engine's cached image embeddings."""

    def __init__(self, loader: Loader, compile_backend: str | None) -> None:
        super().__init__(loader, loader.model.device_config.dtype)
        self.attention_backend = VARLEN_BACKENDS[0]
        self._images = load_cached_images(loader)
        self.fuse_qkv_weights()
        supports_varlen = self._images.is_cuda and self.dtype.itemsize == 2
        self.attention_function: Any = varlen_attn if supports_varlen else attend_per_sample
        self._project_qkv = compile_dynamic(project_qkv, compile_backend)
        self._add_and_project_qkv = compile_dynamic(_add_and_project_qkv, compile_backend)
        self._apply_post_attention = compile_dynamic(apply_post_attention, compile_backend)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._images.device)

    def _plan_insertions(self, loader: Loader, text_lengths: np.ndarray) -> list[PromptInsertion]:
        placement = loader.executor.packer.placement
        image_length = self._images.shape[1]
        batch_indices = np.arange(len(text_lengths))
        # The first layer's input has all texts, and then all images.
        sample_by_token = np.append(batch_indices.repeat(text_lengths), batch_indices.repeat(image_length))
        lengths = text_lengths + image_length
        insertions = []
        for _ in range(placement.insertion_count):
            sample_by_token = np.append(sample_by_token, batch_indices.repeat(placement.inserted_length))
            lengths = lengths + placement.inserted_length
            source_indices = sample_by_token.argsort(kind="stable")
            inverse_indices = np.empty_like(source_indices)
            inverse_indices[source_indices] = np.arange(len(source_indices))
            cu_seqlens = np.append(0, lengths.cumsum()).astype(np.int32)
            insertions.append(
                PromptInsertion(
                    source_indices=self._to_device(source_indices),
                    inverse_indices=self._to_device(inverse_indices),
                    cu_seqlens=self._to_device(cu_seqlens),
                    max_seqlen=int(lengths.max()),
                )
            )
            sample_by_token = batch_indices.repeat(lengths)
        return insertions

    def pack_batch(self, loader: Loader, sample_indices: np.ndarray, text_lengths: np.ndarray) -> PackedBatch:
        """`text_lengths` has the token count of each sample's text. Does not synchronize with the device."""
        token_ids, position_ids = get_text_source(loader).tokens.gather_tokens(sample_indices, text_lengths)
        return PackedBatch(
            token_ids=self._to_device(token_ids.astype(np.int64))[None],
            position_ids=self._to_device(position_ids.astype(np.int64))[None],
            image_indices=self._to_device(get_image_indices(loader, sample_indices)),
            one_hot_cases=self._to_device(encode_one_hot_cases(loader.samples.missing_mask[sample_indices])),
            insertions=self._plan_insertions(loader, text_lengths),
        )

    def encode_batch(self, batch: PackedBatch, layer_prompts: list[Tensor | None]) -> Tensor:
        dropout_rate = self.dropout_rate
        token_type_ids = torch.zeros_like(batch.token_ids)
        text = self.vilt.embeddings.text_embeddings(batch.token_ids, token_type_ids, batch.position_ids)[0]
        # The text and image embeddings before the first layer, and the residual and the update after each layer.
        state = self.add_modality_embeddings(text, self._images[batch.image_indices].flatten(0, 1))
        for layer_index, (layer, prompts) in enumerate(zip(self.vilt.encoder.layer, layer_prompts, strict=True)):
            if prompts is None:
                residual, qkv = self._add_and_project_qkv(layer, *state, dropout_rate)
            else:
                insertion = batch.insertions[layer_index]
                inputs = state if layer_index == 0 else [state[0] + F.dropout(state[1], dropout_rate)]
                residual = _Permute.apply(torch.cat([*inputs, prompts.flatten(0, 1)]), insertion)
                qkv = self._project_qkv(layer, residual)
            cu_seqlens = insertion.cu_seqlens
            max_seqlen = insertion.max_seqlen
            # The arguments are positional, because torch's releases have only these seven in common.
            with sdpa_kernel(self.attention_backend):
                context = self.attention_function(*qkv.unbind(1), cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
            state = self._apply_post_attention(layer, residual, context.flatten(1), dropout_rate)
        residual, update = (tensor.index_select(0, cu_seqlens[:-1]) for tensor in state)
        return residual + F.dropout(update, dropout_rate)
