"""Assertions that two training runs produced the same results."""

import json

import pytest
import torch
from safetensors.torch import load_file

import muap_fast
from muap_fast.artifacts.checkpoint import load_checkpoint
from tests.support import tiny


def load_weights(run):
    return load_file(run.folder / "adapter.safetensors")


def read_losses(run_directory):
    return [record["loss"] for record in tiny.read_log(run_directory)]


def assert_matches_single_rank(settings):
    """Compares the run in `settings["output"]` with a new single-process run of the same `settings`."""
    actual_directory = settings["output"]
    expected = muap_fast.train(**settings | {"output": actual_directory.with_name("single_rank")})
    assert read_losses(actual_directory) == pytest.approx(read_losses(expected.folder), rel=1e-4)
    torch.testing.assert_close(
        load_file(actual_directory / "adapter.safetensors"),
        load_file(expected.folder / "adapter.safetensors"),
        atol=5e-5,
        rtol=0,
    )
    actual_scores = json.loads((actual_directory / "metrics.json").read_text())["test"]
    assert actual_scores["by_class"] == expected.metrics["test"]["by_class"]
    assert actual_scores["loss"] == pytest.approx(expected.metrics["test"]["loss"], rel=1e-4)


def assert_runs_identical(actual, expected):
    """Asserts that two runs are bit-identical, and that `actual` left no temporary file."""
    for name in ("adapter.safetensors", "adapter.json", "README.md"):
        assert (actual.folder / name).read_bytes() == (expected.folder / name).read_bytes(), name
    actual_weights = load_checkpoint(actual.folder / "checkpoint.safetensors").weights
    expected_weights = load_checkpoint(expected.folder / "checkpoint.safetensors").weights
    assert all(actual_weights[name].equal(tensor) for name, tensor in expected_weights.items())
    actual_log, expected_log = (
        [(record["step"], record["loss"]) for record in tiny.read_log(run.folder)] for run in (actual, expected)
    )
    assert actual_log == expected_log
    assert actual.metrics["test"] == expected.metrics["test"]
    assert not [*actual.folder.glob(".*.partial"), *actual.folder.glob(".tmp*")]
