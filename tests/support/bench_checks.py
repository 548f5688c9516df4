"""Assertions that the tests of the ViLT and SigLIP baselines share."""

from contextlib import ExitStack

import pytest
import torch

from bench.steps import EngineTrainer

STEP_COUNT = 6  # more than one cycle of MuAP's phases


def assert_steps_do_not_synchronize(trainer, step_indices):
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.run_steps(step_indices)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_baselines_match_engine(loader, trainers):
    """Trains the engine and each of `trainers`, and compares every step's loss and the final prompts."""
    for trainer in trainers:
        assert trainer.compute_loss_error() < 1e-5

    with ExitStack() as stack:
        engine = EngineTrainer(loader, stack)
        engine.run_steps(STEP_COUNT)
    for trainer in trainers:
        losses = [trainer.step(step_index).item() for step_index in range(STEP_COUNT)]
        assert losses == pytest.approx(engine.read_losses(), rel=1e-3)
        for name, expected in loader.model.trainables.method.alternating().items():
            actual = trainer.trainables.method.alternating()[name]
            assert (actual - expected).norm() < 1e-2 * expected.norm()
