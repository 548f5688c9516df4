"""The statistics of the dropout masks. The operations' tests show that kernels and references compute equal masks."""

import numpy as np
import pytest
import torch

from muap_fast.batching.packer import make_sample_dropout_keys
from muap_fast.batching.sequence_packing import make_token_dropout_keys
from muap_kernels.primitives.dropout import Dropout
from tests.support.operands import expand_ranges

SAMPLE_COUNT = 8
SAMPLE_LENGTH = 128
HIDDEN_SIZE = SAMPLE_COUNT * SAMPLE_LENGTH  # The mask is square, so both axes have the same statistics.
FIVE_SIGMA = 5 / HIDDEN_SIZE  # of a correlation between independent masks


def compute_factors(seed=0, step=0, site=0, rate=0.1):
    sample_keys = make_sample_dropout_keys(seed, step, np.arange(SAMPLE_COUNT))
    token_keys = make_token_dropout_keys(sample_keys, np.full(SAMPLE_COUNT, SAMPLE_LENGTH))
    return Dropout(expand_ranges(token_keys), site, rate).compute_factors(HIDDEN_SIZE)


def compute_correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1].abs()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_mask_drops_at_rate_and_scales_other_elements(rate):
    factors = compute_factors(rate=rate)
    assert factors.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    is_dropped = (factors == 0).double()
    assert abs(is_dropped.mean() - rate) < FIVE_SIGMA / 2
    binomial_std = (rate * (1 - rate) / HIDDEN_SIZE) ** 0.5
    for axis in (0, 1):  # No token or column has a biased rate.
        assert is_dropped.mean(axis).std() == pytest.approx(binomial_std, rel=0.15)


@pytest.mark.parametrize("parameter", ["seed", "step", "site"])
def test_masks_are_independent(parameter):
    assert compute_correlation(compute_factors(), compute_factors(**{parameter: 1})) < FIVE_SIGMA


@pytest.mark.parametrize(("token_shift", "column_shift"), [(0, 1), (0, 2), (1, 0), (1, 2), (1, -2), (SAMPLE_LENGTH, 0)])
def test_neighboring_elements_are_independent(token_shift, column_shift):
    factors = compute_factors()
    assert compute_correlation(factors, factors.roll((token_shift, column_shift), (0, 1))) < FIVE_SIGMA
