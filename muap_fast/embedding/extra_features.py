"""Computes the feature vectors of the extra modalities, which join the towers' outputs before the head."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.features import FeatureSpec
from muap_fast.batching.samples import Samples
from muap_fast.data.features.encoding import encode_features
from muap_fast.data.split import NO_IMAGE
from muap_fast.embedding.embedding_sources import StoredEmbeddings
from muap_fast.embedding.tower_cache import NeededModalities, load_features
from muap_fast.engine.executor import Executor
from muap_fast.modalities.modality import FEATURES, IMAGE, TEXT, Modality


def _encode_extra_images(executor: Executor, samples: Samples, modality: Modality, hides_progress: bool) -> Tensor:
    """Returns the image tower's output [samples, size] for the images of `modality`, through the tower's cache."""
    source = samples.sources[IMAGE]
    assert isinstance(source, StoredEmbeddings)
    image_indices = samples.split.get_image_indices()[modality]
    image_samples = replace(
        samples,
        sources={**samples.sources, IMAGE: replace(source, entry_indices=image_indices)},
        cache_keys=samples.cache_keys and {**samples.cache_keys, IMAGE: samples.cache_keys[modality]},
    )
    needed = {TEXT: np.zeros(len(samples), bool), IMAGE: image_indices != NO_IMAGE}
    features = load_features(executor, image_samples, needed, hides_progress).features
    assert features is not None
    return features.values[IMAGE.name]


def load_all_features(
    executor: Executor, samples: Samples, needed: NeededModalities, hides_progress: bool = False
) -> Samples:
    """Like `load_features`, but also appends a vector for each extra modality of the head of `executor`."""
    features = load_features(executor, samples, needed, hides_progress).features
    assert features is not None
    schema = executor.model.trainables.head.extra_schema
    device = features.matrix.device
    for modality in schema.modalities:
        if modality == FEATURES:
            values = torch.from_numpy(encode_features(schema.feature_columns, samples.split.extras.features)).to(device)
        else:
            values = _encode_extra_images(executor, samples, modality, hides_progress)
        is_present = torch.from_numpy(modality.is_present(samples.split.missing_mask)).to(device)
        features = features.append_feature(FeatureSpec(modality.name, (modality,), values.shape[1]), values, is_present)
    return replace(samples, features=features)
