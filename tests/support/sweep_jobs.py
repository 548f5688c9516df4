"""Jobs that a spawned sweep worker can import, and a pool that needs no worker."""

import os
import signal

from muap_fast.errors import DataError


class InProcessPool:
    """Replaces `WorkerPool`, and saves the seconds that a worker takes to start."""

    def __init__(self, *_pool_arguments):
        from muap_fast.training.resource_cache import ResourceCache

        self.resource_cache = ResourceCache()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def run_jobs(self, jobs, on_start):
        for index, job in enumerate(jobs):
            on_start(index)
            yield index, job(self.resource_cache)


def get_worker_identity(resource_cache):
    return os.getpid(), id(resource_cache), os.environ["CUDA_VISIBLE_DEVICES"]


def raise_input_error(resource_cache):
    raise DataError("bad input")


def raise_runtime_error(resource_cache):
    raise RuntimeError("device lost")


def kill_worker(resource_cache):
    os.kill(os.getpid(), signal.SIGKILL)
