"""Reads this process's rank from the launcher's environment variables. This module does not import torch."""

import os
import re
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from muap_fast.errors import DeviceError


class LauncherVariables(NamedTuple):
    """The names of the environment variables that a launcher sets."""

    rank: str
    world_size: str
    local_rank: str
    local_world_size: str | None  # None for srun, which lists the task counts of all nodes
    job_id: tuple[str, ...] = ()


# The first launcher that is detected applies, since torchrun may run under mpirun, and mpirun under srun.
LAUNCHER_VARIABLES = {
    "torch": LauncherVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": LauncherVariables(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        job_id=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    "MVAPICH": LauncherVariables(
        "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
    ),
    "MPICH": LauncherVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # SLURM_NTASKS cannot serve as the world size, because the single process of a batch script has it too.
    "srun": LauncherVariables(
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None, job_id=("SLURM_JOB_ID", "SLURM_STEP_ID")
    ),
}
DEFAULT_PORTS = range(20_000, 30_000)  # below Linux's ephemeral ports


@dataclass(frozen=True)
class LaunchEnvironment:
    launcher: str | None = None  # a key of `LAUNCHER_VARIABLES`
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_world_size: int = 1

    @property
    def job_id(self) -> str:
        """An id that all ranks share. It is unique if the launcher identifies its jobs, and otherwise empty."""
        if self.launcher is None:
            return ""
        return "/".join(os.environ.get(name, "") for name in LAUNCHER_VARIABLES[self.launcher].job_id)

    def count_rank_cores(self) -> int:
        """Returns this rank's share of the machine's cores."""
        affinity_count = len(os.sched_getaffinity(0))
        shared_count = affinity_count
        if self.launcher not in (None, "torch"):
            # srun and mpirun may already have restricted the affinity to this rank's share.
            shared_count = os.cpu_count() or affinity_count
        return max(1, min(affinity_count, shared_count // max(1, self.local_world_size)))

    def get_master_address(self) -> tuple[str, int]:
        """Returns rank 0's host and port. They are inferred unless MASTER_ADDR and MASTER_PORT are set."""
        default_port = DEFAULT_PORTS[zlib.crc32(self.job_id.encode()) % len(DEFAULT_PORTS)]
        port = _read_int_variable("MASTER_PORT", default_port)
        if host := os.environ.get("MASTER_ADDR"):
            return host, port
        if self.local_world_size == self.world_size:
            return "127.0.0.1", port
        node_list = os.environ.get("SLURM_STEP_NODELIST")
        if self.launcher == "srun" and node_list:
            return _parse_first_slurm_host(node_list), port
        raise DeviceError(
            f"{self.launcher} started ranks on several machines, and doesn't provide rank 0's address: give every rank "
            "MASTER_ADDR, as with `mpirun -x MASTER_ADDR=$(hostname)` or a line in .deepspeed_env"
        )


def _read_int_variable(name: str, default: int) -> int:
    value = os.environ.get(name) or str(default)
    if not re.fullmatch(r"-?[0-9]{1,9}", value):
        raise DeviceError(f"the environment variable {name} must be an integer, not {value[:40]!r}")
    return int(value)


def _parse_first_slurm_host(node_list: str) -> str:
    """Returns "gpu03" for the `node_list` "gpu[03-04,07],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _count_local_slurm_tasks() -> int:
    """Returns the task count of this node. SLURM encodes the counts 4, 4 and 2 of three nodes as "4(x2),2"."""
    encoded_counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    task_counts = []
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", encoded_counts):
        task_counts += [int(task_count)] * int(node_count or 1)
    node_index = _read_int_variable("SLURM_NODEID", 0)
    return task_counts[node_index] if node_index < len(task_counts) else 1


def _detect_launcher() -> str | None:
    for launcher, variables in LAUNCHER_VARIABLES.items():
        required_names = [variables.rank, variables.world_size]
        if launcher == "MPICH":  # srun can also set PMI_RANK and PMI_SIZE.
            required_names.append(variables.local_rank)
        if not all(os.environ.get(name) for name in required_names):
            continue
        if launcher == "srun" and "SLURM_PTY_PORT" in os.environ and os.isatty(0):
            # The command was typed into the shell of `srun -n 8 --pty bash`, whose other tasks do not run it.
            return None
        return launcher
    return None


def get_launch_environment() -> LaunchEnvironment:
    """Returns the current environment. WORLD_SIZE=1 selects a single process under any launcher."""
    if os.environ.get("WORLD_SIZE") == "1":
        return LaunchEnvironment(local_rank=_read_int_variable("LOCAL_RANK", 0))
    launcher = _detect_launcher()
    if launcher is None:
        return LaunchEnvironment()

    variables = LAUNCHER_VARIABLES[launcher]
    if variables.local_world_size is None:
        local_world_size = _count_local_slurm_tasks()
    else:  # DeepSpeed's launcher sets LOCAL_SIZE.
        local_world_size = _read_int_variable(variables.local_world_size, _read_int_variable("LOCAL_SIZE", 1))
    return LaunchEnvironment(
        launcher=launcher,
        rank=_read_int_variable(variables.rank, 0),
        world_size=_read_int_variable(variables.world_size, 1),
        local_rank=_read_int_variable(variables.local_rank, 0),
        local_world_size=local_world_size,
    )
