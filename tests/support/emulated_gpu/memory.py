"""Gives the CPU access to the emulated device's memory, and checks each access for a race between streams."""

import ctypes

import torch

from muap_kernels.backends import torch_private
from tests.support.emulated_gpu.environment import LIBRARY_NAME

DEVICE = torch.device("cuda", 0)

_record_access = ctypes.PyDLL(LIBRARY_NAME).mock_record_access
_record_access.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def get_current_stream():
    return torch_private.get_current_stream(DEVICE)


def create_host_alias(tensor):
    """Returns a CPU tensor on the same memory. Like a kernel's pointer, it doesn't keep that memory allocated."""
    storage = tensor.untyped_storage()
    host_storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def require_no_race(name, aliases, is_write):
    """Records that the kernel `name` accesses `aliases` on the current stream."""
    stream = get_current_stream()
    for alias in aliases:
        if alias.numel():
            last_offset = sum((size - 1) * stride for size, stride in zip(alias.shape, alias.stride(), strict=True))
            if not _record_access(stream, alias.data_ptr(), (last_offset + 1) * alias.itemsize, is_write):
                access = "write" if is_write else "read"
                raise RuntimeError(f"{name}'s {access} of {list(alias.shape)} races with another stream, or is freed")
