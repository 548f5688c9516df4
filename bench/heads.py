"""Times the fits of the kernel and TF-IDF regressions of `--method auto` on generated samples of SigLIP's size."""

import argparse
import resource
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from muap_fast.model.kernel_regressor import KernelRegressor
from muap_fast.model.term_regressor import TermRegressor
from muap_fast.storage.markdown import format_markdown_table
from muap_fast.training.auto.kernel_ridge import fit_kernel_ridge
from muap_fast.training.auto.term_ridge import fit_term_ridge

HIDDEN_SIZE = 768
TAPPED_LAYER_COUNT = 2
CLASS_COUNT = 30
WORDS_PER_TEXT = 13
VOCABULARY_SIZE = 50_000
MAX_DISTINCT_SAMPLES = 50_000  # Larger fits read these repeatedly, so that the inputs take little of the memory.
HEADER = ("Samples", "Kernel fit, s", "TF-IDF fit, s", "TF-IDF scoring, texts/s", "Peak memory of the process, GiB")


def generate_texts(rng: np.random.Generator, text_count: int) -> list[str]:
    """Returns texts of random words, whose frequencies follow Zipf's law."""
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, length)) for length in rng.integers(3, 10, VOCABULARY_SIZE)])
    frequencies = 1 / np.arange(1, VOCABULARY_SIZE + 1)
    rows = rng.choice(words, (text_count, WORDS_PER_TEXT), p=frequencies / frequencies.sum())
    return [" ".join(row) for row in rows]


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_fits(sample_count: int) -> list[str]:
    """Returns a row of the table, for one modality."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = np.random.default_rng(0)
    distinct_count = min(sample_count, MAX_DISTINCT_SAMPLES)
    feature_size = (1 + TAPPED_LAYER_COUNT) * HIDDEN_SIZE
    features = torch.from_numpy(rng.standard_normal((distinct_count, feature_size), np.float32)).to(device)
    texts = generate_texts(rng, distinct_count)
    targets = rng.integers(CLASS_COUNT, size=distinct_count)
    sample_indices = np.arange(sample_count) % distinct_count

    kernel = KernelRegressor(HIDDEN_SIZE, HIDDEN_SIZE, TAPPED_LAYER_COUNT, CLASS_COUNT).to(device)
    kernel_seconds = measure_seconds(partial(fit_kernel_ridge, kernel, features, sample_indices, targets, None))
    terms = TermRegressor(CLASS_COUNT).to(device)
    term_seconds = measure_seconds(partial(fit_term_ridge, terms, texts, sample_indices, targets, None))
    scoring_seconds = measure_seconds(partial(terms.score_texts, texts))
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [
        f"{sample_count:,}",
        f"{kernel_seconds:.1f}",
        f"{term_seconds:.1f}",
        f"{distinct_count / scoring_seconds:,.0f}",
        f"{peak_gib:.1f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.heads", description=__doc__)
    parser.add_argument("sample_counts", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    sample_counts = sorted(parser.parse_args(argv).sample_counts)
    print(format_markdown_table(HEADER, [measure_fits(sample_count) for sample_count in sample_counts]))


if __name__ == "__main__":
    main()
