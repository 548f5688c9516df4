"""The Gluon functions whose names differ between the releases in `hardware.GLUON_RELEASES`."""

import atexit

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import _semantic
from triton.experimental.gluon.language.nvidia.hopper import tma

from muap_kernels.dispatch import hardware

if hardware.get_triton_release() == "3.6":
    barrier = gl.thread_barrier
    reinterpret = gl.shared_memory_descriptor._reinterpret
    tma_load = tma.async_copy_global_to_shared
else:
    barrier = gl.barrier
    reinterpret = gl.shared_memory_descriptor.reinterpret
    tma_load = tma.async_load
    # After a compilation, the globals of `_semantic` outlive the interpreter, and nanobind reports them as leaks.
    atexit.register(vars(_semantic).clear)
