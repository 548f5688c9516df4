"""The schedule: phases, learning rate, sample order and validation steps."""

import numpy as np
import pytest

from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import TrainOptions
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.training.input_loading import load_inputs
from muap_fast.training.preparation import build_executor, build_loader
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.schedule import Schedule
from tests.support import tiny


def make_schedule(samples=100, strata=None, **settings):
    return Schedule(apply_recipe(TrainOptions(**settings), None).schedule, samples, alternates=True, strata=strata)


@pytest.mark.parametrize(
    ("settings", "phases"),
    [
        ({}, "tiaaatiaaa"),
        ({"phase_steps": 2}, "ttiiaaaaaa"),
        ({"text_step": False}, "iaaaiaaaia"),
        ({"image_step": False, "alignment_steps": 1}, "tatatatata"),
        ({"text_step": False, "image_step": False}, "aaaaaaaaaa"),
        ({"alignment_steps": 0}, "tititititi"),
    ],
)
def test_phase_cycle_follows_settings(settings, phases):
    assert "".join(make_schedule(**settings).get_phase(step).name[0] for step in range(10)) == phases


def test_kl_weight_depends_on_phase():
    assert [make_schedule(kl_text=0, kl_image=0.9).get_phase(step).kl_weight for step in range(3)] == [0, 0.9, 0]


def test_lr_warms_up_and_decays():
    schedule = make_schedule(samples=20, batch_size=1, epochs=1, lr=1)
    assert [schedule.get_lr(step) for step in (0, 1, 2, 11, 19)] == [0.5, 1, 1, 0.5, 1 / 18]
    assert make_schedule(samples=1, epochs=1, lr=1).get_lr(0) == 1


@pytest.mark.parametrize("strata", [None, np.arange(70) % 4, np.arange(70)])
def test_epochs_are_different_permutations(strata):
    schedule = make_schedule(70, strata)
    epochs = [
        np.concatenate(
            [schedule.get_batch_indices(schedule.get_sample_order(epoch), 3 * epoch + step) for step in range(3)]
        )
        for epoch in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(70))
    assert (epochs[0] != epochs[1]).any()


def test_balanced_batch_is_proportional_to_strata():
    strata = np.random.default_rng(0).permutation(np.repeat([0, 4, 5], [800, 480, 320]))
    schedule = make_schedule(1600, strata, batch_size=40)
    for step in range(40):
        counts = np.bincount(strata[schedule.get_batch_indices(schedule.get_sample_order(3), step)], minlength=6)[
            [0, 4, 5]
        ]
        assert np.abs(counts - [20, 12, 8]).max() <= 1


@pytest.mark.parametrize(("task", "separator"), [(None, "-"), ("multilabel", "|")])
def test_custom_data_is_stratified_by_labels_and_case(tiny_settings, tmp_path, task, separator):
    data = tiny.write_data(tmp_path / "data", lambda index: ["a", "b", f"a{separator}b"][index % 3])
    settings = TrainOptions(**tiny_settings | {"data": data, "task": task})
    device_config = resolve_device_config(settings.compute)
    inputs = load_inputs(settings, tmp_path, device_config, ResourceCache())
    loader = build_loader(inputs, build_executor(inputs, device_config), DistributedContext())
    samples = loader.samples
    strata = loader.schedule.strata.tolist()
    label_case_pairs = list(zip(samples.split.labels, samples.missing_mask.tolist(), strict=True))
    assert len(set(strata)) == len(set(label_case_pairs)) == len(set(zip(strata, label_case_pairs, strict=True))) > 6


@pytest.mark.parametrize(("validations", "expected_steps"), [(1, [6, 13]), (2, [3, 6, 10, 13]), (50, list(range(14)))])
def test_validations_are_evenly_spaced_and_include_epoch_ends(validations, expected_steps):
    schedule = make_schedule(samples=7, batch_size=1, validations=validations)
    assert [step for step in range(14) if schedule.should_validate_after(step)] == expected_steps
