"""Selects between the two default backbones for custom data, by the language of its texts."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from muap_fast.backbones.hub import fetch_metadata
from muap_fast.backbones.loading import translate_backbone_errors
from muap_fast.backbones.pretrained import is_path
from muap_fast.config.presets import DEFAULT_BACKBONE, MULTILINGUAL_BACKBONE
from muap_fast.config.resolve import resolve_backbone_name
from muap_fast.config.training import TrainOptions
from muap_fast.data.dataset import Dataset
from muap_fast.runtime.console import logger

# The tokenizer of `DEFAULT_BACKBONE` has at least 2.8 letters in a token for English, and at most 2.1 for the other
# languages that were measured.
MIN_LETTERS_PER_TOKEN = 2.3
MAX_SAMPLED_TEXTS = 1000
MAX_SAMPLED_CHARACTERS = 500  # of each text


def _sample_words(texts: Sequence[str | None]) -> list[str]:
    """Returns lowercase words from all parts of `texts`. Digits are omitted, because any tokenizer splits numbers."""
    present_texts = [text for text in texts if text]
    sampled_texts = present_texts[:: 1 + len(present_texts) // MAX_SAMPLED_TEXTS]
    return [word for text in sampled_texts for word in re.findall(r"[^\W\d_]+", text[:MAX_SAMPLED_CHARACTERS].lower())]


def _load_default_tokenizer() -> Tokenizer:
    with translate_backbone_errors(DEFAULT_BACKBONE):
        directory = Path(DEFAULT_BACKBONE) if is_path(DEFAULT_BACKBONE) else fetch_metadata(DEFAULT_BACKBONE, None)
        return Tokenizer.from_file(str(directory / "tokenizer.json"))


def select_backbone_name(options: TrainOptions, dataset: Dataset) -> str:
    """Returns the result of `resolve_backbone_name`, unless that is a default that doesn't suit the texts."""
    name = resolve_backbone_name(options, dataset.benchmark)
    # The factors of --lora-from fit only one backbone.
    is_fixed = options.backbone or options.text_backbone or options.schedule.lora_from or dataset.benchmark
    if is_fixed or name != DEFAULT_BACKBONE:
        return name
    words = _sample_words(dataset.splits["train"].texts)
    if not words:
        return name
    token_count = len(_load_default_tokenizer().encode(" ".join(words), add_special_tokens=False))
    if sum(map(len, words)) >= MIN_LETTERS_PER_TOKEN * token_count:
        return name
    logger.info(
        f"Many words of the texts are not common English ones, so the backbone is {MULTILINGUAL_BACKBONE}. "
        f"For the smaller English one, pass --backbone {DEFAULT_BACKBONE}."
    )
    return MULTILINGUAL_BACKBONE
