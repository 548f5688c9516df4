"""`ImageEmbedding` gives the same result in any batch and in any process."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from muap_fast.config.images import ImageOptions
from muap_fast.embedding import image_embedding
from muap_fast.embedding.image_embedding import ImageEmbedding
from tests.support.data_builders import FakeEmbedder
from tests.support.image_decoding import (
    make_noise,
    needs_dali,
)


@pytest.mark.usefixtures("prefetch_mode")
@pytest.mark.parametrize(("mode", "filter_name"), [("square", "bicubic"), ("aspect", "bicubic"), ("crop", "bilinear")])
def test_embeddings_are_independent_of_resize_device_and_batch(mode, filter_name, device, monkeypatch):
    monkeypatch.setattr(image_embedding, "GPU_GROUP_PIXELS", 50_000)
    monkeypatch.setattr(image_embedding, "CPU_GROUP_PIXELS", 50_000)
    rng = np.random.default_rng(0)
    images = [Image.fromarray(make_noise(rng, *size)) for size in [*rng.integers(1, 130, (70, 2)), (32, 32)]]
    images[66] = b"junk"
    embedding = ImageEmbedding(FakeEmbedder(device=device), ImageOptions(), "pillow")
    embedding.decode_config = replace(embedding.decode_config, mode=mode, filter=filter_name, on_device=False)
    unbatched = [embedding.embed_images([image]).hidden_states for image in images]
    embedding.decode_config = replace(embedding.decode_config, on_device=True)
    batched = embedding.embed_images(images)
    assert batched.token_counts.tolist() == [len(hidden_states) for hidden_states in unbatched]
    assert list(batched.errors_by_index) == [66]
    assert torch.equal(batched.hidden_states, torch.cat(unbatched))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("decoder", ["pillow", pytest.param("dali", marks=needs_dali)])
def test_forked_child_can_decode(tmp_path, decoder):
    Image.new("RGB", (16, 16), "red").save(tmp_path / "red.jpg")
    embedding = ImageEmbedding(FakeEmbedder(), ImageOptions(), decoder)
    embedding.embed_images([str(tmp_path / "red.jpg")] * 2)
    child = multiprocessing.get_context("fork").Process(
        target=embedding.embed_images, args=([Image.new("RGB", (9, 9))] * 2,)
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
