"""Starts servers on the loopback address, and sends them requests."""

import base64
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

# Importing this module skips the importer unless the extra `serve` is installed.
uvicorn = pytest.importorskip("uvicorn")
httpx2 = pytest.importorskip("httpx2")
server_module = pytest.importorskip("muap_fast.inference.serving.server", exc_type=ImportError)

TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def encode_base64(content):
    return base64.b64encode(content).decode()


def create_client(url):
    return httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)


@contextmanager
def serve_in_thread(predictor, input_error_type, settings):
    """Yields a client of the application for `predictor`."""
    with server_module.open_listener(settings.host, 0) as listener, ThreadPoolExecutor(1) as executor:
        app = server_module.create_app(server_module.PredictionService(predictor, input_error_type, executor, settings))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = server_module.get_url(listener)
        thread.start()
        try:
            with create_client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_in_process(*python_arguments, **options):
    """Runs Python with `python_arguments` on a free port. Yields the process and its URL, once it serves."""
    command = [sys.executable, *map(str, python_arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            match = re.match(r"Serving at (http://127\.0\.0\.1:\d+)\.", process.stdout.readline())
            assert match
            yield process, match[1]
        finally:
            process.kill()
