"""An operation: one PyTorch reference, and the faster implementations that must agree with it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

type SizeClass = Literal["small", "medium", "large"]  # of a call's token count
type Implementations[R] = dict[str, Callable[..., R]]  # by their names in the autotune cache


@dataclass(frozen=True)
class Operation[**P, R]:
    """Every callable field takes the operation's arguments. Every implementation must be deterministic.

    Checkpoints store the names of operations, variants and implementations as part of the autotune cache.

    Attributes:
        reference: Computes the result in PyTorch. It defines the operation, and is the fallback on every device.
        get_kernels: Returns the Triton and Gluon implementations that support the arguments.
        get_libraries: Returns the library implementations, such as cuBLASLt's or oneDNN's, that support the arguments.
        get_variant: Describes the arguments. Calls of one variant share an implementation, so the description must not
            depend on the token count.
        size_classes: By a kernel's name, the size classes in which it can be the fastest and so is worth compiling. A
            kernel without an entry is a candidate in every size class.
    """

    name: str
    reference: Callable[P, R]
    get_kernels: Callable[P, Implementations[R]]
    get_libraries: Callable[P, Implementations[R]] = lambda *_, **__: {}
    get_variant: Callable[P, str] = lambda *_, **__: ""
    size_classes: Mapping[str, Collection[SizeClass]] = field(default_factory=dict)


def make_untuned_operation[**P, R](name: str, reference: Callable[P, R], launcher: Callable[P, R]) -> Operation[P, R]:
    """Returns an operation whose only implementation besides `reference` is the Triton `launcher`."""
    return Operation(name, reference, get_kernels=lambda *_, **__: {"triton": launcher})
