"""The two files that `muap audit` writes. The command line imports this module, so it imports nothing heavy."""

import os
from pathlib import Path
from typing import NamedTuple

from muap_fast.config.data import DatasetOptions
from muap_fast.errors import OutputError
from muap_fast.storage.outputs import resolve_output_file


class AuditPaths(NamedTuple):
    table: Path
    page: Path


def resolve_output_paths(output: str | os.PathLike[str], options: DatasetOptions) -> AuditPaths:
    """Checks `output`, and the page beside it, before the data of `options` is read."""
    table_path = Path(output)
    if table_path.suffix.lower() != ".csv":
        raise OutputError(f"--output must name a .csv file, not {table_path}")
    paths = table_path, table_path.with_suffix(".html")
    return AuditPaths(*(resolve_output_file(path, options.source or "", "audit") for path in paths))
