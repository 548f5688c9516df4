"""Changes process-wide settings temporarily, and restores them. This module does not import torch."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from muap_fast.runtime.threads import ForkSafeLock


@contextmanager
def restore_keys_on_exit(mapping: MutableMapping[str, Any], *keys: str) -> Iterator[None]:
    """Restores or removes each of `keys` on exit. Unlike `mock.patch.dict`, it keeps changes to the other keys."""
    original_values = {key: mapping[key] for key in keys if key in mapping}
    try:
        yield
    finally:
        for key in keys - original_values.keys():
            mapping.pop(key, None)
        mapping.update(original_values)


class Override(NamedTuple):
    """A setting's accessors, and the value that it has during the override."""

    getter: Callable[[], Any]
    setter: Callable[[Any], object]
    value: Any

    @classmethod
    def from_attribute(cls, owner: object, name: str, value: Any) -> "Override":
        return cls(partial(getattr, owner, name), partial(setattr, owner, name), value)


class SharedOverrides:
    """A reference-counted context manager: `overrides` apply while any thread is inside. The last exit undoes them."""

    def __init__(self, *overrides: Override) -> None:
        self._overrides = overrides
        self._lock = ForkSafeLock()
        self._reference_count = 0
        self._original_by_setter: dict[Callable[[Any], object], Any] = {}

    def __enter__(self) -> None:
        with self._lock:
            for getter, setter, value in self._overrides:
                original = getter()
                if original != value:
                    self._original_by_setter[setter] = original
                    setter(value)
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count > 0:
                return
            while self._original_by_setter:
                setter, original = self._original_by_setter.popitem()
                setter(original)
