"""Fixtures for the tests of data, cache and embedding, whose conftest.py files import them."""

import pytest

from muap_fast.embedding.image_embedding import PREFETCH_DEPTH_BY_DEVICE


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Gives each test an empty cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MUAP_CACHE", str(directory))
    return directory


@pytest.fixture(params=["sequential", "prefetching"])
def prefetch_mode(request, monkeypatch):
    """A CPU alternates between decoding and embedding. The second mode makes it decode ahead, as a GPU does."""
    if request.param == "prefetching":
        monkeypatch.setitem(PREFETCH_DEPTH_BY_DEVICE, "cpu", PREFETCH_DEPTH_BY_DEVICE["cuda"])
