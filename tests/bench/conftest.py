import pytest
import torch

from bench.job import Job


@pytest.fixture(scope="session")
def bench_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


@pytest.fixture
def job(bench_directory, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # The published baseline has a convolution.
    return Job("tiny", bench_directory)
