"""Every call that the operations make to a private API of torch. A test pins the signature of each."""

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available()


def run_flash_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool
) -> tuple[Tensor, Tensor]:
    """Returns FlashAttention's context and log-sum-exp for `q`, `k` and `v`, each [tokens, heads, head_dim].

    The public `varlen_attn` may select cuDNN, which builds a new execution plan for each shape.
    """
    dropout_rate = 0.0
    return_debug_mask = False
    context, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_rate, causal, return_debug_mask
    )
    return context, lse


def run_flash_cpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns one sample's context and log-sum-exp. `attention_cpu` describes the arguments."""
    context, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q[None], k[None], v[None], attn_mask=mask)
    return context[0], lse[0]


def run_flash_cpu_backward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, context: Tensor, lse: Tensor, grad_context: Tensor
) -> tuple[Tensor, ...]:
    """Returns one sample's dq, dk and dv. Unlike on a GPU they are deterministic, since one thread computes a head."""
    batched_inputs = [tensor[None] for tensor in (grad_context, q, k, v, context, lse)]
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *batched_inputs, dropout_p=0.0, is_causal=False, attn_mask=mask
    )
    return tuple(gradient[0] for gradient in gradients)


def run_onednn_conv1x1(
    image: Tensor, filters: Tensor, bias: Tensor | None, group_count: int, transposed: bool
) -> Tensor:
    padding = output_padding = (0, 0)
    stride = dilation = (1, 1)
    no_activation = ("none", (), "")  # the name, scalars and algorithm of oneDNN's post-op
    if transposed:
        return torch.ops.mkldnn._convolution_transpose_pointwise(
            image, filters, bias, padding, output_padding, stride, dilation, group_count, *no_activation
        )
    return torch.ops.mkldnn._convolution_pointwise(
        image, filters, bias, padding, stride, dilation, group_count, *no_activation
    )


def pack_onednn_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def is_onednn_supported(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies matrices of `dtype` on this processor."""
    if HAS_ONEDNN and dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return HAS_ONEDNN and dtype == torch.float32


def run_onednn_linear(
    x: Tensor, packed_weight: Tensor, bias: Tensor | None, gelu_approximation: str | None = None
) -> Tensor:
    """With `gelu_approximation`, which is the `approximate` of `F.gelu`, the GEMM's epilogue applies that GELU."""
    if gelu_approximation is None:
        return torch.ops.mkldnn._linear_pointwise(x, packed_weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, packed_weight, bias, "gelu", [], gelu_approximation)


def run_scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies FP8 `a` [M, K] and `b` [K, N], with scales `a_scale` [M] and `b_scale` [N], into `dtype`."""
    return torch._scaled_mm(a, b, a_scale[:, None], b_scale[None, :], out_dtype=dtype, use_fast_accum=True)


def get_current_stream(device: torch.device) -> int:
    """Returns the `cudaStream_t` of the current stream. The public call creates a Python object each time."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def spin_gpu(cycle_count: int) -> None:
    """Queues a kernel that keeps the GPU busy for `cycle_count` clock cycles."""
    torch.cuda._sleep(cycle_count)
