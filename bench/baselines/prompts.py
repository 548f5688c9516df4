"""MuAP's prompts in PyTorch, without the engine's fused operation."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.modalities.modality import Case


def compute_case_prompts(prompts: Tensor, weights: Any) -> tuple[Tensor, Tensor]:
    """Returns each case's text prompt and image prompt, as two tensors of [cases, layers, length, hidden_size].

    `prompts` is [2 modalities, layers, length, hidden_size]. `weights` has the four parameters of `f_missing`.
    """
    other_modality = prompts.flip(0)
    normalized = F.layer_norm(other_modality, other_modality.shape[3:])
    normalized = normalized * weights.norm_weight[:, :, None] + weights.norm_bias[:, :, None]
    projected = normalized @ weights.weight.mT + weights.bias[:, :, None]
    generated_text, generated_image = F.gelu(projected) + other_modality
    text, image = prompts
    return torch.stack([text, generated_text, text]), torch.stack([image, image, generated_image])


def compute_prompt_table(method: Any) -> tuple[Tensor, Tensor]:
    """Returns the table [cases, layers, tokens, hidden_size] of the MuAP `method`, and its KL terms [cases]."""
    text, image = compute_case_prompts(torch.stack([method.text, method.image]), method)
    divergence = (image.softmax(3) * (image.log_softmax(3) - text.log_softmax(3))).sum((1, 2, 3))
    table = torch.cat([text, image], dim=2) if method.is_cross_fusion else text + image
    return table, divergence


def encode_one_hot_cases(missing_mask: np.ndarray) -> np.ndarray:
    """Returns float32 [samples, cases].

    A product with this matrix selects each sample's prompts. Its backward pass is faster than that of indexing.
    """
    return np.eye(len(Case), dtype=np.float32)[missing_mask]
