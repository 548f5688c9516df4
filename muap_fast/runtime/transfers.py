"""Asynchronous copies between the host and the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queues a copy of a CPU `tensor` to a GPU `device`. In any other combination, it returns `tensor` itself."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def upload_values(values: Sequence[float], out: Tensor) -> None:
    """Queues a copy of `values` to `out` [len(values)]."""
    out.copy_(torch.tensor(values, dtype=out.dtype, pin_memory=out.is_cuda), non_blocking=True)


def synchronize_stream(device: torch.device) -> None:
    """Waits for the current stream of `device`, so that any other stream can safely read its results."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class HostCopy:
    """A copy of `tensor` to the host, queued on the current stream after the work that computes `tensor`."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        self.completion_event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait_for_result(self) -> Tensor:
        """Returns the copy once it is complete. It does not wait for work that was queued after the copy."""
        if self.completion_event is not None:
            self.completion_event.synchronize()
        return self._host_tensor
