"""Training with --class-weight balanced."""

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_sample_weight

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.model.losses import compute_balanced_weights, compute_sample_losses
from tests.support import tiny
from tests.support.run_comparison import assert_matches_single_rank, read_losses
from tests.support.training_processes import build_two_rank_launcher, launch_training, wait_for_success
from tests.support.training_reference import train_reference_model


def get_imbalanced_label(index):
    return "abc"[min(index % 10, 2)]


@pytest.fixture
def settings(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", get_imbalanced_label, {"train": 29})
    return tiny_settings | {"data": data, "class_weight": "balanced", "val_fraction": 0, "lr": 1e-3, "row_budget": 60}


def test_multilabel_weights_match_sklearn_per_label():
    targets = torch.tensor([[1, 1], [0, 1], [0, 1], [0, 1]], dtype=torch.uint8)
    losses = compute_sample_losses(torch.zeros(4, 2), targets, 0.0, compute_balanced_weights(targets, 2))
    expected = np.mean([compute_sample_weight("balanced", column) for column in targets.T], 0)
    assert losses.tolist() == pytest.approx(expected * np.log(2))


def test_weighted_micro_batches_match_reference_model(settings, device):
    class_weights = torch.tensor([29 / 9, 29 / 9, 29 / 69], dtype=torch.float64)

    def compute_weighted_loss(logits, targets, _):
        return torch.nn.functional.cross_entropy(logits, torch.tensor(targets), class_weights, reduction="none").mean()

    settings |= {"shuffle": "uniform"}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=6, resume=True)
    _, losses = train_reference_model(settings, initial_adapter, steps=6, compute_loss=compute_weighted_loss)
    assert read_losses(run.folder) == pytest.approx(losses, rel=1e-4)


def test_balanced_probe_has_equal_weighted_mean_probabilities(settings, tiny_siglip):
    """This is the condition for a zero gradient of the probe's biases."""
    overrides = {"backbone": tiny_siglip, "method": "probe", "missing": "none", "missing_rate": None}
    rows = muap_fast.load(muap_fast.train(**settings | overrides)).predict(data=settings["data"] / "train.csv")
    probabilities = [row["p_a"] for row in rows]
    weights = compute_sample_weight("balanced", list(map(get_imbalanced_label, range(29))))
    assert np.average(probabilities, weights=weights) == pytest.approx(1 / 3, abs=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU run in this process")
def test_two_ranks_match_one_with_class_weights_init_from_and_auto_missing(settings, tiny_run):
    tiny.write_data(
        settings["data"], get_imbalanced_label, {"train": 29, "val": 3, "test": 1}
    )  # Some cases leave one rank idle.
    settings |= {"missing": "auto", "missing_rate": None, "init_from": tiny_run.folder, "max_steps": 4}
    with launch_training(build_two_rank_launcher(), settings) as process:
        wait_for_success(process)
    assert_matches_single_rank(settings)
