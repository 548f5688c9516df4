"""Fused operations on packed batches, in which the tokens of all samples are concatenated without padding.

`ops` has one module for each operation, with its PyTorch reference, its Triton kernels and their launchers.
`dispatch` selects an implementation for each call. `primitives` holds the types and Triton functions that operations
share, and `backends` the implementations that use cuBLASLt, Gluon or the CPU's libraries.
"""

import os

import torch

# Without a GPU, only Triton's interpreter can run a kernel. Triton reads TRITON_INTERPRET when it is imported.
if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    # The knob replaces the environment variable, which the caller's subprocesses would inherit.
    triton.knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]
