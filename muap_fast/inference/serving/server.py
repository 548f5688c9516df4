"""Runs the HTTP server: for `muap serve`, and as part of an export's serve.py.

So this package's modules import from muap_fast only each other, and take any predictor.
"""

import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from PIL import PngImagePlugin

from muap_fast.inference.serving.api import create_app
from muap_fast.inference.serving.service import PredictionService, make_example_inputs


def open_listener(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Connections inherit this. Without it, a response's body would wait 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_app(app: Any, listener: socket.socket) -> None:
    """Serves the ASGI application `app`. On SIGTERM it closes `listener`, answers all requests and returns."""
    server = uvicorn.Server(uvicorn.Config(app, ws="none", access_log=False))
    # After its shutdown, uvicorn raises the signal again for the previous handler, and the default one would kill.
    previous_handler = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        print(f"Serving at {get_url(listener)}. Its API is described at /docs.", flush=True)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def run_server(load_predictor: Callable[[], Any], input_error_type: type[Exception], settings: Any) -> None:
    """Serves the result of `load_predictor`, which raises `input_error_type` for a bad sample, until a signal.

    `settings` is a `ServerSettings`. The port is opened first, so that a conflict is reported before the model loads.
    """
    # The check of an image's header must accept as much metadata as the predictors do.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    with open_listener(settings.host, settings.port) as listener, ThreadPoolExecutor(1, "model") as executor:
        predictor = load_predictor()
        text, image = make_example_inputs()
        executor.submit(predictor.predict, [text], [image]).result()  # This initializes the model's thread.
        run_app(create_app(PredictionService(predictor, input_error_type, executor, settings)), listener)
