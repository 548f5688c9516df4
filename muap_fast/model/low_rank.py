"""Low-rank updates of a tower's projections: W + B A, on the projection's input with its norm's scale and shift."""

from typing import NamedTuple

from torch import Tensor

from muap_fast.config.model import Projection


class LowRankTarget(NamedTuple):
    """Names one projection of a backbone."""

    tower: str  # `Tower.name`
    layer: int  # from 0
    projection: Projection


class LowRankFactors(NamedTuple):
    """Both are float32. Those that a method returns have any scale included in `b`."""

    a: Tensor  # [rank, input size]
    b: Tensor  # [output size, rank]
