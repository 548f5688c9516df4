"""The locations that an image can be read from, and the keys that detect when one has changed."""

import hashlib
import io
import os
import stat
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, Protocol

from PIL import Image

from muap_fast.modalities.causes import Cause, CauseKind


class StoredColumn(Protocol):
    """A column of images in a Parquet or Arrow file. As a protocol, it saves workers from importing pyarrow."""

    real_path: str
    name: str
    status: os.stat_result

    def read(self, row_index: int, /) -> bytes: ...


class StoredImage(NamedTuple):
    """An image in one row of a `StoredColumn`."""

    column: StoredColumn
    row_index: int
    size: int  # in bytes


class MemoryImage(NamedTuple):
    """An image in a caller's table. `read` serializes it on demand, so that the table is not held in memory twice."""

    read: Callable[[], bytes]


# A path is a `str`, because a million Path objects cost seconds and hundreds of megabytes.
type EncodedImage = str | StoredImage | MemoryImage | bytes
type ImageSource = EncodedImage | Image.Image

KEY_BYTES = 16


class BadImageError(Exception):
    """An image cannot be used. The rows that refer to it become bad rows with `cause`."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


def make_bad_image_error(source: ImageSource, kind: CauseKind, detail: object = "") -> BadImageError:
    path = source if isinstance(source, str) else ""
    return BadImageError(Cause(kind, ": ".join(filter(None, [path, str(detail)]))))


def get_file_status(path: str) -> os.stat_result:
    """Returns the status of `path`, or raises BadImageError unless it is a regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        hint = "download it first, URLs are not fetched" if "://" in path else ""
        raise make_bad_image_error(path, CauseKind.IMAGE_NOT_FOUND, hint) from None
    except (OSError, ValueError) as error:
        raise make_bad_image_error(path[:200], CauseKind.UNREADABLE_IMAGE, getattr(error, "strerror", error)) from None
    if not stat.S_ISREG(status.st_mode):
        raise make_bad_image_error(path, CauseKind.UNREADABLE_IMAGE, "not a file")
    return status


def open_source(source: EncodedImage) -> BinaryIO:
    if isinstance(source, str):
        get_file_status(source)
        return open(source, "rb")  # noqa: PTH123
    if isinstance(source, MemoryImage):
        return io.BytesIO(source.read())
    return io.BytesIO(source if isinstance(source, bytes) else source.column.read(source.row_index))


def read_source(source: EncodedImage) -> bytes:
    with open_source(source) as file:
        return file.read()


def compute_file_key(source: EncodedImage, *, refresh: bool = False) -> bytes:
    """Returns KEY_BYTES bytes that change whenever the file of `source` does, without reading that file.

    The key includes the change time, which detects a replacement that kept the size and the modification time. For a
    `StoredImage` it uses the status from when its table was read, unless `refresh` is set.
    """
    if isinstance(source, bytes | MemoryImage):  # These have no file, so the key is their digest.
        return hashlib.sha256(read_source(source)).digest()[:KEY_BYTES]
    if isinstance(source, str):
        location = source
        status = get_file_status(source)
    else:
        column = source.column
        location = f"{column.real_path}\0{column.name}\0{source.row_index}"
        status = get_file_status(column.real_path) if refresh else column.status
    identity = f"{location}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"
    return hashlib.blake2b(identity.encode(errors="surrogatepass"), digest_size=KEY_BYTES).digest()
