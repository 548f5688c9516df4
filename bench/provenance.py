"""Identifies the commit that results were measured at, and removes the machine's directories from them."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

MEASURED_PATHSPECS = ("muap_fast", "kernels", "csrc", "bench", ":!bench/results")
# An absolute path starts at a slash that follows a compiler flag (-I, -L) or no name. That excludes `TFLOP/s` and URLs.
PATH_START_PATTERN = r"(?:(?<![\w.)\]>/])|(?<=-[IL]))"
DIRECTORY_PATTERN = r"(?:/[\w.+@~-]+)+"


def get_commit(root: Path) -> str | None:
    """Returns the commit of the checkout at `root`, followed by "with changes" if the measured code differs from it.

    Returns None if git is not installed or `root` has no history.
    """

    def run_git(*arguments: str) -> str:
        command = ["git", "--git-dir=.git", *arguments]  # `--git-dir` excludes a repository in a parent directory.
        return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()

    try:
        has_changes = bool(run_git("status", "--porcelain", "--", *MEASURED_PATHSPECS))
        commit = run_git("rev-parse", "--short", "HEAD")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit} with changes" if has_changes else commit


def strip_directories(value: Any, *base_directories: Path) -> Any:
    """Returns a copy of the JSON `value` without absolute paths.

    A path under one of `base_directories` or `sys.path` becomes relative to it. Any other keeps only its file name.
    """
    prefixes = {str(directory) for directory in base_directories}
    prefixes.update(directory for directory in sys.path if directory.startswith("/"))
    alternatives = [re.escape(prefix) for prefix in sorted(prefixes, key=len, reverse=True)]
    pattern = re.compile(f"{PATH_START_PATTERN}(?:{'|'.join(alternatives)}|{DIRECTORY_PATTERN})/")

    def strip_node(node: Any) -> Any:
        if isinstance(node, dict):
            return {strip_node(key): strip_node(child) for key, child in node.items()}
        if isinstance(node, list):
            return [strip_node(child) for child in node]
        return pattern.sub("", node) if isinstance(node, str) else node

    return strip_node(value)
