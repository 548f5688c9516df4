"""The process that runs one measurement. It reads a pickled `Job` and `Measurement` from standard input."""

import pickle
import pkgutil
import sys

import torch


def main() -> None:
    torch.set_float32_matmul_precision("highest")  # Some containers enable TF32.
    job, measurement = pickle.load(sys.stdin.buffer)
    with job.catch_failure("the measurement"):
        pkgutil.resolve_name(measurement.function)(job, **measurement.keywords)


if __name__ == "__main__":
    main()
