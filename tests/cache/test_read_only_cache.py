"""A cache without write permission. The loads run in a process to which file permissions apply, even under root."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from muap_fast.cache.directory import DATA_FILE, list_stores
from tests.support.data_builders import (
    EMBEDDING_BYTES,
    load_test_dataset,
    make_solid_image,
    write_dataset_directory,
    write_file,
)
from tests.support.permissions import make_read_only, read_files

SCRIPT = """
import json, os, sys
from tests.support.permissions import drop_capabilities

drop_capabilities()
from muap_fast.cache import store
from muap_fast.errors import CacheError
from tests.support.data_builders import FakeEmbedder, get_red_levels, load_test_dataset

for directory, cache, max_memory_bytes in json.loads(sys.argv[1]):
    store.MAX_MEMORY_BYTES = max_memory_bytes
    os.environ["MUAP_CACHE"] = cache
    embedder = FakeEmbedder()
    try:
        train = load_test_dataset(directory, embedder, on_bad_rows="skip")[0].splits["train"]
        print(json.dumps([embedder.image_count, get_red_levels(train)]))
    except CacheError as error:
        print(json.dumps([embedder.image_count, str(error)]))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By cache state, the count of embedded images, and each sample's red value or the error message."""
    root = tmp_path_factory.mktemp("read-only")
    data = write_dataset_directory(root / "data")
    write_file(data / "images/5.png", "not an image")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUAP_CACHE", str(root / "caches/warm"))
        load_test_dataset(data, on_bad_rows="skip")
        data_path = list_stores()[0].directory.relative_to(root / "caches/warm") / DATA_FILE
    copied, changed = (shutil.copytree(data, root / name) for name in ("copied", "changed"))
    write_file(changed / "images/1.png", make_solid_image(99))
    truncated = shutil.copytree(root / "caches/warm", root / "caches/truncated")
    os.truncate(truncated / data_path, 2 * EMBEDDING_BYTES + 5)
    make_read_only(root / "caches")
    cache_states = {
        "warm": (data, "warm", 2 * EMBEDDING_BYTES),
        "copied": (copied, "warm", 2**20),
        "changed": (changed, "warm", 2**20),
        "truncated": (data, "truncated", 2**20),
        "nonexistent": (data, "nonexistent", 2**20),
        "too large": (data, "nonexistent", 2**10),
    }
    arguments = [(str(path), str(root / "caches" / cache), limit) for path, cache, limit in cache_states.values()]
    files_before = read_files(root / "caches")
    command = [sys.executable, "-c", SCRIPT, json.dumps(arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, timeout=300, check=True).stdout
    assert read_files(root / "caches") == files_before
    return dict(zip(cache_states, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize(
    ("cache_state", "expected"),
    [
        ("warm", [0, [0, 1, 2, 3, 4]]),
        ("copied", [0, [0, 1, 2, 3, 4]]),
        ("changed", [1, [0, 99, 2, 3, 4]]),
        ("truncated", [3, [0, 1, 2, 3, 4]]),
        ("nonexistent", [5, [0, 1, 2, 3, 4]]),
    ],
)
def test_only_missing_images_are_embedded(results, cache_state, expected):
    assert results[cache_state] == expected


def test_data_too_large_for_memory_raises_before_embedding(results):
    embedded_count, message = results["too large"]
    assert embedded_count == 0 and "can't be written" in message and "--no-cache" in message
