"""How the ranks divide a batch."""

import numpy as np
import pytest

from muap_fast.runtime.distributed import DistributedContext


@pytest.mark.parametrize("world_size", [1, 3, 8, 300])
def test_shards_have_balanced_token_counts(world_size):
    token_counts = 240 + np.random.default_rng(0).lognormal(4.6, 0.6, 256).astype(int)
    shards = [DistributedContext(rank, world_size).select_shard(token_counts) for rank in range(world_size)]
    assert sorted(np.concatenate(shards)) == list(range(256))
    loads = [token_counts[shard].sum() for shard in shards]
    assert max(loads) - min(loads) <= token_counts.max()
