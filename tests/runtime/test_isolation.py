"""The public calls neither depend on the global state of the caller's process nor change it."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist

import muap_fast
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.runtime.isolation import use_torch_defaults
from muap_fast.runtime.overrides import Override, SharedOverrides
from muap_fast.training.step.train_step import TrainStep

DEVICE_TYPE = "cuda" if torch.cuda.is_available() else "cpu"


def read_adapter_bytes(run):
    return (run.folder / "adapter.safetensors").read_bytes()


def predict_all_cases(predictor, data_directory):
    images = [data_directory / "test0.png", data_directory / "test1.png", None]
    return predictor.predict(["one two", None, "three"], images)


@contextmanager
def override_setting(getter, setter, value):
    original = getter()
    setter(value)
    try:
        yield
    finally:
        setter(original)


@contextmanager
def use_meta_device_by_default():
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


def get_fp32_precisions():
    targets = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv)
    return [target.fp32_precision for target in targets]


def get_torch_state():
    return {
        "grad": torch.is_grad_enabled(),
        "inference_mode": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled(DEVICE_TYPE),
        "dtype": torch.get_default_dtype(),
        "device": torch.empty(0).device,
        "precisions": get_fp32_precisions(),
    }


CALLER_CONTEXTS = {
    "autocast": partial(torch.autocast, DEVICE_TYPE, torch.float16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": partial(override_setting, torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "device": use_meta_device_by_default,
    "precision": partial(
        override_setting, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.parametrize("context_name", CALLER_CONTEXTS)
def test_caller_torch_state_is_preserved_and_does_not_affect_results(
    context_name, tiny_run, tiny_settings, tiny_data, tmp_path, monkeypatch
):
    def collect_results(run, output_path):
        predictor = muap_fast.load(run)
        predictor.predict_file(tiny_data / "test.csv", output_path)
        scores = muap_fast.evaluate(run, data=tiny_data, resamples=0)["results"]
        return read_adapter_bytes(run), predict_all_cases(predictor, tiny_data), output_path.read_bytes(), scores

    expected = collect_results(tiny_run, tmp_path / "expected.csv")
    empty_cache = tmp_path / "empty cache"
    monkeypatch.setattr("muap_fast.cache.directory.get_cache_root", lambda: empty_cache)
    with CALLER_CONTEXTS[context_name]():
        original_state = get_torch_state()
        actual = collect_results(muap_fast.train(**tiny_settings), tmp_path / "actual.csv")
        assert get_torch_state() == original_state
    assert actual == expected
    assert empty_cache.exists()


@pytest.mark.parametrize(
    "target", [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul], ids=["all", "cuda", "mkldnn"]
)
def test_torch_defaults_override_tf32_at_any_level(target):
    with override_setting(lambda: target.fp32_precision, partial(setattr, target, "fp32_precision"), "tf32"):
        original_state = get_torch_state()
        with use_torch_defaults():
            assert set(get_fp32_precisions()) <= {"ieee", "none"}
            assert not torch.backends.cuda.matmul.allow_tf32
        assert get_torch_state() == original_state
    assert "tf32" not in get_fp32_precisions()


def test_shared_override_is_restored_at_last_exit():
    history = ["original"]
    overrides = SharedOverrides(Override(lambda: history[-1], history.append, "override"))
    with ExitStack() as stack:
        with overrides:
            stack.enter_context(overrides)
        assert history == ["original", "override"]
    assert history == ["original", "override", "original"]


GLOBAL_STATE_SCRIPT = """
import csv, importlib.util, json, logging, os, random, signal, sys, threading, warnings
from unittest import mock
import numpy as np, pytest, torch, torch.distributed as dist
from PIL import Image, ImageFile, PngImagePlugin
import muap_fast

# transformers imports scikit-learn if it is installed, and SciPy then adds filters for its own warnings.
if importlib.util.find_spec("sklearn"):
    import sklearn.metrics
# It does the same with accelerate, which peft installs, and which adds a filter when it is imported.
if importlib.util.find_spec("accelerate"):
    import accelerate

def get_global_state():
    return {
        "environment": dict(os.environ),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "precision": torch.get_float32_matmul_precision(),
        "limits": (csv.field_size_limit(), Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK),
        # sympy, which torch imports, adds a filter for its own warnings.
        "filters": [entry for entry in warnings.filters if "sympy" not in entry[2].__module__],
        "logging": (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
        "DeepSpeed's logger": logging.getLogger("DeepSpeed").filters[:],
        "threads": threading.enumerate(),
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "process group": dist.group.WORLD,
    }

def assert_state_unchanged(stage):
    changes = {name: value for name, value in get_global_state().items() if value != original_state[name]}
    assert not changes, (stage, changes)

settings = json.loads(sys.argv[1])
output_prefix = settings.pop("output")
data_directory = settings["data"]
torch.set_float32_matmul_precision("high")
original_state = get_global_state()
run = muap_fast.train(**settings, output=output_prefix + "1")
assert_state_unchanged("train")

predictor = muap_fast.load(run)
predictor.predict(["one"], [data_directory + "/test0.png"])
predictor.predict_file(data_directory + "/test.csv", output_prefix + ".csv")
muap_fast.evaluate(run, data=data_directory, cache=False)
assert_state_unchanged("inference")
if importlib.util.find_spec("onnxruntime"):
    muap_fast.export(run, output_prefix + "-export")
    assert_state_unchanged("export")

import deepspeed
assert "__compatible_ops__" not in vars(deepspeed.ops)
assert deepspeed.comm.comm.cdb is None and deepspeed.utils.groups._WORLD_GROUP is None

from muap_fast.training.step.train_step import TrainStep
original_step = TrainStep.step
def fail_at_step_12(train_step, step, *args, **kwargs):
    if step.step_index >= 12:
        raise ZeroDivisionError
    return original_step(train_step, step, *args, **kwargs)
# `exception_info` keeps the traceback alive, so the cleanup cannot depend on garbage collection.
with mock.patch.object(TrainStep, "step", fail_at_step_12), pytest.raises(ZeroDivisionError) as exception_info:
    muap_fast.train(**settings | {"epochs": 4}, output=output_prefix + "2", profile=True)
assert_state_unchanged("failed run")
assert not torch.autograd._profiler_enabled()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", store=dist.HashStore(), rank=0, world_size=1)
original_state = get_global_state()
repeated_run = muap_fast.train(**settings, output=output_prefix + "3")
assert_state_unchanged("the caller's process group")
assert dist.get_pg_count() == 1 and repeated_run.metrics["test"] == run.metrics["test"]
dist.barrier()
dist.destroy_process_group()
"""


def test_public_calls_leave_global_state_unchanged(tiny_settings, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "ORT_DISABLE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    command = [sys.executable, "-c", GLOBAL_STATE_SCRIPT, json.dumps(tiny_settings, default=str)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-3000:]


def test_evaluate_does_not_communicate_with_caller_ranks(tiny_run, tiny_data, monkeypatch):
    world_sizes = []

    def record_world_size(distributed, value):
        world_sizes.append(distributed.world_size)
        return [value]

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda *_: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda *_: 2)
    monkeypatch.setattr(DistributedContext, "gather_objects", record_world_size)
    muap_fast.evaluate(tiny_run, data=tiny_data, resamples=0, cache=False)
    assert set(world_sizes) == {1}


def test_concurrent_runs_and_predictions_match_sequential_results(
    tiny_run, tiny_settings, tiny_data, tmp_path, monkeypatch
):
    def train_adapter(seed, name):
        return read_adapter_bytes(muap_fast.train(**tiny_settings | {"seed": seed, "output": tmp_path / name}))

    def load_and_predict():
        return predict_all_cases(muap_fast.load(tiny_run), tiny_data)

    expected_adapters = [read_adapter_bytes(tiny_run), train_adapter(1, "sequential")]
    expected_predictions = load_and_predict()
    concurrent_predictions = []
    stop_event = threading.Event()
    original_step = TrainStep.step

    def predict_during_step_5(train_step, step, *args, **kwargs):
        if step.step_index == 5:
            concurrent_predictions.append(pool.submit(load_and_predict).result())
        return original_step(train_step, step, *args, **kwargs)

    def advance_global_generator():
        while not stop_event.wait(0.0001):
            torch.rand(1)

    monkeypatch.setattr(TrainStep, "step", predict_during_step_5)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(advance_global_generator)
        try:
            actual_adapters = list(pool.map(train_adapter, (0, 1), ("first", "second")))
        finally:
            stop_event.set()
    assert actual_adapters == expected_adapters
    assert concurrent_predictions == [expected_predictions, expected_predictions]


def test_pickled_predictor_omits_backbone_and_needs_no_run_directory(tiny_settings, tiny_data, tmp_path, monkeypatch):
    run = muap_fast.train(**tiny_settings, max_steps=2)
    predictor = muap_fast.load(run)
    expected = predict_all_cases(predictor, tiny_data)
    moved_directory = run.folder.rename(tmp_path / "moved")
    assert len(pickle.dumps(predictor)) < 1.5 * (moved_directory / "adapter.safetensors").stat().st_size

    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "empty cache"))
    assert predict_all_cases(pickle.loads(pickle.dumps(predictor)), tiny_data) == expected
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(predict_all_cases, predictor, tiny_data).result() == expected
