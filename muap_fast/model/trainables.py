"""Everything that trains, in float32: a method and a head."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.config.model import MAX_LABELS, ModelOptions
from muap_fast.errors import ArtifactError, DataError
from muap_fast.model.heads import Head
from muap_fast.model.methods import BUILT_IN_METHODS, PromptMethod, get_method_class
from muap_fast.runtime.seeding import INIT_LOCK, GeneratorMode, seed_global_generators


def _describe_shape(tensors: Mapping[str, Tensor], name: str) -> str:
    return str(list(tensors[name].shape)) if name in tensors else "absent"


class Trainables(nn.Module):
    def __init__(self, head: Head, method: PromptMethod) -> None:
        super().__init__()
        self.head = head
        self.method = method

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def get_adapter_tensors(self) -> dict[str, Tensor]:
        """Returns views of the parameters and buffers, under their names in the adapter."""
        tensors = self.method.public_tensors() | self.head.state_dict()
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def copy_tensors(self) -> dict[str, Tensor]:
        """Returns CPU copies of `get_adapter_tensors`."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.get_adapter_tensors().items()}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Raises ArtifactError unless `tensors` has the names and shapes of `get_adapter_tensors`.

        The method's buffers are an exception. One that starts at infinity is stored only once it is finite, and if none
        is stored they all keep their initial values.
        """
        self.head.allocate_tensors(tensors)
        targets = self.get_adapter_tensors()
        buffers = {f"prompts.{name}": buffer.detach() for name, buffer in self.method.named_buffers()}
        if buffers.keys().isdisjoint(tensors):
            targets = {name: tensor for name, tensor in targets.items() if name not in buffers}
        targets |= {name: buffer for name, buffer in buffers.items() if name in tensors}
        for name in sorted(targets.keys() | tensors.keys()):
            expected, actual = _describe_shape(targets, name), _describe_shape(tensors, name)
            if expected != actual:
                raise ArtifactError(f"the stored tensor {name} is {actual}, but the stored settings make it {expected}")
            targets[name].copy_(tensors[name])


def build_trainables(
    options: ModelOptions, backbone: Backbone, class_count: int, seed: int, head: Head | None = None
) -> Trainables:
    """Initializes on the CPU, so that `seed` gives the same weights on any device.

    The head is drawn first, so that methods that are compared under one seed start from the same head.
    """
    if class_count > MAX_LABELS:
        raise DataError(f"the data has {class_count:,} classes, and the limit is {MAX_LABELS:,}: check --label-column")
    method_class = get_method_class(options.method)
    generator = torch.Generator().manual_seed(seed)
    if head is None:
        with INIT_LOCK, GeneratorMode(generator):
            head = method_class.build_head(options, backbone, class_count)
    if method_class in BUILT_IN_METHODS:
        with GeneratorMode(generator):
            return Trainables(head, method_class.build_method(options, backbone))
    with seed_global_generators(seed):
        torch.set_rng_state(generator.get_state())
        return Trainables(head, method_class.build_method(options, backbone))
