"""Keeps the embeddings from the validation of images until a tower encodes them, so that none is decoded twice."""

import numpy as np
import psutil
import torch
from torch import Tensor

from muap_fast.embedding.stores import get_spare_device_bytes, record_stream
from muap_fast.runtime.launch import get_launch_environment

GPU_MEMORY_DIVISOR = 4
# The size of the towers' hidden states, texts included, relative to that of the images' embeddings.
TOWER_STORE_RATIO = 1.5
# The host's total may be far above a container's limit, and on a CPU decoding takes little time relative to a tower.
HOST_MEMORY_DIVISOR = 16
MAX_HOST_BYTES = 2**30


def get_retention_budget(device: torch.device, embedding_bytes: int) -> int:
    """Returns the bytes to retain, of the `embedding_bytes` that all images have.

    On a GPU, training and the towers' hidden states have priority, because every step reads those.
    """
    if device.type == "cuda":
        spare_bytes = get_spare_device_bytes(device) - int(TOWER_STORE_RATIO * embedding_bytes)
        return min(spare_bytes, torch.cuda.get_device_properties(device).total_memory // GPU_MEMORY_DIVISOR)
    host_bytes: int = min(psutil.virtual_memory().total // HOST_MEMORY_DIVISOR, MAX_HOST_BYTES)
    return host_bytes // get_launch_environment().local_world_size


class RetainedEmbeddings:
    """Holds the first batches that fit in `max_bytes`. A batch is freed once all of its entries have been popped."""

    def __init__(self, max_bytes: int) -> None:
        self._remaining_bytes = max_bytes
        self._states_by_entry: dict[int, Tensor] = {}

    def add_entries(self, entry_indices: np.ndarray, token_counts: np.ndarray, hidden_states: Tensor) -> None:
        """`hidden_states` is [sum(token_counts), hidden_size]."""
        self._remaining_bytes -= hidden_states.nbytes
        # Other processes may have taken the GPU's memory since the budget was computed.
        if self._remaining_bytes >= 0 and get_spare_device_bytes(hidden_states.device) >= 0:
            states = hidden_states.split(token_counts.tolist())
            self._states_by_entry.update(zip(entry_indices.tolist(), states, strict=True))

    def pop_entries(self, entry_indices: np.ndarray) -> dict[int, Tensor]:
        """Removes those of `entry_indices` that it has, and returns each one's [tokens, hidden_size]."""
        states = self._states_by_entry
        return {entry: record_stream(states.pop(entry)) for entry in entry_indices.tolist() if entry in states}

    def clear(self) -> None:
        self._states_by_entry.clear()
