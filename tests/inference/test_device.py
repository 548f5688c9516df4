"""The setting `device` of `load`."""

import pickle

import pytest
import torch

import muap_fast
from muap_fast.errors import ConfigError, DeviceError


@pytest.mark.parametrize("name", ["cpu", torch.device("cpu")])
def test_cpu_is_used_even_if_there_is_a_gpu(tiny_run, monkeypatch, name):
    monkeypatch.setattr("muap_fast.runtime.device_config._select_device", lambda: torch.device("cuda", 0))
    predictor = muap_fast.load(tiny_run, device=name)
    assert predictor.model.device_config.device.type == "cpu"
    assert pickle.loads(pickle.dumps(predictor)).predict(["one"]) == predictor.predict(["one"])


@pytest.mark.parametrize(
    ("settings", "error_type", "message"),
    [
        ({"device": "gpu"}, ConfigError, "device must be cpu, cuda or cuda:INDEX"),
        ({"device": 0}, ConfigError, "device must be"),
        ({"device": "cuda:99"}, DeviceError, "the number of usable GPUs"),
        ({"device": "cpu", "kernels": "triton"}, DeviceError, "needs a GPU"),
    ],
)
def test_unusable_device_is_rejected(tiny_run, settings, error_type, message):
    with pytest.raises(error_type, match=message):
        muap_fast.load(tiny_run, **settings)


@pytest.mark.gpu
def test_every_device_predicts_the_same(tiny_run, tiny_data):
    inputs = ["one two", None], [tiny_data / "test0.png"] * 2
    expected = muap_fast.load(tiny_run, device="cpu", decoder="pillow").predict(*inputs)
    for index in range(torch.cuda.device_count()):
        predictor = muap_fast.load(tiny_run, device=f"cuda:{index}", precision="fp32", decoder="pillow")
        assert predictor.model.device_config.device == torch.device("cuda", index)
        assert predictor.predict(*inputs) == [pytest.approx(row, abs=1e-4) for row in expected]
