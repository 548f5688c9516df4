"""Reads the rows that `predict` returns or writes."""

import numpy as np


def get_probabilities(rows):
    """Returns the columns `p_<label>` of `rows` as [samples, classes]."""
    return np.array([[float(value) for name, value in row.items() if name.startswith("p_")] for row in rows])


def drop_confidence(rows):
    """Returns `rows` with the columns of the releases before 0.5."""
    return [{name: value for name, value in row.items() if name != "confidence"} for row in rows]
