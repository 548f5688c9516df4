"""Replays a function of a small batch as a CUDA graph, where launching its kernels takes longer than running them."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from muap_fast.batching.batch import Batch
from muap_fast.errors import DeviceError
from muap_fast.runtime.overrides import Override, SharedOverrides
from muap_fast.runtime.tensor_lists import clone_tensors, copy_tensors
from muap_kernels.dispatch.agreement import KernelMismatchError, require_agreement
from muap_kernels.dispatch.dispatcher import get_size_class

MAX_GRAPHS = 64
MAX_STATIC_BYTES = 2 * 2**30  # No further graph is captured once those of a function hold this much input and output.

BatchFunction = Callable[..., Sequence[Tensor]]  # Its arguments are a batch and then tensors.


def _set_garbage_collection(is_enabled: bool) -> None:
    if is_enabled:
        gc.enable()
    else:
        gc.disable()


# A capture begins by synchronizing the device, which would invalidate another thread's capture.
_CAPTURE_LOCK = Lock()
# The garbage collector could destroy an older graph during a capture, which would invalidate it too.
_NO_GARBAGE_COLLECTION = SharedOverrides(Override(gc.isenabled, _set_garbage_collection, False))


def get_shape_key(batch: Batch) -> Hashable:
    """Returns every property of `batch` that a captured launch holds constant."""
    tower_keys = []
    for tower_index, sequences in batch.towers.items():
        section_ends = tuple(section.stop for section in sequences.sections.values())
        tower_keys.append((tower_index, len(sequences.hidden_states), sequences.max_seqlens, section_ends))
    return len(batch), get_size_class(batch.typical_token_count), *tower_keys


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _CapturedGraph:
    """Captures `function`, which reads `static_inputs` and may overwrite `state`. Only `replay` changes `state`."""

    def __init__(
        self,
        function: Callable[[], Sequence[Tensor]],
        static_inputs: Sequence[Tensor],
        stream: torch.cuda.Stream,
        pool: Any,
        state: Sequence[Tensor] = (),
    ) -> None:
        self._static_inputs = static_inputs
        self._graph = torch.cuda.CUDAGraph()
        state = [tensor.detach() for tensor in state]
        initial_state = clone_tensors(state)

        def run_and_restore_state(run: Callable[[], Sequence[Tensor]]) -> tuple[Tensor, ...]:
            results = clone_tensors([*run(), *state])
            copy_tensors(state, initial_state)
            return results

        with _CAPTURE_LOCK, _NO_GARBAGE_COLLECTION:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                expected = run_and_restore_state(function)
            # The mode is thread_local because the loader's thread keeps using the device.
            with torch.cuda.graph(self._graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._static_outputs = function()
        self.static_bytes = sum(tensor.nbytes for tensor in (*static_inputs, *self._static_outputs))
        try:
            require_agreement("a CUDA graph", run_and_restore_state(partial(self.replay, static_inputs)), expected)
        except KernelMismatchError as error:
            raise DeviceError(f"{error}: run with --no-graphs") from error

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The next replay of any graph with the same memory pool may overwrite the results."""
        copy_tensors(self._static_inputs, inputs)
        self._graph.replay()
        return self._static_outputs


class GraphCache:
    """Holds the graphs of one function. A shape is captured at its second call, and replays are bit-identical.

    The function is an argument of each call and is not stored, so that no reference cycle keeps a model alive.
    """

    def __init__(self) -> None:
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _CapturedGraph] = {}

    @cached_property
    def _stream_and_pool(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _has_capacity(self) -> bool:
        static_bytes = sum(graph.static_bytes for graph in self._graphs.values())
        return len(self._graphs) < MAX_GRAPHS and static_bytes < MAX_STATIC_BYTES

    def __call__(self, function: BatchFunction, batch: Batch, *tensors: Tensor) -> Sequence[Tensor]:
        if not (batch.is_padded and supports_graphs(batch.presence.device)):
            return function(batch, *tensors)
        key = get_shape_key(batch)
        if key not in self._graphs and self._has_capacity():
            self._call_counts[key] += 1
            if self._call_counts[key] > 1:
                static_batch, static_tensors = batch.clone(), [tensor.clone() for tensor in tensors]
                self._graphs[key] = _CapturedGraph(
                    partial(function, static_batch, *static_tensors),
                    [*static_batch.list_tensors(), *static_tensors],
                    *self._stream_and_pool,
                )
        if key in self._graphs:
            return clone_tensors(self._graphs[key].replay([*batch.list_tensors(), *tensors]))
        return function(batch, *tensors)


class StaticGraphCache:
    """Like `GraphCache`, for functions of tensors on `device`. Each key stands for one function and fixed shapes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _CapturedGraph | None] = {}  # None after the first call

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def __call__(
        self,
        key: Hashable,
        function: Callable[..., Sequence[Tensor]],
        *tensors: Tensor,
        get_state: Callable[[], Iterable[Tensor]] = tuple,
    ) -> Sequence[Tensor]:
        """The results are valid until the next call with `key`. `get_state` returns the tensors that it overwrites."""
        if key not in self._graphs or not (MAX_GRAPHS and supports_graphs(self._device)):
            self._graphs[key] = None
            return function(*tensors)
        graph = self._graphs[key]
        if graph is None:
            static_tensors = [tensor.clone() for tensor in tensors]
            graph = self._graphs[key] = _CapturedGraph(
                partial(function, *static_tensors), static_tensors, self._stream, None, list(get_state())
            )
        return graph.replay(tensors)
