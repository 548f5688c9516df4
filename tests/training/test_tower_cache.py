"""The tower cache's disk space is planned before it is filled, and a run doesn't depend on having it."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich import filesize
from safetensors.torch import load_file

import muap_fast
from muap_fast.cache import store
from muap_fast.cache.directory import list_stores
from muap_fast.embedding import make_samples, retention, stores
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.embedding.retention import RetainedEmbeddings
from tests.support import tiny
from tests.support.permissions import make_read_only, read_files

STEP_COUNT = 4


@pytest.fixture
def settings(tiny_settings, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))
    return tiny_settings | {"backbone": tiny_siglip, "max_steps": STEP_COUNT}


def get_stored_bytes(content=""):
    """Returns the size of the data and the indexes of the tower stores whose description has `content`."""
    stores = [
        summary
        for summary in list_stores()
        if content in summary.settings.get("holds", "") and "holds" in summary.settings
    ]
    return sum((summary.directory / name).stat().st_size for summary in stores for name in ("rows", "index"))


def set_free_bytes(monkeypatch, capacity):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=max(0, capacity - get_stored_bytes())))


def assert_same_run(directory, expected_directory):
    losses, expected_losses = (
        [line["loss"] for line in tiny.read_log(path) if "loss" in line] for path in (directory, expected_directory)
    )
    assert len(losses) == STEP_COUNT and losses == pytest.approx(expected_losses, rel=1e-5)
    tensors, expected_tensors = (load_file(path / "adapter.safetensors") for path in (directory, expected_directory))
    torch.testing.assert_close(tensors, expected_tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["muap", "probe"])
def test_total_size_is_logged_once_before_any_write(settings, towers, tmp_path, monkeypatch, method):
    messages = []
    monkeypatch.setattr(
        make_samples, "logger", SimpleNamespace(info=lambda message: messages.append((message, get_stored_bytes())))
    )
    for name in ("cold", "warm"):
        muap_fast.train(**settings | {"backbone": towers, "method": method, "output": tmp_path / name})
    ((message, bytes_already_stored),) = messages
    assert bytes_already_stored == 0
    assert re.search("needs (.*) more", message)[1] == filesize.decimal(get_stored_bytes())


@pytest.mark.parametrize("capacity_fraction", [0.0, 0.5, 1.0])
def test_a_run_without_space_has_the_same_results(settings, tmp_path, monkeypatch, capsys, capacity_fraction):
    expected = muap_fast.train(**settings)
    capacity = int(capacity_fraction * get_stored_bytes())
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "small cache"))
    set_free_bytes(monkeypatch, capacity)
    run = muap_fast.train(**settings | {"output": tmp_path / "without space"})
    assert "Continuing without it" in capsys.readouterr().err
    assert get_stored_bytes("layers") == 0 and (get_stored_bytes("features") > 0) == (capacity > 0)
    assert_same_run(run.folder, expected.folder)


def test_a_run_continues_if_the_space_disappears_after_the_plan(settings, tmp_path, monkeypatch, capsys):
    def take_space_after_announcement(message):
        set_free_bytes(monkeypatch, 0)
        monkeypatch.setattr(store, "MAX_MEMORY_BYTES", 0)
        messages.append(message)

    expected, messages = muap_fast.train(**settings), []
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "small cache"))
    monkeypatch.setattr(make_samples, "logger", SimpleNamespace(info=take_space_after_announcement))
    run = muap_fast.train(**settings | {"output": tmp_path / "without space"})
    assert len(messages) == 2 and "Continuing without the tower cache" in messages[1] and get_stored_bytes() == 0
    assert_same_run(run.folder, expected.folder)


READ_ONLY_SCRIPT = """
import sys
from tests.support.permissions import drop_capabilities

drop_capabilities()
from muap_fast.cli.main import main
from muap_fast.engine import executor
executor.compute_prefix_outputs = None  # Any use of the layers below the prompts fails.
main(sys.argv[1:])
"""


def test_a_warm_read_only_cache_serves_a_run(settings, tmp_path):
    expected = muap_fast.train(**settings)
    make_read_only(tmp_path / "cache")
    files_before, flags = read_files(tmp_path / "cache"), tiny.to_flags(settings | {"output": tmp_path / "read-only"})
    subprocess.run([sys.executable, "-c", READ_ONLY_SCRIPT, "train", *flags], timeout=300, check=True)
    assert read_files(tmp_path / "cache") == files_before
    assert_same_run(tmp_path / "read-only", expected.folder)


@pytest.fixture
def decoded_sources(monkeypatch):
    """Records each image that is decoded for the model."""
    sources = []
    decode_batch = ImageEmbedding._decode_batch

    def record_and_decode(embedding, batch_sources):
        sources.extend(batch_sources)
        return decode_batch(embedding, batch_sources)

    monkeypatch.setattr(ImageEmbedding, "_decode_batch", record_and_decode)
    return sources


@pytest.mark.parametrize(("spare_gib", "expected_gib"), [(64, 20), (30, 15), (10, -5)])
def test_gpu_retention_leaves_memory_for_the_hidden_states(monkeypatch, spare_gib, expected_gib):
    monkeypatch.setattr(retention, "get_spare_device_bytes", lambda _: spare_gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    assert retention.get_retention_budget(torch.device("cuda"), embedding_bytes=10 * 2**30) == expected_gib * 2**30


def test_retention_stops_when_the_device_has_no_spare_memory(monkeypatch):
    monkeypatch.setattr(retention, "get_spare_device_bytes", lambda _: -1)
    retained = RetainedEmbeddings(max_bytes=2**20)
    retained.add_entries(np.array([0]), np.array([1]), torch.zeros(1, 1))
    assert not retained.pop_entries(np.array([0]))


@pytest.mark.parametrize("changes", [{"method": "muap"}, {"method": "probe"}, {"method": "probe", "cache": False}])
def test_a_cold_run_decodes_each_image_once(settings, decoded_sources, changes):
    muap_fast.train(**settings | changes)
    assert set(Counter(decoded_sources).values()) == {1}


def test_images_beyond_the_retention_budget_are_decoded_again(settings, tmp_path, monkeypatch, decoded_sources):
    expected = muap_fast.train(**settings)
    image_count = len(decoded_sources)
    decoded_sources.clear()
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "other cache"))
    add_entries = RetainedEmbeddings.add_entries

    def add_first_entries(retained, entry_indices, token_counts, hidden_states):
        add_entries(retained, entry_indices[:5], token_counts[:5], hidden_states[: token_counts[:5].sum()])

    monkeypatch.setattr(RetainedEmbeddings, "add_entries", add_first_entries)
    run = muap_fast.train(**settings | {"output": tmp_path / "partly retained"})
    assert image_count < len(decoded_sources) < 2 * image_count
    assert_same_run(run.folder, expected.folder)


def test_retention_stops_at_its_budget_and_serves_an_entry_once():
    retained = RetainedEmbeddings(max_bytes=5 * 4)
    retained.add_entries(np.array([7, 2]), np.array([1, 2]), torch.tensor([[1.0], [2.0], [3.0]]))
    retained.add_entries(np.array([4]), np.array([3]), torch.zeros(3, 1))
    assert {entry: states.tolist() for entry, states in retained.pop_entries(np.array([2, 4])).items()} == {
        2: [[2.0], [3.0]]
    }
    assert list(retained.pop_entries(np.array([2, 7]))) == [7]


@pytest.mark.usefixtures("device")
def test_computed_entries_stay_on_the_device_and_equal_the_stored_ones(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "get_spare_device_bytes", lambda _: 2**30)
    fetch_embeddings = stores.MappedStore.fetch_embeddings

    def fetch_only_features(mapped_store, entry_indices):
        assert mapped_store.token_counts.max() == 1, "hidden states were read back from the cache"
        return fetch_embeddings(mapped_store, entry_indices)

    with monkeypatch.context() as patch:
        patch.setattr(stores.MappedStore, "fetch_embeddings", fetch_only_features)
        cold = muap_fast.train(**settings)
    warm = muap_fast.train(**settings | {"output": tmp_path / "warm"})
    assert_same_run(warm.folder, cold.folder)


def test_device_store_merges_computed_and_stored_entries(settings, tmp_path, monkeypatch):
    expected = muap_fast.train(**settings | {"missing_rate": 0.1})
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(stores, "get_spare_device_bytes", lambda _: 2**30)
    muap_fast.train(**settings | {"missing_rate": 0.9, "output": tmp_path / "partial fill"})
    run = muap_fast.train(**settings | {"missing_rate": 0.1, "output": tmp_path / "merged"})
    assert_same_run(run.folder, expected.folder)
