"""Opens UTF-8 text files, uncompressed or gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from muap_fast.errors import DataError


def make_encoding_error(path: Path) -> DataError:
    return DataError(f"{path} is not UTF-8 text: save it with that encoding (in Excel, as 'CSV UTF-8')")


@contextmanager
def open_text(path: Path, skipped_line_count: int = 0) -> Iterator[TextIO]:
    """Opens `path` after its first `skipped_line_count` lines. Converts read errors in the block to DataError."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            for _ in range(skipped_line_count):
                file.readline()
            yield file
    except UnicodeDecodeError:
        raise make_encoding_error(path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None
