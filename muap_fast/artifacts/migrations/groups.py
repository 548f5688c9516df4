"""The grouping of runs that stored no split.json. It must not change, or they would resume with another hold-out."""

import numpy as np

from muap_fast.data.groups import connect_samples, drop_keys_of_many_groups, drop_uninformative_keys
from muap_fast.data.hashes import hash_strings
from muap_fast.data.split import Split

# A group is oversized if it exceeds both this sample count and this fraction of the samples.
MAX_GROUP_SIZE = 10
MAX_GROUP_FRACTION = 0.05


def find_legacy_groups(split: Split) -> np.ndarray:
    """Returns group indices [samples], from exact matches. One oversized group disables all linking by text."""
    group_hashes = hash_strings(split.groups or [None] * len(split))

    def select_linking_keys(keys: np.ndarray) -> np.ndarray:
        return drop_keys_of_many_groups(drop_uninformative_keys(split, keys), group_hashes)

    key_columns = [
        group_hashes,
        hash_strings(split.record_ids or []),
        select_linking_keys(split.hashes.images),
        select_linking_keys(split.hashes.contents),
    ]
    groups = connect_samples(len(split), *key_columns)
    groups_with_texts = connect_samples(len(split), *key_columns, select_linking_keys(split.hashes.texts))
    max_size = max(MAX_GROUP_SIZE, MAX_GROUP_FRACTION * len(split), int(np.bincount(groups).max(initial=0)))
    return groups_with_texts if np.bincount(groups_with_texts).max(initial=0) <= max_size else groups
