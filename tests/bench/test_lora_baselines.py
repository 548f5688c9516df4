from contextlib import ExitStack

import pytest
import torch

from bench.parts import ALL_LORA_LAYERS
from bench.steps import EngineTrainer

pytest.importorskip("peft")
from bench.baselines.peft_siglip import PeftTrainer
from bench.lora import build_lora_loader, measure_lora_steps


@pytest.mark.parametrize("layer_count", [None, ALL_LORA_LAYERS])
def test_baselines_match_engine_training(job, layer_count):
    loader = build_lora_loader(job, layer_count, precision="fp32", lr=0.01, epochs=3)
    baselines = [PeftTrainer(loader, caches_lower_layers, None) for caches_lower_layers in (False, True)]
    with ExitStack() as stack:
        engine = EngineTrainer(loader, stack)
        engine.run_steps(4)
    for baseline in baselines:
        losses = [baseline.step(step_index).item() for step_index in range(4)]
        assert losses == pytest.approx(engine.read_losses(), rel=1e-4)


def test_baseline_without_updates_fails_loss_check(job):
    baseline = PeftTrainer(build_lora_loader(job, None, precision="fp32"), False, None)
    with torch.no_grad():
        for name, parameter in baseline.siglip.named_parameters():
            if "lora_B" in name:
                parameter.zero_()
    with pytest.raises(ValueError, match="differ from the engine's"):
        baseline.compute_loss_error()


def test_measurement_records_every_variant(job, device):
    measure_lora_steps(job, 1, ["peft", "cached peft compiled"])
    assert "errors" not in job.metrics
    for section in ("samples_per_second", "peak_gib"):
        assert job.metrics[section].keys() == {"engine", "peft", "cached peft compiled"}
    assert min(job.metrics["peak_gib"].values()) > 0
