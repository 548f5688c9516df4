import torch

from muap_fast.sweep.runner import build_worker_environments
from muap_fast.sweep.workers import JobFailure, WorkerPool
from tests.support.sweep_jobs import get_worker_identity, kill_worker, raise_input_error, raise_runtime_error


def test_worker_persists_until_an_unexpected_error_then_is_replaced(tmp_path):
    jobs = [
        get_worker_identity,
        raise_input_error,
        get_worker_identity,
        raise_runtime_error,
        kill_worker,
        get_worker_identity,
    ]
    with WorkerPool([{"CUDA_VISIBLE_DEVICES": "5"}], tmp_path, []) as pool:
        first_identity, input_failure, second_identity, runtime_failure, kill_failure, third_identity = dict(
            pool.run_jobs(jobs, lambda index: None)
        ).values()
    assert first_identity == second_identity and input_failure == JobFailure("bad input")
    assert runtime_failure.cause == "RuntimeError: device lost" and "raise_runtime_error" in runtime_failure.traceback
    assert "was killed" in kill_failure.cause
    assert third_identity[0] != first_identity[0] and third_identity[2] == "5"


def test_visible_gpus_are_assigned_round_robin(monkeypatch):
    def get_gpu_ids(worker_count, job_count):
        return [
            environment["CUDA_VISIBLE_DEVICES"] for environment in build_worker_environments(worker_count, job_count)
        ]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,6")
    assert (get_gpu_ids(None, 9), get_gpu_ids(3, 9), get_gpu_ids(None, 1)) == (["3", "6"], ["3", "6", "3"], ["3"])
