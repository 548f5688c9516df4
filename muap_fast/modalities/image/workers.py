"""Decodes in another process, because Pillow holds the GIL for most of the time that a small image takes.

A worker is a new interpreter that imports neither torch nor the caller's script, so it is safe after CUDA's
initialization and needs no `__main__` guard. It exits after an idle timeout, or when its socket closes, as it does if
the parent is killed.

Each worker has a socket of its own. Process pool executors, such as loky's, return all results through one pipe and one
thread, which more than doubles the parent's CPU time for each image. They also block forever if a worker is killed
while it writes a large result.
"""

import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.preprocessing import DecodedImage, decode_image
from muap_fast.modalities.image.sizing import DecodeConfig, Size
from muap_fast.modalities.image.sources import BadImageError

IDLE_TIMEOUT_SECONDS = 30
MAX_WORKER_PIXELS = 4_000_000  # The parent decodes larger images, because it can bound their total memory.
_LENGTH_PREFIX_BYTES = 8

# An image in a reply: its offset in the pixel buffer, the shape of its pixels, its target size and its thumbnail.
type _ImageMetadata = tuple[int, tuple[int, ...], Size, np.ndarray | None]


def _send_message(channel: socket.socket, message: object) -> None:
    content = pickle.dumps(message)
    channel.sendall(len(content).to_bytes(_LENGTH_PREFIX_BYTES) + content, socket.MSG_NOSIGNAL)


def _receive_bytes(channel: socket.socket, byte_count: int) -> np.ndarray:
    """Returns uint8 [byte_count]. This usually takes one system call, during which the GIL is released."""
    content = np.empty(byte_count, np.uint8)
    remaining = content.data
    while remaining:
        received_count = channel.recv_into(remaining, 0, socket.MSG_WAITALL)
        if not received_count:
            raise ConnectionResetError
        remaining = remaining[received_count:]
    return content


def _receive_message(channel: socket.socket) -> Any:
    byte_count = int.from_bytes(_receive_bytes(channel, _LENGTH_PREFIX_BYTES).data)
    return pickle.loads(_receive_bytes(channel, byte_count).data)


def _terminate_process(channel: socket.socket, process: subprocess.Popen[bytes]) -> int:
    channel.close()
    process.kill()
    return process.wait()


class Worker:
    """The parent's handle of one worker. It is not thread-safe, and raises OSError once the process has exited."""

    def __init__(self) -> None:
        self._channel, child_channel = socket.socketpair()
        self._channel.settimeout(None)  # This overrides any default timeout that the caller has set.
        search_path = os.pathsep.join(map(str, [*sys.path, Path(__file__).parents[3]]))
        with child_channel:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(IDLE_TIMEOUT_SECONDS)],
                stdin=child_channel.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Only the parent should receive Ctrl-C.
            )
        self._finalizer = weakref.finalize(self, _terminate_process, self._channel, self.process)
        self._has_started = False

    def has_started(self) -> bool:
        """Whether the worker accepts requests. This does not block."""
        if not self._has_started and wait([self._channel], 0):
            self._has_started = _receive_message(self._channel)
        return self._has_started

    def terminate(self) -> int | None:
        """Kills the process, and returns its exit status, which is 0 if it had reached the idle timeout."""
        return self._finalizer()

    def decode_images(self, sources: Sequence[str | bytes], config: DecodeConfig) -> list[DecodedImage | None]:
        """Returns None for an image that the parent must decode, since it may have other Pillow plugins or settings."""
        _send_message(self._channel, (os.getcwd(), sources, config))  # noqa: PTH109
        byte_count, metadata_by_index = _receive_message(self._channel)
        pixel_buffer = _receive_bytes(self._channel, byte_count)
        images: list[DecodedImage | None] = [None] * len(sources)
        for index, (offset, shape, target_size, thumbnail) in metadata_by_index.items():
            images[index] = DecodedImage(np.ndarray(shape, np.uint8, pixel_buffer, offset), target_size, thumbnail)
        return images


def _reject_large_image(pixel_count: int) -> AbstractContextManager[None]:
    if pixel_count > MAX_WORKER_PIXELS:
        raise BadImageError(Cause(CauseKind.IMAGE_TOO_LARGE))
    return nullcontext()


def _send_decoded_images(channel: socket.socket, sources: Sequence[str | bytes], config: DecodeConfig) -> None:
    """Sends the metadata of the decodable `sources`, and then their pixels, which are not pickled to avoid copies."""
    metadata_by_index: dict[int, _ImageMetadata] = {}
    pixel_arrays = []
    byte_count = 0
    for index, source in enumerate(sources):
        with suppress(BadImageError):
            image = decode_image(source, config, _reject_large_image)
            metadata_by_index[index] = byte_count, image.pixels.shape, image.target_size, image.thumbnail
            pixel_arrays.append(image.pixels)
            byte_count += image.pixels.nbytes
    _send_message(channel, (byte_count, metadata_by_index))
    for pixels in pixel_arrays:
        channel.sendall(pixels)


def _serve_requests(idle_timeout_seconds: float) -> None:
    channel = socket.socket(fileno=0)
    channel.settimeout(idle_timeout_seconds)
    with suppress(ConnectionError, TimeoutError):
        _send_message(channel, True)
        while True:
            working_directory, sources, config = _receive_message(channel)
            os.chdir(working_directory)
            _send_decoded_images(channel, sources, config)
    os._exit(0)  # This sets the exit status before the parent can observe that the socket is closed.


if __name__ == "__main__":
    _serve_requests(float(sys.argv[1]))
