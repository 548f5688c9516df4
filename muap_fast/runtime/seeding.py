"""Makes random numbers depend only on a seed, without changing the state of the global generators."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from muap_fast.runtime.threads import ForkSafeLock

# A thread holds this lock while it seeds the global generators or builds a module, because transformers patches
# `torch.nn.init` while it loads a model.
INIT_LOCK = ForkSafeLock()
_RANDOM_FUNCTIONS = {torch.randn, torch.Tensor.normal_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}


class GeneratorMode(TorchFunctionMode):
    """Passes `generator` to each call of `_RANDOM_FUNCTIONS`, the only ones that this package's modules use.

    Unlike `seed_global_generators`, it is safe while the caller's other threads use the global generators.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _RANDOM_FUNCTIONS:
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)


@contextmanager
def seed_global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the generators of Python, NumPy, the CPU and `device` for third-party code, and restores them on exit."""
    gpu_indices = [device.index] if device is not None and device.type == "cuda" else []
    with INIT_LOCK, torch.random.fork_rng(devices=gpu_indices), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for gpu_index in gpu_indices:
            torch.cuda.default_generators[gpu_index].manual_seed(seed)
        yield
