"""Benchmarks. They run from a checkout, without installing this project."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = ROOT / "bench" / "results"

if str(ROOT / "kernels") not in sys.path:
    sys.path.insert(0, str(ROOT / "kernels"))

# Under torch 2.11 this analysis crashes on the compiled baselines on a GPU. It is disabled through the environment,
# before Inductor is imported, because Inductor's config is thread-local and a backward pass compiles on another thread.
if version("torch").startswith("2.11."):
    os.environ.setdefault("TORCHINDUCTOR_COALESCE_TILING_ANALYSIS", "0")
