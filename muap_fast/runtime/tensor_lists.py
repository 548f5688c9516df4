"""Elementwise operations on lists of tensors, with one launch for each dtype."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def add_tensors(left: Sequence[Tensor], right: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_add(list(left), list(right))


def divide_tensors(tensors: Sequence[Tensor], divisor: Tensor) -> list[Tensor]:
    """`divisor` is a scalar."""
    return list(torch._foreach_div(list(tensors), divisor))


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for destination, source in zip(destinations, sources, strict=True):
        if source.numel():
            group_destinations, group_sources = groups[source.dtype]
            group_destinations.append(destination)
            group_sources.append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def clone_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    clones = tuple(map(torch.empty_like, tensors))
    copy_tensors(clones, tensors)
    return clones
