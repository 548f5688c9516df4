"""Encodes the names of the classes with the frozen text tower, which helps most where a class has few samples."""

import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from muap_fast.batching.features import concatenate_features
from muap_fast.data.split import NO_IMAGE, Split
from muap_fast.embedding.images import PreparedImages
from muap_fast.embedding.make_samples import make_samples
from muap_fast.engine.executor import Executor
from muap_fast.inference.logits import compute_features
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.model.ensemble_head import EnsembleHead

MIN_SCALE = 1e-3  # Names that the tokenizer cannot distinguish would otherwise be divided by zero.
_WORD_BOUNDARY = re.compile(r"[-_]|(?<=[a-z])(?=[A-Z])")


@torch.no_grad()
def embed_class_names(executor: Executor, images: PreparedImages) -> Tensor:
    """Returns [classes, readout size], with a mean of zero and a mean length of 1.

    The model of `executor` has unadapted towers and an `EnsembleHead`. No image of `images` is read.
    """
    model = executor.model
    head = model.trainables.head
    assert isinstance(head, EnsembleHead)
    names = model.labels.names
    split = Split(
        ids=list(names),
        texts=[_WORD_BOUNDARY.sub(" ", name).lower() for name in names],
        missing_mask=np.full(len(names), IMAGE.bit, np.uint8),
        labels=None,
        images=[None] * len(names),
        image_indices=np.full(len(names), NO_IMAGE),
    )
    samples = make_samples(model, split, images)
    batches = compute_features(executor, executor.compute_parameters(), samples, np.arange(len(names)))
    embeddings = F.normalize(concatenate_features(batches).values[TEXT.name][:, : head.feature_sizes[0]], dim=1)
    embeddings -= embeddings.mean(0)
    return embeddings / embeddings.norm(dim=1).mean().clamp(min=MIN_SCALE)
