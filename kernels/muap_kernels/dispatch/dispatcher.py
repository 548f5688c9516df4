"""Runs each operation through the implementation that the autotune cache names, and tunes it on a cache miss."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from muap_kernels.backends import cublaslt_build
from muap_kernels.dispatch import hardware, launching
from muap_kernels.dispatch.agreement import require_agreement
from muap_kernels.dispatch.autotuning import find_fastest
from muap_kernels.dispatch.operation import Implementations, Operation, SizeClass

MAX_SMALL_TOKEN_COUNT = 1024
MAX_MEDIUM_TOKEN_COUNT = 16384


def get_size_class(token_count: int) -> SizeClass:
    if token_count <= MAX_SMALL_TOKEN_COUNT:
        return "small"
    if token_count <= MAX_MEDIUM_TOKEN_COUNT:
        return "medium"
    return "large"


@cache
def compute_source_digest() -> str:
    """Returns a hash of this package's source. An autotune cache is valid only for the code that it timed."""
    source_paths = [*sorted(Path(__file__).parents[1].rglob("*.py")), cublaslt_build.SOURCE]
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


class _CandidateSet(NamedTuple):
    """The implementations that can serve one operation, variant and size class."""

    cache_key: str  # Ends in a digest of the candidates' names, so a different set of candidates is tuned again.
    implementations: Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class KernelDispatcher:
    """Runs operations on one device and in one dtype: `dispatcher(operation, *arguments)`.

    Attributes:
        use_triton: Whether Triton kernels and GPU libraries are candidates.
        autotune_cache: The implementation's name for each cache key. The first call with a key fills its entry.
        size_class: The caller sets it, so that a token count that varies between steps does not cause more tuning.
        check_results: Whether every result is compared with the reference's.
    """

    device: torch.device
    use_triton: bool
    autotune_cache: dict[str, str] = field(default_factory=dict)
    size_class: SizeClass = "large"
    check_results: bool = False
    _candidate_sets: dict[tuple[str, str, SizeClass], _CandidateSet] = field(default_factory=dict)

    def with_token_count(self, token_count: int) -> "KernelDispatcher":
        """Returns a dispatcher for calls with about `token_count` tokens. It shares this one's autotune cache."""
        return replace(self, size_class=get_size_class(token_count))

    def __call__[**P, R](self, operation: Operation[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        cache_key, candidates = self._get_candidate_set(operation, args, kwargs)
        name = self.autotune_cache.get(cache_key, "")
        if name not in candidates:
            name = self._select_implementation(operation, candidates, args, kwargs)
            self.autotune_cache[cache_key] = name
        result: R = candidates[name](*args, **kwargs)
        if self.check_results:
            require_agreement(operation.name, result, operation.reference(*args, **kwargs))
        return result

    @contextmanager
    def compile_ahead(self) -> Iterator["KernelDispatcher"]:
        """Yields a dispatcher that compiles, in parallel, the kernels that this one would need for the same calls.

        It runs no kernel, so the tensors that it returns are uninitialized.
        """
        with launching.compile_ahead():
            yield _CompileOnlyDispatcher(**vars(self))

    def _get_candidate_set(self, operation: Operation[..., Any], args: Any, kwargs: Any) -> _CandidateSet:
        key = (operation.name, operation.get_variant(*args, **kwargs), self.size_class)
        if key not in self._candidate_sets:
            candidates = self._collect_candidates(operation, args, kwargs)
            names_digest = hashlib.sha256(" ".join(sorted(candidates)).encode()).hexdigest()[:8]
            self._candidate_sets[key] = _CandidateSet(" | ".join([*key, names_digest]), candidates)
        return self._candidate_sets[key]

    def _collect_candidates[R](self, operation: Operation[..., R], args: Any, kwargs: Any) -> Implementations[R]:
        if not self.use_triton:
            # A GPU runs only the reference, because `--kernels torch` is the fallback when anything else fails.
            libraries = operation.get_libraries(*args, **kwargs) if self.device.type == "cpu" else {}
            return libraries or {"torch": operation.reference}

        candidates = {}
        for name, kernel in operation.get_kernels(*args, **kwargs).items():
            if name not in operation.size_classes or self.size_class in operation.size_classes[name]:
                candidates[name] = kernel
        if not hardware.INTERPRETED:
            candidates.update(operation.get_libraries(*args, **kwargs))
        return candidates

    def _select_implementation(
        self, operation: Operation[..., Any], candidates: Mapping[str, Callable[..., Any]], args: Any, kwargs: Any
    ) -> str:
        if len(candidates) == 1:
            return next(iter(candidates))
        calls = {name: partial(candidate, *args, **kwargs) for name, candidate in candidates.items()}
        expected = operation.reference(*args, **kwargs)
        return find_fastest(operation.name, calls, expected, on_gpu=self.device.type == "cuda")


class _CompileOnlyDispatcher(KernelDispatcher):
    """Calls the cached implementation, or on a cache miss every kernel that the autotuner will time."""

    def __call__[**P, R](self, operation: Operation[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        cache_key, candidates = self._get_candidate_set(operation, args, kwargs)
        cached_name = self.autotune_cache.get(cache_key, "")
        if cached_name in candidates:
            names = [cached_name]
        else:
            kernels = operation.get_kernels(*args, **kwargs)
            names = [name for name in candidates if name in kernels]

        result = None
        for name in names:
            with suppress(Exception):  # The autotuner will get the same error, and report it.
                result = candidates[name](*args, **kwargs)
        return operation.reference(*args, **kwargs) if result is None else result
