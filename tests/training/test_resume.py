"""A resumed run is bit-identical to an uninterrupted one, however it was interrupted."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import muap_fast
from muap_fast.artifacts import checkpoint
from muap_fast.artifacts.run_directory import lock_run_directory
from muap_fast.errors import ArtifactError, ConfigError, OutputError
from muap_fast.training.run_plan import plan_run
from tests.support import tiny
from tests.support.run_comparison import assert_runs_identical
from tests.support.training_processes import SELF_SIGNALING_SCRIPT, wait_for_steps

# A checkpoint follows every step, so that some kills interrupt the writing of one.
OVERRIDES = {"backbone_dropout": 0.2, "missing": "auto", "missing_rate": None, "epochs": 10, "checkpoint_seconds": 0}
TOTAL_STEPS = 40
KILL_COUNT = int(os.environ.get("MUAP_TEST_KILLS", "3"))


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | OVERRIDES


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_backbone, tiny_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    return muap_fast.train(**tiny.SETTINGS | OVERRIDES, data=tiny_data, backbone=tiny_backbone, output=output)


# The script waits on stdin after training, so that it cannot exit before a slow test kills it.
WAITING_SCRIPT = "import sys; from muap_fast.cli.main import main; main(['train', *sys.argv[1:]]); sys.stdin.read()"


def start_training_process(settings, script=WAITING_SCRIPT):
    command = [sys.executable, "-c", script, *tiny.to_flags(settings)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_resume_after_sigkill_is_bit_identical(settings, uninterrupted_run, seed):
    rng = random.Random(seed)
    # Seeds 0 and 1 kill the process before the first checkpoint and after the last.
    step_count = {0: 0, 1: TOTAL_STEPS}.get(seed, rng.randrange(1, TOTAL_STEPS))
    with start_training_process(settings) as process:
        wait_for_steps(process, settings["output"], step_count)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_runs_identical(muap_fast.train(output=settings["output"], resume=True), uninterrupted_run)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_writes_checkpoint(settings, uninterrupted_run, signal_number):
    with start_training_process(
        settings | {"checkpoint_seconds": 999}, SELF_SIGNALING_SCRIPT.format(signal_number=int(signal_number))
    ) as process:
        message = process.stderr.read()
    step = checkpoint.load_checkpoint(settings["output"] / "checkpoint.safetensors").step
    assert process.returncode == 128 + signal_number and "Traceback" not in message
    assert f"Stopped after step {step}" in message
    assert step == 6 == len(tiny.read_log(settings["output"]))
    assert_runs_identical(muap_fast.train(**settings, resume=True), uninterrupted_run)


def test_max_steps_writes_usable_and_resumable_run(settings, uninterrupted_run, device):
    for max_steps in (0, 3, 8, 17):
        run = muap_fast.train(**settings, max_steps=max_steps, resume=True)
        assert (run.metrics["steps"], run.metrics["total_steps"]) == (max_steps, TOTAL_STEPS)
        assert len(muap_fast.load(run).predict(texts=["one"])) == 1
    assert_runs_identical(muap_fast.train(output=settings["output"], resume=True), uninterrupted_run)


def test_full_disk_keeps_previous_checkpoint(settings, uninterrupted_run, monkeypatch):
    muap_fast.train(**settings, max_steps=5)

    def fail_with_full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", fail_with_full_disk)
        with pytest.raises(OutputError, match="No space left"):
            muap_fast.train(**settings, resume=True)
    assert checkpoint.load_checkpoint(settings["output"] / "checkpoint.safetensors").step == 5
    assert_runs_identical(muap_fast.train(**settings, resume=True), uninterrupted_run)


def test_resume_rejects_changed_inputs_and_accepts_moved_files(settings, uninterrupted_run, tmp_path):
    run = muap_fast.train(**settings, max_steps=5)
    before = {path.name: path.read_bytes() for path in run.folder.iterdir() if path.is_file()}
    moved = {name: shutil.copytree(settings[name], tmp_path / name) for name in ("data", "backbone")}
    edited = shutil.copytree(settings["data"], tmp_path / "edited")
    (edited / "train.csv").write_text((edited / "train.csv").read_text().replace("ten", "nine", 1))
    swapped = shutil.copytree(settings["data"], tmp_path / "swapped")
    assert (swapped / "train0.png").stat().st_size == (swapped / "train1.png").stat().st_size
    shutil.copy(swapped / "train1.png", swapped / "train0.png")
    cased = shutil.copytree(settings["backbone"], tmp_path / "cased") / "tokenizer_config.json"
    cased.write_text(cased.read_text().replace('"do_lower_case": true', '"do_lower_case": false'))
    for overrides, error_class, message in [
        ({"lr": 0.5, "seed": 3}, ConfigError, r"lr is 0\.5, and was 0\.01; seed is 3, and was 0"),
        ({"data": edited}, ArtifactError, "the data set changed"),
        ({"data": swapped}, ArtifactError, "the data set changed"),
        ({"backbone": cased.parent}, ArtifactError, "the tokenizer changed"),
        ({"backbone": tiny.write_backbone(tmp_path / "other", seed=1)}, ArtifactError, "the backbone changed"),
    ]:
        with pytest.raises(error_class, match=message):
            muap_fast.train(**settings | overrides, resume=True)
    assert {name: (run.folder / name).read_bytes() for name in before} == before
    assert muap_fast.train(**settings | moved, resume=True).metrics["test"] == uninterrupted_run.metrics["test"]


@pytest.mark.parametrize(("overrides", "expected_budget"), [({}, 77), ({"row_budget": 90}, 90)])
def test_resume_keeps_checkpoint_token_budget_unless_overridden(settings, overrides, expected_budget):
    path = muap_fast.train(**settings, max_steps=1, baselines=False).folder / "checkpoint.safetensors"
    stored = checkpoint.load_checkpoint(path)
    replace(stored, plan=stored.plan | {"row_budget": 77}).save(path)
    muap_fast.train(output=settings["output"], resume=True, max_steps=2, **overrides)
    assert checkpoint.load_checkpoint(path).plan["row_budget"] == expected_budget


def test_locked_run_directory_is_rejected(settings):
    with lock_run_directory(plan_run(settings)), pytest.raises(OutputError, match="another process"):
        muap_fast.train(**settings, resume=True)


def test_corrupt_or_newer_checkpoint_is_rejected(settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        path = muap_fast.train(**settings, max_steps=1).folder / "checkpoint.safetensors"
    with pytest.raises(ArtifactError, match=r"has format 99.*upgrade"):
        muap_fast.train(**settings, resume=True)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ArtifactError, match="can't read the checkpoint"):
        muap_fast.train(**settings, resume=True)


def test_resume_without_checkpoint_keeps_adapter(settings):
    directory = muap_fast.train(**settings, max_steps=2).folder
    (directory / "checkpoint.safetensors").unlink()
    adapter_bytes = (directory / "adapter.safetensors").read_bytes()
    with pytest.raises(ArtifactError, match="no checkpoint"):
        muap_fast.train(**settings, resume=True)
    assert (directory / "adapter.safetensors").read_bytes() == adapter_bytes


def test_bare_resume_without_a_stored_run_does_not_train_the_demo(tmp_path):
    with pytest.raises(ConfigError, match=r"has no run to resume.*repeat its whole command"):
        muap_fast.train(output=tmp_path / "run", resume=True, max_steps=1)
    assert not (tmp_path / "run").exists()
    assert muap_fast.train(output=tmp_path / "run", resume=True, max_steps=1, fusion="head").metrics["steps"] == 1
