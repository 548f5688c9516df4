"""Writes an untrained SigLIP, CLIP, BERT or ViT of any size, in the hub's layout, for the benchmarks and the tests."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from muap_fast.backbones.pretrained import silence_transformers
from muap_fast.backbones.random_vilt import SPECIAL_TOKENS, save_with_random_weights


def write_random_siglip(
    directory: Path, words: Iterable[str], text_config: Mapping[str, Any], vision_config: Mapping[str, Any]
) -> None:
    """The tokenizer has one token for each of `words`."""
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipImageProcessorPil, SiglipModel

    vocabulary = {word: token_id for token_id, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    with silence_transformers():
        config: Any = SiglipConfig(
            text_config={"vocab_size": len(vocabulary), **text_config}, vision_config=dict(vision_config)
        )
        save_with_random_weights(SiglipModel, config, directory)
        fast_tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")
        fast_tokenizer.save_pretrained(directory)
        image_size = config.vision_config.image_size
        SiglipImageProcessorPil(size={"height": image_size, "width": image_size}).save_pretrained(directory)


def write_random_clip(
    directory: Path, text_config: Mapping[str, Any], vision_config: Mapping[str, Any], projection_dim: int
) -> None:
    """The tokenizer has no merges, so each token is one byte."""
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel, CLIPTokenizer

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{character}</w>" for character in alphabet), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    token_config = {
        "vocab_size": len(vocabulary),
        "bos_token_id": vocabulary["<|startoftext|>"],
        "eos_token_id": vocabulary["<|endoftext|>"],
    }
    with silence_transformers():
        config: Any = CLIPConfig(
            text_config={**token_config, **text_config},
            vision_config=dict(vision_config),
            projection_dim=projection_dim,
        )
        save_with_random_weights(CLIPModel, config, directory)
        CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
        image_size = config.vision_config.image_size
        processor_config: Any = {
            "size": {"shortest_edge": image_size},
            "crop_size": {"height": image_size, "width": image_size},
        }
        CLIPImageProcessorPil(**processor_config).save_pretrained(directory)


def write_random_bert(directory: Path, words: Iterable[str], config: Mapping[str, Any]) -> None:
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = {word: token_id for token_id, word in enumerate([*SPECIAL_TOKENS, *words])}
    save_with_random_weights(BertModel, BertConfig(vocab_size=len(vocabulary), **config), directory)
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)


def write_random_vit(directory: Path, config: Mapping[str, Any]) -> None:
    from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

    save_with_random_weights(ViTModel, ViTConfig(**config), directory)
    image_size = config["image_size"]
    ViTImageProcessorPil(size={"height": image_size, "width": image_size}).save_pretrained(directory)
