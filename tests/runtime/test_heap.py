"""`retain_freed_memory` nests, and the executor uses it for large batches."""

from types import SimpleNamespace

import pytest
import torch

import muap_fast
from muap_fast.engine import executor
from muap_fast.runtime import heap


@pytest.fixture
def trim_thresholds(monkeypatch):
    """Replaces glibc, and records each value that its trim threshold is set to."""
    thresholds = []

    class FakeLibc:
        def mallopt(self, parameter, value):
            if parameter == heap.M_TRIM_THRESHOLD:
                thresholds.append(value)

        def malloc_trim(self, padding):
            pass

    monkeypatch.setattr(heap, "ctypes", SimpleNamespace(CDLL=lambda _: FakeLibc()))
    monkeypatch.setattr(heap.platform, "libc_ver", lambda: ("glibc", "2.36"))
    return thresholds


def test_only_the_outermost_exit_restores_trimming(trim_thresholds):
    with heap.retain_freed_memory():
        with heap.retain_freed_memory():
            pass
        assert set(trim_thresholds) == {-1}
    assert trim_thresholds[-1] == 64 * 2**20


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU run does not change the heap")
@pytest.mark.parametrize(("min_token_count", "expected"), [(1, [-1, 64 * 2**20]), (10**6, [])])
def test_prediction_retains_memory_only_for_large_batches(
    tiny_run, trim_thresholds, monkeypatch, min_token_count, expected
):
    monkeypatch.setattr(executor, "MIN_RETAINING_TOKEN_COUNT", min_token_count)
    muap_fast.load(tiny_run).predict(texts=["a text"])
    assert trim_thresholds == expected
