"""Settings of the device and the arithmetic. Imports nothing heavy."""

from typing import Literal

from muap_fast.config.base import Options, define_option

MAX_ROW_BUDGET = 2**17  # keeps a micro-batch's activations within the kernels' 32-bit offsets
Precision = Literal["fp32", "bf16", "fp16"]


class ComputeOptions(Options):
    """Precision and kernels. These change results only by rounding."""

    precision: Precision | None = define_option(
        None,
        "floating-point format of the backbone (default: bf16 on a GPU that has it, fp16 on an older one, "
        "fp32 on a CPU)",
    )
    kernels: Literal["auto", "triton", "torch"] = define_option(
        "auto", "kernel implementations; auto is triton on an NVIDIA GPU, and torch elsewhere"
    )
    row_budget: int | None = define_option(
        None, "maximum number of tokens in a micro-batch (default: from the device's memory)", ge=1, le=MAX_ROW_BUDGET
    )
    graphs: bool = define_option(True, "replay small batches, the method and the optimizer as CUDA graphs")
