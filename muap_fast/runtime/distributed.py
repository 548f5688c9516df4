"""The process group of a job, and the communication between its ranks. Without a launcher, a job has one rank."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from muap_fast.config.base import format_flag
from muap_fast.errors import ConfigError, DeviceError, MuapError
from muap_fast.runtime.console import logger
from muap_fast.runtime.launch import LaunchEnvironment, get_launch_environment
from muap_fast.runtime.threads import ForkSafeLock

# A rank may wait this long while another fills its machine's cache. If a rank dies, the launcher ends the job sooner.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
SINGLE_PROCESS_HINT = "With WORLD_SIZE=1 each process trains independently."

_is_single_process = ContextVar("is_single_process", default=False)
# Serializes training runs, because a process has one default process group, and DeepSpeed has one global state.
_RUN_LOCK = ForkSafeLock()


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank. Every rank must call the methods that communicate, and in the same order."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def select_shard(self, token_counts: np.ndarray) -> np.ndarray:
        """Returns the sorted indices of this rank's samples, given every sample's `token_counts`.

        To balance the ranks' token counts, samples are assigned longest first, to the ranks in ascending and descending
        order alternately.
        """
        indices_by_length = np.argsort(-token_counts, kind="stable")
        round_indices, offsets = np.divmod(np.arange(len(token_counts)), self.world_size)
        assigned_ranks = np.where(round_indices % 2 == 0, offsets, self.world_size - 1 - offsets)
        return np.sort(indices_by_length[assigned_ranks == self.rank])

    def gather_objects[T](self, value: T) -> list[T]:
        """Returns every rank's `value`, in the order of the ranks."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def require_same_options(self, options: Mapping[str, Any]) -> None:
        """Raises `ConfigError` if the ranks' `options` differ in any setting but `output`.

        Only rank 0's options are used, so tasks that were meant as separate runs would silently become one run.
        """
        formatted_options = {name: str(value) for name, value in options.items() if name != "output"}
        main_options, *other_ranks_options = self.gather_objects(formatted_options)
        for rank_options in other_ranks_options:
            differing_names = [name for name, _ in main_options.items() ^ rank_options.items()]
            if differing_names:
                flag = format_flag(min(differing_names))
                raise ConfigError(f"the ranks of one job were given different {flag}. {SINGLE_PROCESS_HINT}")

    def run_on_main_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0 only. Every rank returns its result, or raises its `MuapError` or `OSError`."""
        if self.world_size == 1:
            return function()
        message: list[Any] = [None]
        if self.is_main:
            try:
                message = [function()]
            except (MuapError, OSError) as error:
                message = [error]
        dist.broadcast_object_list(message)
        (result,) = message
        if isinstance(result, Exception):
            raise result
        return result


def get_distributed_context() -> DistributedContext:
    if _is_single_process.get() or not dist.is_initialized():
        return DistributedContext()
    return DistributedContext(dist.get_rank(), dist.get_world_size())


@contextmanager
def run_as_single_process() -> Iterator[None]:
    """Makes `get_distributed_context` ignore the process group, for work in which the other ranks do not take part."""
    reset_token = _is_single_process.set(True)
    try:
        yield
    finally:
        _is_single_process.reset(reset_token)


def get_local_gpu_index(launch: LaunchEnvironment, visible_gpu_count: int) -> int:
    if visible_gpu_count == 1:  # Under `srun --gpus-per-task=1`, each rank sees only its GPU.
        return 0
    if launch.local_rank >= visible_gpu_count:
        raise DeviceError(
            f"this machine has {visible_gpu_count} GPUs for {launch.local_world_size} ranks: start one rank per GPU"
        )
    return launch.local_rank


def select_gpu() -> torch.device:
    """Makes the GPU of LOCAL_RANK current if that variable is set, and returns the current GPU."""
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(get_local_gpu_index(get_launch_environment(), torch.cuda.device_count()))
    return torch.device("cuda", torch.cuda.current_device())


def _connect_to_store(launch: LaunchEnvironment) -> dist.Store:
    """Waits until all ranks have connected to a store that rank 0 hosts."""
    host, port = launch.get_master_address()
    logger.info(f"Waiting for {launch.launcher}'s {launch.world_size} ranks at {host}:{port}")
    try:
        store = dist.TCPStore(host, port, launch.world_size, is_master=launch.rank == 0, timeout=RENDEZVOUS_TIMEOUT)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DeviceError(
            f"the rendezvous of {launch.world_size} ranks at {host}:{port} failed: {cause}. Set MASTER_ADDR and "
            f"MASTER_PORT to use another address. {SINGLE_PROCESS_HINT}"
        ) from error
    store.set_timeout(COLLECTIVE_TIMEOUT)
    # The prefix prevents a rank that reaches another job's port from joining that job.
    return dist.PrefixStore(launch.job_id, store)


def _limit_threads_to_rank_cores(launch: LaunchEnvironment) -> None:
    """By default, each rank on a machine would start one thread for every core. OMP_NUM_THREADS takes precedence."""
    if "OMP_NUM_THREADS" not in os.environ:
        core_fraction = launch.count_rank_cores() / len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, int(torch.get_num_threads() * core_fraction)))


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def initialize_process_group() -> DistributedContext:
    """Creates the default process group unless it exists. With one, DeepSpeed needs neither its launcher nor MPI."""
    if dist.is_initialized():
        return get_distributed_context()
    launch = get_launch_environment()
    if torch.cuda.is_available():
        if launch.world_size > 1:
            torch.cuda.set_device(get_local_gpu_index(launch, torch.cuda.device_count()))
        # Without `device_id`, NCCL ignores the current device and uses LOCAL_RANK, or the rank modulo the GPU count.
        create_group = partial(dist.init_process_group, "nccl", device_id=select_gpu())
    else:
        create_group = partial(dist.init_process_group, "gloo")

    if launch.world_size > 1:
        store = None if launch.launcher == "torch" else _connect_to_store(launch)
        create_group(timeout=COLLECTIVE_TIMEOUT, store=store, rank=launch.rank, world_size=launch.world_size)
        _limit_threads_to_rank_cores(launch)
    elif launch.launcher is None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise DeviceError(f"WORLD_SIZE is set, but RANK is not: use a launcher. {SINGLE_PROCESS_HINT}")
    else:
        create_group(store=dist.HashStore(), rank=0, world_size=1)
        # With several ranks this is not registered, because it could wait for a rank that has died.
        atexit.register(_destroy_process_group)
    return get_distributed_context()


@contextmanager
def open_process_group() -> Iterator[DistributedContext]:
    """Provides the process group for one training run. Runs on other threads wait until this one ends.

    On exit it destroys a single-rank group that it created. A launcher's ranks keep their group, because destroying it
    could wait for a dead rank, and a second rendezvous is not safe.
    """
    with _RUN_LOCK:
        had_group = dist.is_initialized()
        original_excepthook = sys.excepthook  # torch wraps the hook so that it prints the rank.
        distributed = initialize_process_group()
        try:
            yield distributed
        finally:
            if not had_group and distributed.world_size == 1:
                _destroy_process_group()
                atexit.unregister(_destroy_process_group)
                sys.excepthook = original_excepthook
