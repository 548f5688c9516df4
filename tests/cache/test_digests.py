"""Which changes make an image file be read, or embedded, again."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from muap_fast.cache import digests, metadata, store
from muap_fast.cache.directory import DATA_FILE, list_stores
from muap_fast.config.images import ImageOptions
from muap_fast.errors import DataError
from muap_fast.modalities.image.dali import get_dali_version
from muap_fast.modalities.image.sources import compute_file_key
from tests.support.data_builders import (
    EMBEDDING_BYTES,
    FakeEmbedder,
    load_and_count,
    load_test_dataset,
    make_solid_image,
    write_dataset_directory,
    write_file,
)


def test_only_changed_image_is_decoded_again(tmp_path):
    write_dataset_directory(tmp_path, 3)
    path = write_file(tmp_path / "images/1.png", make_solid_image(1, format="BMP"))
    assert [load_and_count(tmp_path) for _ in range(2)] == [(3, [0, 1, 2]), (0, [0, 1, 2])]
    before = path.stat()
    write_file(path, make_solid_image(99, format="BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert load_and_count(tmp_path) == (1, [0, 99, 2])


def test_file_is_read_only_if_touched_and_embedded_only_if_new(tmp_path, monkeypatch):
    open_source = Mock(wraps=digests.open_source)
    monkeypatch.setattr(digests, "open_source", open_source)
    directory = write_dataset_directory(tmp_path / "a")
    assert [load_and_count(directory)[0] for _ in range(2)] == [6, 0]
    assert open_source.call_count == 6
    for path in directory.glob("images/*"):
        path.chmod(0o444)
    assert load_and_count(directory) == load_and_count(directory.rename(tmp_path / "b")) == (0, list(range(6)))
    table = {
        "image": [make_solid_image(5), make_solid_image(0), make_solid_image(5)],
        "text": list("xyz"),
        "label": list("aba"),
    }
    pq.write_table(pa.table(table), tmp_path / "copies.parquet")
    assert load_and_count(tmp_path / "copies.parquet") == (0, [5, 0, 5])
    assert (list_stores()[0].directory / DATA_FILE).stat().st_size == 6 * EMBEDDING_BYTES


def test_huge_non_image_file_is_not_read_to_its_end(tmp_path):
    os.truncate(write_file(write_dataset_directory(tmp_path) / "images/1.png", "a video"), 2**40)
    with pytest.raises(DataError, match="not in a known image format"):
        load_test_dataset(tmp_path)


def test_changed_settings_miss_the_cache(tmp_path):
    write_dataset_directory(tmp_path, 2)
    changes = [
        {},
        {"embedder": FakeEmbedder("other weights")},
        {"embedder": FakeEmbedder(dtype=torch.float16)},
        {"embedder": FakeEmbedder(dtype=torch.bfloat16)},
        {"image_options": ImageOptions(resize="aspect")},
    ]
    if get_dali_version():
        changes.append({"decoder": "dali"})
    assert [load_and_count(tmp_path, **change) for change in changes] == [(2, [0, 1])] * len(changes)


def test_thread_counts_equal_the_cores_of_this_rank(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    for variable, value in {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(variable, value)
    thread_counts = {}

    def create_pool(thread_count, name):
        thread_counts[name] = thread_count
        return ThreadPoolExecutor(thread_count, name)

    for module in (metadata, store):
        monkeypatch.setattr(module, "ThreadPoolExecutor", create_pool)
    image = str(write_file(tmp_path / "a.png", make_solid_image(1)))
    digests.load_image_digests([image], np.array([compute_file_key(image)], store.KEY_DTYPE), np.arange(1), cache=True)
    assert thread_counts == {"digest": 2, "checksum": 2}
