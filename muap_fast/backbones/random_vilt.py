"""An untrained ViLT of any size, generated for the demo, the tests and the benchmarks."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from muap_fast.backbones.pretrained import silence_transformers
from muap_fast.runtime.seeding import seed_global_generators

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def save_with_random_weights(model_class: Any, config: Any, directory: Path, seed: int = 0) -> None:
    """Norms and biases are random too, so that a test notices if one is omitted."""
    with seed_global_generators(seed), torch.no_grad(), silence_transformers():
        model = model_class(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name.lower():
                parameter.normal_(mean=float(name.endswith("weight")), std=0.1)
            elif re.search(r"(dense|query|key|value|projection|proj|fc\d|head|patch_embedding).weight$", name):
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(std=1.0 if "word" in name else 0.2)
        model.save_pretrained(directory)
    shutil.copymode(directory / "config.json", directory / "model.safetensors")  # It is written with mode 600.


def write_random_vilt(directory: Path, words: Iterable[str], seed: int = 0, **sizes: Any) -> None:
    """Saves a model with the vocabulary `words`. `sizes` are keywords of `ViltConfig`."""
    from transformers import BertTokenizer, ViltConfig, ViltModel

    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *words]))}
    save_with_random_weights(ViltModel, ViltConfig(vocab_size=len(vocabulary), **sizes), directory, seed)
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
