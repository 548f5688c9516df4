from contextlib import ExitStack

import pytest

from bench.adapters import AdapterTrainer, build_adapter_loader, measure_adapter_steps
from bench.parts import get_adapter_baselines
from bench.steps import EngineTrainer


@pytest.mark.parametrize(("method", "settings"), [("mora", {"mora_dropout": 0.0}), ("dcp", {})], ids=["mora", "dcp"])
def test_baselines_match_engine_training(job, method, settings):
    loader = build_adapter_loader(job, method, precision="fp32", epochs=3, **settings)
    baselines = [AdapterTrainer(loader, name, None) for name in get_adapter_baselines(on_gpu=False)[method]]
    with ExitStack() as stack:
        engine = EngineTrainer(loader, stack)
        engine.run_steps(4)
    for baseline in baselines:
        losses = [baseline.step(step_index).item() for step_index in range(4)]
        assert losses == pytest.approx(engine.read_losses(), rel=1e-4)


def test_baseline_with_other_weights_fails_loss_check(job):
    baseline = AdapterTrainer(build_adapter_loader(job, "mora", precision="fp32"), "plain", None)
    baseline.adapter.tensors["prompts.image.projection_magnitude"].detach().mul_(20)
    with pytest.raises(ValueError, match="differ from the engine's"):
        baseline.compute_loss_error()


@pytest.mark.parametrize("method", ["mora", "dcp"])
def test_measurement_records_every_variant(job, device, method):
    baselines = get_adapter_baselines(on_gpu=device.type == "cuda")[method]
    measure_adapter_steps(job, method, baselines)
    assert "errors" not in job.metrics
    assert job.metrics["samples_per_second"].keys() == {"engine", *baselines}
