"""A tiny random VisualBERT and ResNet, and an adapter's predictions on them computed with transformers."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    BertTokenizer,
    ConvNextImageProcessor,
    ResNetConfig,
    ResNetForImageClassification,
    ResNetModel,
    VisualBertConfig,
    VisualBertModel,
)

from muap_fast.backbones.random_vilt import SPECIAL_TOKENS, save_with_random_weights
from muap_fast.runtime.seeding import seed_global_generators
from tests.support import tiny
from tests.support.reference_vilt import apply_pooler_head

FEATURE_SIZE, POSITION_COUNT = 8, 24
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"visual_embedding_dim": FEATURE_SIZE, "max_position_embeddings": POSITION_COUNT}


def write_visualbert(directory, model_class=VisualBertModel, **sizes):
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *tiny.WORDS])}
    save_with_random_weights(
        model_class, VisualBertConfig(**{"vocab_size": len(vocabulary)} | SIZES | sizes), directory
    )
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory


def write_resnet(directory, seed=0, features=FEATURE_SIZE):
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 4, 4, features], depths=[1] * 4, layer_type="basic")
    with seed_global_generators(seed):
        model = ResNetForImageClassification(config)
        model(torch.randn(2, 3, 64, 64))  # moves the running statistics
    model.save_pretrained(directory)
    ConvNextImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]).save_pretrained(directory)
    return directory


def write_features(directory, data):
    """As MMF writes them, with a pickled _info file beside each. Sizes and types vary."""
    rng = np.random.default_rng(0)
    directory.mkdir(exist_ok=True)
    for index, image_path in enumerate(sorted(data.glob("*.png"))):
        regions = rng.normal(size=(1 + index * 7 % 40, FEATURE_SIZE)).astype(["<f2", "<f4", ">f8"][index % 3])
        np.save(directory / f"{image_path.stem}.npy", regions[None] if index % 5 == 0 else np.asfortranarray(regions))
        np.save(directory / f"{image_path.stem}_info.npy", {"num_boxes": len(regions)})
    return directory


def make_grid_reader(resnet):
    model, processor = (
        ResNetModel.from_pretrained(resnet).double(),
        AutoImageProcessor.from_pretrained(resnet, backend="pil"),
    )

    def read_regions(path):
        square = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        pixels = processor(square, do_resize=False, return_tensors="pt").pixel_values
        return model(pixels.double()).last_hidden_state[0].flatten(1).T

    return read_regions


def make_file_reader(directory):
    return lambda path: torch.from_numpy(np.load(directory / f"{path.stem}.npy").astype(float))


@torch.no_grad()
def compute_probabilities(run, backbone, read_regions, texts, images):
    """Returns [samples, classes], computed in float64 one sample at a time."""
    model, tokenizer = VisualBertModel.from_pretrained(backbone).double(), AutoTokenizer.from_pretrained(backbone)
    tensors = {name: tensor.double() for name, tensor in load_file(run / "adapter.safetensors").items()}
    max_length = json.loads((run / "adapter.json").read_text())["max_text_len"]
    results = []
    for text, image in zip(texts, images, strict=True):
        inputs = dict(tokenizer(text or "", truncation=True, max_length=max_length, return_tensors="pt"))
        if image is not None:
            inputs["visual_embeds"] = read_regions(image).reshape(1, -1, model.config.visual_embedding_dim)
        results.append(apply_pooler_head(tensors, model(**inputs).last_hidden_state[0, 0]).softmax(0))
    return torch.stack(results).numpy()
