"""Training on several CPU ranks, which communicate over loopback."""

import base64
import json
import os
import signal
import socket
from contextlib import suppress
from itertools import count
from unittest import mock

import psutil
import pytest
import torch

import muap_fast
from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.runtime.launch import get_launch_environment
from tests.support.launcher_variables import BATCH_SCRIPT_VARIABLES, make_mpirun_variables, make_srun_variables
from tests.support.run_comparison import assert_matches_single_rank
from tests.support.training_processes import (
    SELF_SIGNALING_SCRIPT,
    build_two_rank_launcher,
    launch_training,
    make_rendezvous_flags,
    wait_for_steps,
    wait_for_success,
)

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU run in this process")
# The last batch of 29 samples has one sample, so one rank has none. The other splits do not divide evenly either.
OVERRIDES = {"batch_size": 7, "backbone_dropout": 0.1, "lr": 1e-3, "row_budget": 60}


def find_rank_processes(launcher):
    children = psutil.Process(launcher.pid).children(recursive=True)
    return [child for child in children if any(argument.startswith("--local_rank") for argument in child.cmdline())]


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | OVERRIDES


def test_two_ranks_resume_single_rank_checkpoint_and_match_single_rank(settings, tmp_path):
    muap_fast.train(**settings, max_steps=3)
    with launch_training(build_two_rank_launcher(), settings, "--resume", cache=tmp_path / "cold cache") as job:
        assert wait_for_success(job).count("Test accuracy") == 1
    assert_matches_single_rank(settings)


def test_two_nodes_with_separate_caches_match_single_rank(settings, tmp_path):
    world_info = base64.urlsafe_b64encode(json.dumps({"first": [0], "second": [0]}).encode()).decode()
    launcher = [
        "deepspeed.launcher.launch",
        "--world_info",
        world_info,
        *make_rendezvous_flags(),
    ]
    with (
        launch_training([*launcher, "--node_rank", "0"], settings, cache=tmp_path / "first") as first,
        launch_training([*launcher, "--node_rank", "1"], settings, cache=tmp_path / "second") as second,
    ):
        assert "2 ranks" in wait_for_success(first)
        assert "Test accuracy" not in wait_for_success(second)
    assert_matches_single_rank(settings)


def test_signal_to_one_rank_checkpoints_both_and_single_rank_resumes(settings, tmp_path):
    script = tmp_path / "signalled.py"
    script.write_text(SELF_SIGNALING_SCRIPT.format(signal_number=int(signal.SIGTERM)))
    with launch_training(build_two_rank_launcher(), settings, script=script) as job:
        output = job.communicate(timeout=120)[0]
    step = load_checkpoint(settings["output"] / "checkpoint.safetensors").step
    assert f"Stopped after step {step}" in output and "Traceback" not in output
    muap_fast.train(**settings, resume=True)
    assert_matches_single_rank(settings)


def test_job_exits_when_one_rank_is_killed(settings):
    with launch_training(build_two_rank_launcher(), settings | {"epochs": 10_000}) as job:
        wait_for_steps(job, settings["output"], 2)
        ranks = find_rank_processes(job)
        ranks[1].kill()
        job.communicate(timeout=120)
        assert job.returncode != 0
        assert psutil.wait_procs(ranks, timeout=30)[1] == []


def find_job_id_with_free_port(launcher):
    for job_id in count(os.getpid()):
        with mock.patch.dict(os.environ, launcher(0, job_id)), socket.socket() as server, suppress(OSError):
            server.bind(get_launch_environment().get_master_address())
            return job_id
    raise AssertionError


@pytest.mark.parametrize("launcher", [make_srun_variables, make_mpirun_variables])
def test_srun_and_mpirun_tasks_join_one_job(settings, launcher):
    job_id = find_job_id_with_free_port(launcher)
    with (
        launch_training([], settings, variables=launcher(0, job_id)) as first,
        launch_training([], settings, variables=launcher(1, job_id)) as second,
    ):
        assert ", 2 ranks" in wait_for_success(first)
        assert "Test accuracy" not in wait_for_success(second)
    assert_matches_single_rank(settings)


def test_single_process_in_slurm_allocation_uses_one_rank(settings):
    with launch_training([], settings | {"max_steps": 1}, variables=BATCH_SCRIPT_VARIABLES) as process:
        wait_for_success(process)
    assert json.loads((settings["output"] / "metrics.json").read_text())["ranks"] == 1


def test_ranks_checkpoint_and_stop_when_launcher_is_killed(settings):
    with launch_training(build_two_rank_launcher(), settings | {"epochs": 10_000}) as job:
        wait_for_steps(job, settings["output"], 2)
        job.terminate()
        output = job.communicate(timeout=120)[0]  # This returns once the ranks have also closed the pipe.
    assert f"Stopped after step {load_checkpoint(settings['output'] / 'checkpoint.safetensors').step}" in output
