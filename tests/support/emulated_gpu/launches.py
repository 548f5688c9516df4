"""Runs a CPU function as one kernel of the emulated device, and records such kernels in CUDA graphs."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.support.emulated_gpu.memory import create_host_alias, get_current_stream, require_no_race


@dataclass
class _Capture:
    launches: list
    overwritten_values: list  # pairs of an alias and its earlier value


_captures_by_stream = {}  # Autograd's thread launches into a capture too.


def map_tensors(function, value):
    """Applies `function` to the tensors in nested sequences, dictionaries and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return dataclasses.replace(value, **map_tensors(function, fields))
    return value


def list_tensors(value):
    tensors = []
    map_tensors(lambda tensor: tensors.append(tensor) or tensor, value)
    return tensors


@dataclass
class _Launch:
    name: str
    compute: object  # returns CPU tensors, or the aliases that it has modified
    inputs: list
    modified_inputs: list
    outputs: list = dataclasses.field(default_factory=list)

    def check_accesses(self):
        require_no_race(self.name, self.inputs, is_write=False)
        require_no_race(self.name, [*self.modified_inputs, *self.outputs], is_write=True)

    def replay_kernel(self):
        self.check_accesses()
        results = list_tensors(self.compute())
        new_results = [result for result in results if not any(result is alias for alias in self.inputs)]
        for output, result in zip(self.outputs, new_results, strict=True):
            output.copy_(result)


def launch_on_host(name, function, arguments, modified_tensors=()):
    """Calls `function(arguments)` with aliases of the device's tensors, and returns its new tensors on the device."""
    aliases = {}  # by the id of a tensor on the device
    tensors_by_alias = {}
    capture = _captures_by_stream.get(get_current_stream())

    def save_values(overwritten_aliases):
        if capture:
            capture.overwritten_values += [(alias, alias.clone()) for alias in overwritten_aliases]

    def get_alias(tensor):
        if not tensor.is_cuda:
            return tensor.clone()  # A launch copies its CPU arguments.
        if id(tensor) not in aliases:
            aliases[id(tensor)] = create_host_alias(tensor)
            tensors_by_alias[id(aliases[id(tensor)])] = tensor
        return aliases[id(tensor)]

    def move_to_device(result):
        if id(result) in tensors_by_alias:
            return tensors_by_alias[id(result)]
        output = torch.empty_like(result, device="cuda")
        alias = create_host_alias(output)
        launch.outputs.append(alias)
        save_values([alias])
        alias.copy_(result)
        return output

    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        host_arguments = map_tensors(get_alias, arguments)
        modified_inputs = [get_alias(tensor) for tensor in modified_tensors]
        launch = _Launch(name, lambda: function(host_arguments), list(aliases.values()), modified_inputs)
        save_values(modified_inputs)
        results = map_tensors(move_to_device, launch.compute())
    if capture:
        capture.launches.append(launch)
    else:
        launch.check_accesses()
    return results


def install_graphs():
    """A capture computes its kernels to find their shapes, and then undoes their writes, as if none had run."""
    graph_class = torch.cuda.CUDAGraph
    begin_capture, end_capture, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def begin_recording(graph, *arguments, **keywords):
        begin_capture(graph, *arguments, **keywords)
        _captures_by_stream[get_current_stream()] = _Capture([], [])

    def end_recording(graph):
        capture = _captures_by_stream.pop(get_current_stream())
        graph.launches = capture.launches
        for alias, value in reversed(capture.overwritten_values):
            alias.copy_(value)
        end_capture(graph)

    def replay_launches(graph):
        replay(graph)
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for launch in graph.launches:
                launch.replay_kernel()

    graph_class.capture_begin = begin_recording
    graph_class.capture_end = end_recording
    graph_class.replay = replay_launches
