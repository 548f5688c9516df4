"""The detection of launchers from the environment variables that they set."""

import os
import subprocess
import sys

import pytest

from muap_fast.errors import ConfigError, DeviceError
from muap_fast.runtime.distributed import DistributedContext, get_local_gpu_index
from muap_fast.runtime.launch import LaunchEnvironment, get_launch_environment
from tests.support.launcher_variables import BATCH_SCRIPT_VARIABLES, make_mpirun_variables, make_srun_variables

THREE_NODE_VARIABLES = {
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def detect_launch(monkeypatch):
    """Replaces all environment variables, and returns the resulting `LaunchEnvironment`."""

    def replace_environment(variables):
        monkeypatch.setattr(os, "environ", variables)
        return get_launch_environment()

    yield replace_environment
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, LaunchEnvironment()),
        (BATCH_SCRIPT_VARIABLES, LaunchEnvironment()),
        (make_srun_variables(1), LaunchEnvironment("srun", 1, 2, 1, 2)),
        (make_srun_variables(1) | THREE_NODE_VARIABLES, LaunchEnvironment("srun", 9, 10, 1, 2)),
        (
            make_srun_variables(1) | {"PMI_RANK": "1", "PMI_SIZE": "2", "WORLD_SIZE": "2"},
            LaunchEnvironment("srun", 1, 2, 1, 2),
        ),
        (make_srun_variables(1) | {"WORLD_SIZE": "1"}, LaunchEnvironment()),
        (make_srun_variables(0) | make_mpirun_variables(1), LaunchEnvironment("Open MPI", 1, 2, 1, 2)),
        (
            {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            LaunchEnvironment("MPICH", 3, 4, 1, 2),
        ),
        (
            make_srun_variables(1) | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"},
            LaunchEnvironment("torch", 5, 8, 1, 4),
        ),
        (
            {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"},
            LaunchEnvironment("torch", 5, 8, 1, 4),
        ),
    ],
)
def test_innermost_launcher_takes_precedence(detect_launch, variables, expected):
    assert detect_launch(variables) == expected


@pytest.mark.parametrize(("is_interactive", "world_size"), [(True, 1), (False, 2)])
def test_command_in_interactive_srun_shell_is_single_process(detect_launch, monkeypatch, is_interactive, world_size):
    monkeypatch.setattr(os, "isatty", lambda _: is_interactive)
    assert detect_launch(make_srun_variables(0) | {"SLURM_PTY_PORT": "1"}).world_size == world_size


@pytest.mark.parametrize(
    ("node_list", "expected_host"), [("gpu[03-04,07],x1", "gpu03"), ("a,b[1-2]", "a"), ("r[1,2]n[5-6]", "r1n5")]
)
def test_master_address_is_first_node_of_slurm_step(detect_launch, node_list, expected_host):
    launch = detect_launch(make_srun_variables(1) | THREE_NODE_VARIABLES | {"SLURM_STEP_NODELIST": node_list})
    host, _ = launch.get_master_address()
    assert host == expected_host


def test_default_port_depends_on_job_and_not_on_rank(detect_launch):
    address = detect_launch(make_srun_variables(0)).get_master_address()
    assert detect_launch(make_srun_variables(1)).get_master_address() == address
    assert detect_launch(make_srun_variables(0, job_id=8)).get_master_address() != address


def test_master_variables_override_inferred_address(detect_launch):
    launch = detect_launch(make_mpirun_variables(1) | {"MASTER_ADDR": "first", "MASTER_PORT": "1234"})
    assert launch.get_master_address() == ("first", 1234)


def test_multi_node_mpirun_requires_master_addr(detect_launch):
    with pytest.raises(DeviceError, match="MASTER_ADDR"):
        detect_launch(make_mpirun_variables(1) | {"OMPI_COMM_WORLD_SIZE": "4"}).get_master_address()


def test_non_integer_rank_is_rejected(detect_launch):
    with pytest.raises(DeviceError, match=r"RANK.*'first'"):
        detect_launch({"RANK": "first", "WORLD_SIZE": "2"})


def test_gpu_index_is_local_rank_unless_one_gpu_is_visible():
    launch = LaunchEnvironment("srun", 3, 4, 3, 4)
    assert get_local_gpu_index(launch, visible_gpu_count=4) == 3
    assert get_local_gpu_index(launch, visible_gpu_count=1) == 0
    with pytest.raises(DeviceError, match="2 GPUs for 4 ranks"):
        get_local_gpu_index(launch, visible_gpu_count=2)


@pytest.mark.parametrize(
    ("launcher", "affinity_count", "expected"), [("srun", 64, 16), ("srun", 8, 8), ("torch", 8, 2)]
)
def test_ranks_divide_machine_cores(monkeypatch, launcher, affinity_count, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_count))
    assert LaunchEnvironment(launcher, 3, 4, 3, 4).count_rank_cores() == expected


def test_ranks_with_different_options_are_rejected(monkeypatch):
    monkeypatch.setattr(DistributedContext, "gather_objects", lambda _, options: [options, {"seed": "0"}])
    distributed = DistributedContext(rank=0, world_size=2)
    distributed.require_same_options({"seed": 0, "output": "rank0"})
    with pytest.raises(ConfigError, match=r"--seed.*WORLD_SIZE=1"):
        distributed.require_same_options({"seed": 1})


BLOCKED_RANK_SCRIPT = """
import signal, sys
from muap_fast.training.monitoring import stopping
stopping.GRACE_SECONDS = 0
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with stopping.watch_launcher():
    print(flush=True)
    sys.stdin.read()
"""
LAUNCHER_SCRIPT = f"""
import subprocess, sys
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
other_rank = subprocess.Popen([sys.executable, "-c", "input()"], **pipes)
blocked_rank = subprocess.Popen([sys.executable, "-c", {BLOCKED_RANK_SCRIPT!r}], **pipes)
blocked_rank.stdout.readline()
other_rank.kill()
print(blocked_rank.wait(timeout=100))
"""


def test_rank_that_ignores_sigterm_is_killed_after_another_rank_dies(tmp_path):
    (tmp_path / "deepspeed").write_text(LAUNCHER_SCRIPT)
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    assert subprocess.check_output([sys.executable, tmp_path / "deepspeed"], env=environment) == b"-9\n"
