"""Starts DeepSpeed. Every use of its private globals is in this file, and tests/test_private_apis.py checks each."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from muap_fast.runtime.overrides import restore_keys_on_exit

DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,  # DeepSpeed uses this only to count samples.
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0.0,  # The default is 1.
    "zero_optimization": {"stage": 0},
    "communication_data_type": "fp32",
    "timers": {"throughput": {"enabled": False}},  # The timer would synchronize with the device twice in each step.
}


@contextmanager
def _override_key(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    with restore_keys_on_exit(mapping, key):
        mapping[key] = value
        yield


@contextmanager
def _log_only_errors(logger_name: str) -> Iterator[None]:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


@contextmanager
def start_deepspeed_engine(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    """Yields a DeepSpeed engine for `module` and `optimizer`.

    DeepSpeed's globals are restored on exit, for the caller's use of DeepSpeed and for the next run's process group.
    """
    with ExitStack() as engine_scope:
        with ExitStack() as startup_scope:
            # The import is deferred because prediction does not need it. On a CPU it warns that there is no GPU.
            startup_scope.enter_context(_log_only_errors("DeepSpeed"))
            if sys.modules.keys().isdisjoint(("deepspeed", "mlflow")):
                # DeepSpeed's autotuner imports MLflow if it can, which is slow and starts MLflow's telemetry client.
                startup_scope.enter_context(_override_key(sys.modules, "mlflow", None))
            import deepspeed

            # None of its compiled operations is used, and on a CPU it would spend over a minute building one. Reading
            # this attribute runs compilers to probe them, so it is set through the module's dict.
            startup_scope.enter_context(_override_key(vars(deepspeed.ops), "__compatible_ops__", defaultdict(bool)))
            # DeepSpeed uses LOCAL_RANK as its GPU index, and requires that Open MPI's local rank is the same.
            gpu_index = str(torch.cuda.current_device() if torch.cuda.is_available() else 0)
            startup_scope.enter_context(_override_key(os.environ, "LOCAL_RANK", gpu_index))
            if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
                startup_scope.enter_context(_override_key(os.environ, "OMPI_COMM_WORLD_LOCAL_RANK", gpu_index))
            engine_scope.enter_context(restore_keys_on_exit(vars(deepspeed.comm.comm), "cdb"))
            # Otherwise DeepSpeed would copy the default process group and never free the copy.
            world_group = torch.distributed.group.WORLD
            engine_scope.enter_context(_override_key(vars(deepspeed.utils.groups), "_WORLD_GROUP", world_group))
            engine = deepspeed.initialize(model=module, optimizer=optimizer, config=dict(DEEPSPEED_CONFIG))[0]
            engine_scope.callback(engine.destroy)
        yield engine
