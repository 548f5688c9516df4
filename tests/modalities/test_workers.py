"""The worker processes of `PillowPool`, and its pixel budget."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile

from muap_fast.modalities.causes import CauseKind
from muap_fast.modalities.image import pillow_pool, preprocessing, workers
from muap_fast.modalities.image.pillow_pool import PillowPool, PixelBudget
from muap_fast.modalities.image.sizing import DecodeConfig
from muap_fast.runtime.threads import map_in_pool, shut_down_pools
from tests.support.data_builders import encode_image, make_solid_image, write_file
from tests.support.image_files import (
    make_decoding_cases,
)

DECODE_CONFIG = DecodeConfig(96, 8, "aspect")


def run_on_pool_thread(pool, action):
    return next(map_in_pool(pool, 1, lambda _: action(), [None]))


def wait_for_worker(pool):
    """Returns the worker of `pool`, which has one thread, once it accepts requests."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        pool([make_solid_image(1)] * 2, DECODE_CONFIG)
        worker = run_on_pool_thread(pool, lambda: pool._thread_state.worker)
        if worker and worker._has_started:
            return worker
        time.sleep(0.02)
    raise TimeoutError


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(pillow_pool, "IMAGES_BEFORE_WORKERS", 0)
    return PillowPool(1)


def decode_red_levels(pool, sources):
    return [int(image.pixels[0, 0, 0]) for image in pool(sources, DECODE_CONFIG)]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("config", [DECODE_CONFIG, DecodeConfig(96, 8, "crop", filter="bilinear")])
def test_worker_pixels_equal_parent_pixels(pool, config, on_device, tmp_path, monkeypatch):
    wait_for_worker(pool)
    monkeypatch.chdir(write_file(tmp_path / "a.png", make_solid_image(3)).parent)
    sources = [*(content for content, _, _ in make_decoding_cases().values()), "a.png"]
    config = replace(config, on_device=on_device)
    expected_images = [preprocessing.decode_image(source, config) for source in sources]
    monkeypatch.setattr(preprocessing, "decode_image", None)
    for actual, expected in zip(pool(sources, config), expected_images, strict=True):
        assert actual.target_size == expected.target_size and np.array_equal(actual.pixels, expected.pixels)


def test_parent_decodes_images_that_worker_rejects(pool, monkeypatch):
    worker = wait_for_worker(pool)
    truncated = make_decoding_cases()["jpeg"].content[:-200]
    large = encode_image(Image.new("L", (2001, 2000), 5))
    assert worker.decode_images([truncated, large], DECODE_CONFIG) == [None, None]
    actual = pool([make_solid_image(1), truncated, "gone.png", large, Image.new("L", (4, 4), 9)], DECODE_CONFIG)
    assert [error.cause.kind for error in actual[1:3]] == [CauseKind.BROKEN_IMAGE, CauseKind.IMAGE_NOT_FOUND]
    assert [actual[index].pixels[0, 0, 0] for index in (0, 3, 4)] == [1, 5, 9]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    # Otherwise the cache would keep the gray padding of the truncated file.
    assert pool([truncated, truncated], DECODE_CONFIG)[1].cause.kind == CauseKind.BROKEN_IMAGE
    assert ImageFile.LOAD_TRUNCATED_IMAGES
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert "MAX_IMAGE_PIXELS allows 2,000 pixels" in str(pool([large, large], DECODE_CONFIG)[1])


def test_killed_worker_loses_no_image_and_is_logged(pool, capsys):
    wait_for_worker(pool).process.kill()
    assert decode_red_levels(pool, [make_solid_image(4), make_solid_image(5)]) == [4, 5]
    assert "decoding process failed" in capsys.readouterr().err


def test_idle_worker_exits_and_is_replaced(pool, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "IDLE_TIMEOUT_SECONDS", 0.01)
        first = workers.Worker()
    run_on_pool_thread(pool, lambda: setattr(pool._thread_state, "worker", first))
    assert first.process.wait(120) == 0
    assert decode_red_levels(pool, [make_solid_image(4), make_solid_image(5)]) == [4, 5]
    assert wait_for_worker(pool) is not first
    assert not capsys.readouterr().err


def test_pool_shutdown_terminates_workers_and_resets_image_count(pool):
    worker = wait_for_worker(pool).process
    shut_down_pools()
    assert worker.returncode is not None
    assert decode_red_levels(pool, [make_solid_image(4), make_solid_image(5)]) == [4, 5] and pool._image_count == 2


def test_few_images_start_no_process(monkeypatch):
    monkeypatch.setattr(pillow_pool, "Worker", None)
    assert decode_red_levels(PillowPool(2), [make_solid_image(red) for red in range(100)]) == list(range(100))


UNGUARDED_SCRIPT = """
import sys, time
from muap_fast.modalities.image import workers
workers.IDLE_TIMEOUT_SECONDS = 10_000
worker = workers.Worker()
while not worker.has_started():
    time.sleep(0.01)
print(worker.process.pid, sorted({"torch", "pyarrow"} & sys.modules.keys()), flush=True)
time.sleep(10_000)
"""


def test_worker_skips_torch_needs_no_main_guard_and_exits_with_killed_parent(tmp_path):
    with subprocess.Popen(
        [sys.executable, write_file(tmp_path / "a.py", UNGUARDED_SCRIPT)], stdout=subprocess.PIPE
    ) as parent:
        try:
            pid, heavy_imports = parent.stdout.readline().split()
            worker = psutil.Process(int(pid))
        finally:
            parent.send_signal(signal.SIGKILL)
    assert heavy_imports == b"[]"
    deadline = time.monotonic() + 120
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_pixel_budget_serializes_huge_images():
    budget = PixelBudget()
    huge_pixel_count = preprocessing.MAX_PIXELS * 2 // 3
    events = []

    def reserve_on_second_thread():
        with budget.reserve_pixels(huge_pixel_count):
            events.append("second")

    with budget.reserve_pixels(huge_pixel_count), budget.reserve_pixels(10):
        thread = threading.Thread(target=reserve_on_second_thread)
        thread.start()
        thread.join(0.05)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
