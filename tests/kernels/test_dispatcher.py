import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from muap_fast.runtime.device_config import DeviceConfig
from muap_kernels.dispatch import autotuning
from muap_kernels.dispatch import dispatcher as dispatcher_module
from muap_kernels.dispatch.agreement import KernelMismatchError
from muap_kernels.dispatch.dispatcher import KernelDispatcher, compute_source_digest
from muap_kernels.dispatch.operation import Operation

CPU = torch.device("cpu")


def multiply_fast(x):
    return 2 * x


def multiply_slowly(x):
    return 2 * x


def raise_out_of_memory(x):
    raise RuntimeError("out of shared memory")


def make_doubling(**implementations):
    return Operation("doubling", multiply_fast, lambda x: implementations, lambda x: implementations)


@pytest.fixture(autouse=True)
def timed_functions(monkeypatch, tmp_path):
    """Lists the function of each timing. `multiply_fast` measures one second, and every other function two."""
    functions = []

    def make_timer(call, on_gpu):
        def measure_seconds():
            functions.append(call.func)
            return 1 if call.func is multiply_fast else 2

        return measure_seconds

    monkeypatch.setenv("MUAP_CACHE", str(tmp_path))
    monkeypatch.setattr(autotuning, "make_timer", make_timer)
    return functions


@pytest.fixture
def dispatcher():
    return KernelDispatcher(CPU, use_triton=False)


def test_fastest_correct_implementation_is_selected(dispatcher):
    operation = make_doubling(
        slow=multiply_slowly,
        wrong=lambda x: x,
        nan=lambda x: x * torch.nan,
        failing=raise_out_of_memory,
        fast=multiply_fast,
    )
    assert dispatcher(operation, torch.ones(2)).tolist() == [2, 2]
    assert list(dispatcher.autotune_cache.values()) == ["fast"]


def test_rejected_implementations_log_one_line_warnings(dispatcher, caplog):
    def raise_compiler_error(x):
        raise RuntimeError("ptxas failed:\n  too many registers")

    dispatcher(make_doubling(wrong=lambda x: x, failing=raise_compiler_error, fast=multiply_fast), torch.ones(2))
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        "doubling is tuned without wrong: the result differs from its reference by 0.5 (tolerance: 0.001)",
        "doubling is tuned without failing: ptxas failed: too many registers",
    ]


def test_cached_implementation_serves_every_token_count(dispatcher):
    token_counts = []

    def multiply_and_record(x):
        token_counts.append(len(x))
        return 2 * x

    operation = make_doubling(fast=multiply_fast, cached=multiply_and_record)
    dispatcher(operation, torch.ones(2))
    (cache_key,) = dispatcher.autotune_cache
    dispatcher.autotune_cache[cache_key] = "cached"
    token_counts.clear()
    for token_count in (1, 5000, 99_999):
        dispatcher(operation, torch.ones(token_count))
    assert token_counts == [1, 5000, 99_999]


@pytest.mark.parametrize(
    "new_candidates",
    [
        {"slow": multiply_slowly, "new": multiply_fast},
        {"old": multiply_slowly, "slow": multiply_slowly, "new": multiply_fast},
    ],
)
def test_changed_candidates_are_tuned_once_and_saved(dispatcher, new_candidates, monkeypatch):
    device_config = DeviceConfig(CPU, "fp32", use_triton=False)
    dispatcher(make_doubling(old=multiply_fast, slow=multiply_slowly), torch.ones(2))
    device_config.save_autotune_cache(dispatcher.autotune_cache)
    second_dispatcher = device_config.create_dispatcher()
    second_dispatcher(make_doubling(**new_candidates), torch.ones(2))
    device_config.save_autotune_cache(second_dispatcher.autotune_cache)

    monkeypatch.setattr(dispatcher_module, "find_fastest", lambda *_, **__: pytest.fail("the call was tuned again"))
    self_naming_candidates = {name: lambda x, name=name: name for name in new_candidates}
    assert device_config.create_dispatcher()(make_doubling(**self_naming_candidates), torch.ones(2)) == "new"


def test_signature_depends_on_kernel_source(monkeypatch, tmp_path):
    def compute_signature():
        compute_source_digest.cache_clear()
        return DeviceConfig(CPU, "fp32", use_triton=False).signature

    package_copy = shutil.copytree(Path(dispatcher_module.__file__).parents[1], tmp_path / "copy")
    original_signature = compute_signature()
    with monkeypatch.context() as patch:
        patch.setattr(dispatcher_module, "__file__", str(package_copy / "dispatch" / "dispatcher.py"))
        assert compute_signature() == original_signature
        (package_copy / "primitives" / "gelu.py").write_text("edited")
        assert compute_signature() != original_signature
    assert compute_signature() == original_signature


def test_kernel_is_candidate_only_in_its_size_classes():
    kernels = {"small": lambda x: "small", "large": lambda x: "large"}
    size_classes = {"small": ["small"], "large": ["medium", "large"]}
    operation = Operation("sized", multiply_fast, lambda x: kernels, size_classes=size_classes)
    dispatcher = KernelDispatcher(CPU, use_triton=True)
    results = [dispatcher.with_token_count(token_count)(operation, None) for token_count in (5, 5000, 50_000)]
    assert results == ["small", "large", "large"]


def test_slow_implementation_is_pruned_after_two_rounds(dispatcher, timed_functions):
    dispatcher(make_doubling(slow=multiply_slowly, fast=multiply_fast, other=multiply_fast), torch.ones(2))
    assert timed_functions.count(multiply_slowly) == 2
    assert timed_functions.count(multiply_fast) == 2 * autotuning.ROUND_COUNT


def test_no_working_implementation_raises(dispatcher):
    with pytest.raises(KernelMismatchError, match=r"doubling.*out of shared memory"):
        dispatcher(make_doubling(wrong=lambda x: x, failing=raise_out_of_memory), torch.ones(2))


def test_check_results_names_mismatching_operation(dispatcher):
    with pytest.raises(KernelMismatchError, match="doubling"):
        replace(dispatcher, check_results=True)(make_doubling(imprecise=lambda x: 2.01 * x), torch.ones(2))
