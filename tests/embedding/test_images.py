"""`prepare_images`: its stores, files that change or are broken, and agreement between ranks."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from muap_fast.cache import store
from muap_fast.cache.directory import list_stores
from muap_fast.config.images import ImageOptions
from muap_fast.embedding import stores
from muap_fast.embedding.images import DecodingStore
from muap_fast.errors import DataError
from tests.support.data_builders import (
    FakeEmbedder,
    gather_hidden_states,
    get_red_levels,
    load_and_count,
    load_test_dataset,
    make_solid_image,
    make_token_source,
    write_dataset_directory,
    write_file,
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("store_type", [stores.MappedStore, stores.DeviceStore, DecodingStore])
@pytest.mark.parametrize(("placeholder", "placeholder_token_count"), [("white", 17), ("drop", 1)])
def test_every_store_returns_embeddings_in_requested_order(
    tmp_path, monkeypatch, device, store_type, placeholder, placeholder_token_count
):
    monkeypatch.setattr(stores, "get_spare_device_bytes", lambda _: 2**30 if store_type is stores.DeviceStore else 0)
    monkeypatch.setattr(stores, "ENTRIES_PER_UPLOAD", 4)
    write_dataset_directory(tmp_path, size=lambda index: [(20, 20), (30, 20), (10, 100)][index % 3])
    embedder = FakeEmbedder(dtype=torch.bfloat16, device=device)
    options = ImageOptions(resize="aspect", placeholder=placeholder)
    train = load_test_dataset(tmp_path, embedder, options, cache=store_type is not DecodingStore)[0].splits["train"]
    source = make_token_source(train, train.take([5, 4, 3, 1]).image_indices)
    assert type(source.store) is store_type

    def embed_solid_image(color, height, width):
        pixels = torch.tensor(color, dtype=torch.uint8, device=device)[None, :, None, None]
        return embedder(pixels.expand(1, 3, height, width))[0]

    white = embed_solid_image([255] * 3, 32, 32)[:placeholder_token_count]
    expected = [
        embed_solid_image([1, 0, 0], 32, 48),
        white,
        embed_solid_image([5, 0, 0], 48, 8),
        embed_solid_image([3, 0, 0], 32, 32),
        white,
    ]
    sample_indices = np.array([3, 1, 0, 2, 2])
    is_missing = np.array([False, True, False, False, True])
    assert source.count_tokens(sample_indices, is_missing).tolist() == [
        25,
        placeholder_token_count,
        7,
        17,
        placeholder_token_count,
    ]
    assert torch.equal(gather_hidden_states(source, sample_indices, is_missing), torch.cat(expected))
    assert torch.equal(gather_hidden_states(source, sample_indices[:2], np.ones(2, bool)), torch.cat([white, white]))
    assert gather_hidden_states(source, sample_indices[:0], is_missing[:0]).shape == (0, 4)
    assert bool(list_stores()) == (store_type is not DecodingStore)


def test_image_changed_during_fill_is_not_cached_under_old_digest(tmp_path, monkeypatch):
    write_dataset_directory(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"changed while it was being read.*2\.png"):
        patch.setattr(
            store.CacheStore,
            "check_space",
            lambda *_: write_file(tmp_path / "images/2.png", make_solid_image(99, (30, 30))),
        )
        load_test_dataset(tmp_path)
    assert load_and_count(write_dataset_directory(tmp_path))[1] == list(range(6))


def test_error_for_copy_of_broken_file_names_that_copy(tmp_path):
    write_dataset_directory(tmp_path)
    paths = [write_file(tmp_path / f"images/{index}.png", "junk") for index in (1, 4)]
    bad_rows = load_test_dataset(tmp_path, on_bad_rows="skip")[1]
    assert [str(path) in row.cause.detail for path, row in zip(paths, bad_rows, strict=True)] == [True, True]


def test_image_broken_after_validation_raises_without_cache(tmp_path):
    train = load_test_dataset(write_dataset_directory(tmp_path), cache=False)[0].splits["train"]
    write_file(tmp_path / "images/2.png", "junk")
    with pytest.raises(DataError, match=r"changed while.*2\.png"):
        get_red_levels(train)


RANK_SCRIPT = """
import os, sys, torch.distributed as dist
from tests.support.data_builders import get_red_levels, load_test_dataset
rank, directory = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=2)
for name, cache in [("shared", True), (f"private{rank}", True), ("unused", False)]:
    os.environ["MUAP_CACHE"] = f"{directory}/{name}"
    data = f"{directory}/{'1' if name == 'shared' else rank}"
    dataset, bad_rows = load_test_dataset(data, cache=cache, on_bad_rows="skip")
    print(get_red_levels(dataset.splits["train"]), [row.id for row in bad_rows])
dataset, bad_rows = load_test_dataset(f"{directory}/other{rank}", on_bad_rows="skip")
print(get_red_levels(dataset.splits["train"]), [str(row.cause.kind) for row in bad_rows])
dist.destroy_process_group()
"""


def test_ranks_agree_with_and_without_a_shared_disk(tmp_path):
    for rank in "01":
        write_file(write_dataset_directory(tmp_path / rank, 140) / "images/70.png", "junk")
    (tmp_path / "1/images/3.png").unlink()
    for rank in "01":
        write_file(write_dataset_directory(tmp_path / f"other{rank}", 3) / "images/1.png", make_solid_image(int(rank)))
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_SCRIPT, rank, tmp_path], stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        )
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0].decode().splitlines()[-4:] for rank in processes]
    finally:
        for rank in processes:
            rank.kill()
    expected_line = f"{[n for n in range(140) if n not in (3, 70)]} ['s3', 's70']"
    assert outputs == [[expected_line] * 3 + ["[0, 2] ['image differs between machines']"]] * 2
