"""Maps the suffix of `muap predict`'s output to a file format.

The command line imports this module before it parses its arguments, so the module imports no large library.
"""

import os
from pathlib import Path
from typing import Literal

from muap_fast.errors import ConfigError

OutputFormat = Literal["csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx"]

GZIP_SUFFIX = ".gz"
FORMAT_NAMES = ".csv, .tsv, .jsonl or .json, plain or with .gz; .parquet, .arrow, .feather or .xlsx"
_TEXT_FORMATS: dict[str, OutputFormat] = {
    "": "csv",
    ".txt": "csv",
    ".out": "csv",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
}
_BINARY_FORMATS: dict[str, OutputFormat] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
}


def is_gzipped(output: str | os.PathLike[str]) -> bool:
    return Path(output).suffix.lower() == GZIP_SUFFIX


def get_output_format(output: str | os.PathLike[str]) -> OutputFormat:
    """Returns the format for the suffix of `output`, ignoring a final .gz. Raises `ConfigError` if there is none."""
    formats = _TEXT_FORMATS if is_gzipped(output) else _TEXT_FORMATS | _BINARY_FORMATS
    suffix = Path(Path(output).name.lower().removesuffix(GZIP_SUFFIX)).suffix
    if not any(map(str.isalpha, suffix)):  # A version or a date, as in predictions-v1.2, names no format.
        suffix = ""
    if suffix not in formats:
        raise ConfigError(f"--output {output} names a format that predict doesn't write: use {FORMAT_NAMES}")
    return formats[suffix]


def require_parquet_suffix(output: str | os.PathLike[str]) -> None:
    if _BINARY_FORMATS.get(Path(output).suffix.lower()) != "parquet":
        raise ConfigError(f"--output must name a .parquet file, not {output}")
