"""The store under corruption, interruption, concurrency and a full disk."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from muap_fast.cache import store
from muap_fast.cache.directory import DATA_FILE, DIGEST_STORE, clear_stores, list_stores
from muap_fast.cli.main import main
from muap_fast.errors import CacheError
from tests.support.data_builders import (
    EMBEDDING_BYTES,
    FakeEmbedder,
    gather_hidden_states,
    load_and_count,
    load_test_dataset,
    make_token_source,
    write_dataset_directory,
    write_file,
)


def overwrite_bytes(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def test_zeroed_entries_are_embedded_again_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "CHECKSUM_CHUNK_BYTES", 2 * EMBEDDING_BYTES)
    load_test_dataset(write_dataset_directory(tmp_path))
    overwrite_bytes(list_stores()[0].directory / DATA_FILE, 3 * EMBEDDING_BYTES, bytes(2 * EMBEDDING_BYTES))
    assert [load_and_count(tmp_path) for _ in range(2)] == [(2, list(range(6))), (0, list(range(6)))]
    assert capsys.readouterr().err.count("embedded again: 2 entries") == 1


@pytest.mark.parametrize("file_name", [DATA_FILE, "index"])
@pytest.mark.parametrize("is_digest_store", [False, True])
def test_file_corruption_changes_no_embedding_or_digest(tmp_path, cache_directory, file_name, is_digest_store):
    def load_embeddings_and_fingerprint():
        train = load_test_dataset(tmp_path)[0].splits["train"]
        hidden_states = gather_hidden_states(make_token_source(train), np.arange(6), np.zeros(6, bool))
        return hidden_states.tolist(), train.fingerprint

    write_dataset_directory(tmp_path)
    expected = load_embeddings_and_fingerprint()
    rng = np.random.default_rng(0)
    path = (cache_directory / "images" / DIGEST_STORE if is_digest_store else list_stores()[0].directory) / file_name
    for trial in range(30):
        size = int(rng.integers(1, 40))
        overwrite_bytes(path, int(rng.integers(path.stat().st_size)), rng.bytes(size) if trial % 2 else bytes(size))
        assert load_embeddings_and_fingerprint() == expected


def test_truncated_data_file_is_filled_again(tmp_path):
    load_test_dataset(write_dataset_directory(tmp_path))
    os.truncate(list_stores()[0].directory / DATA_FILE, 2 * EMBEDDING_BYTES + 5)
    assert load_and_count(tmp_path) == (4, list(range(6)))


@pytest.mark.usefixtures("prefetch_mode")
def test_interrupted_fill_resumes_without_leftover_data(tmp_path, monkeypatch):
    write_dataset_directory(tmp_path, 100)
    load_test_dataset(tmp_path, FakeEmbedder("for the digests"))
    shutil.rmtree(list_stores()[0].directory)
    append = store._append_bytes
    calls = count(1)

    def interrupt_second_index_write(file, content):
        if next(calls) == 4:
            append(file, content[:7])
            raise KeyboardInterrupt
        append(file, content)

    monkeypatch.setattr(store, "_append_bytes", interrupt_second_index_write)
    with pytest.raises(KeyboardInterrupt):
        load_test_dataset(tmp_path)
    assert load_and_count(tmp_path) == (36, list(range(100)))
    assert (list_stores()[0].directory / DATA_FILE).stat().st_size == 100 * EMBEDDING_BYTES


KILLED_SCRIPT = """
import itertools, os, signal, sys
from muap_fast.cache import store
from tests.support.data_builders import load_test_dataset
append_bytes = store._append_bytes
appends = itertools.count(1)

def kill_after_third_append(file, content):
    # This one appends the second batch's data, while the lock is held and the index lacks its records.
    append_bytes(file, content)
    is_embedding_store = not file.name.split("/")[-2].startswith("muap-")
    if is_embedding_store and next(appends) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

store._append_bytes = kill_after_third_append
load_test_dataset(sys.argv[1])
"""


def test_killed_fill_resumes_with_correct_embeddings(tmp_path):
    command = [sys.executable, "-c", KILLED_SCRIPT, write_dataset_directory(tmp_path, 100)]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=120, check=False)
    data_path = list_stores()[0].directory / DATA_FILE
    assert (killed.returncode, data_path.stat().st_size) == (-signal.SIGKILL, 100 * EMBEDDING_BYTES)
    assert load_and_count(tmp_path) == (36, list(range(100)))
    assert data_path.stat().st_size == 100 * EMBEDDING_BYTES


@pytest.mark.usefixtures("prefetch_mode")
def test_embedding_overlaps_with_disk_writes(tmp_path, monkeypatch):
    second_batch = threading.Event()

    class SignalingEmbedder(FakeEmbedder):
        def __call__(self, pixels):
            hidden_states = super().__call__(pixels)
            if self.image_count > 64:
                second_batch.set()
            return hidden_states

    load_test_dataset(write_dataset_directory(tmp_path, 70), FakeEmbedder("for the digests"))
    append = store._append_bytes

    def append_after_second_batch(file, content):
        assert second_batch.wait(60), "the fill waits for the disk"
        append(file, content)

    monkeypatch.setattr(store, "_append_bytes", append_after_second_batch)
    assert load_and_count(tmp_path, SignalingEmbedder()) == (70, list(range(70)))


@pytest.mark.usefixtures("prefetch_mode")
def test_concurrent_fills_store_every_image_once(tmp_path):
    write_dataset_directory(tmp_path, 200)
    with ThreadPoolExecutor(3) as pool:
        assert [red_levels for _, red_levels in pool.map(load_and_count, [tmp_path] * 3)] == [list(range(200))] * 3
    assert (list_stores()[0].directory / DATA_FILE).stat().st_size == 200 * EMBEDDING_BYTES


def test_clearing_the_cache_does_not_affect_running_fill(tmp_path):
    class CacheClearingEmbedder(FakeEmbedder):
        def __call__(self, pixels):
            clear_stores()
            return super().__call__(pixels)

    assert load_and_count(write_dataset_directory(tmp_path, 70), CacheClearingEmbedder()) == (70, list(range(70)))


def test_free_space_is_checked_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6 * EMBEDDING_BYTES - 1))
    monkeypatch.setattr(store, "MAX_MEMORY_BYTES", 6 * EMBEDDING_BYTES - 1)
    embedder = FakeEmbedder()
    with pytest.raises(CacheError, match=r"needs up to.*--no-cache"):
        load_test_dataset(write_dataset_directory(tmp_path), embedder)
    assert embedder.image_count == 0


@pytest.mark.parametrize("failing_call", range(1, 7))
def test_full_disk_changes_no_embedding_and_leaves_valid_store(tmp_path, monkeypatch, failing_call):
    write_dataset_directory(tmp_path, 100)
    append = store._append_bytes
    calls = count(1)

    def append_until_full(file, content):
        if next(calls) >= failing_call:
            append(file, content.reshape(-1)[:7])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(file, content)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_append_bytes", append_until_full)
        assert load_and_count(tmp_path) == (100, list(range(100)))
    assert load_and_count(tmp_path)[1] == list(range(100))
    assert (list_stores()[0].directory / DATA_FILE).stat().st_size == 100 * EMBEDDING_BYTES


def test_invalid_cache_path_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(write_file(tmp_path / "a file", "")))
    with pytest.raises(CacheError, match="can't write the image cache"):
        load_test_dataset(write_dataset_directory(tmp_path))


def test_cache_command_lists_and_clears_only_its_stores(tmp_path, cache_directory, capsys):
    def run_cache_command(*arguments):
        main(["cache", *arguments])
        return capsys.readouterr().out

    load_test_dataset(write_dataset_directory(tmp_path))
    unrelated_file = write_file(cache_directory / "images/holiday/index", "mine")
    assert "6 images" in run_cache_command()
    assert "freed" in run_cache_command("--clear")
    assert [path.name for path in (cache_directory / "images").iterdir()] == ["holiday"]
    assert "empty" in run_cache_command()
    assert unrelated_file.read_text() == "mine"
