"""Loads a text encoder: on the fused kernels if they support it, and otherwise as frozen features."""

from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer, normalizers, processors

from muap_fast.backbones.conversion import UnsupportedArchitectureError
from muap_fast.backbones.encoders.bert import convert_bert, get_position_count
from muap_fast.backbones.encoders.checkpoint import Checkpoint
from muap_fast.backbones.encoders.encoder import TextEncoder
from muap_fast.backbones.encoders.frozen import wrap_text_model
from muap_fast.backbones.encoders.sentence_config import SentenceConfig, read_sentence_config
from muap_fast.backbones.pretrained import read_tokenizer
from muap_fast.runtime.device_config import DeviceConfig

DEFAULT_MAX_LENGTH = 512  # for a model whose sentence-transformers files give no limit
MAX_LENGTH = 4096  # the upper bound of --max-text-len


def _append_end_token(tokenizer: Tokenizer, end_token: str | None) -> None:
    """A text must have at least one token, and truncation keeps its last one. A decoder's tokenizer may add none."""
    encoding = tokenizer.encode("a")
    if encoding.special_tokens_mask[-1]:
        return
    if end_token is None:
        raise ValueError("its tokenizer has no end token, such as [SEP] or </s>")
    start_tokens = tokenizer.encode("").tokens
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start_tokens, "$A", end_token],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {*start_tokens, end_token}],
    )


def _configure_tokenizer(wrapper: Any, sentence_config: SentenceConfig) -> Tokenizer:
    """`wrapper` is transformers' tokenizer."""
    if not hasattr(wrapper, "backend_tokenizer"):
        raise ValueError(f"its tokenizer, {type(wrapper).__name__}, has no tokenizer.json form")
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # A text that quotes a special token keeps it as text.
    steps: list[Any] = []
    if sentence_config.prefix:
        steps.append(normalizers.Prepend(sentence_config.prefix))
    if sentence_config.lowercases:
        steps.append(normalizers.Lowercase())
    if steps:
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    _append_end_token(tokenizer, wrapper.eos_token)
    return tokenizer


def load_text_encoder(checkpoint: Checkpoint, device_config: DeviceConfig) -> TextEncoder:
    """Raises ValueError, with a message that completes "can't load the text backbone: ", if it is unusable."""
    checkpoint.require_tokenizer_files()
    if checkpoint.model_type.startswith("siglip"):
        raise ValueError("its text tower needs padded texts, which only a whole SigLIP of fixed resolution gets")
    sentence_config = read_sentence_config(checkpoint.directory)
    text_config = checkpoint.config.get_text_config()
    wrapper, _ = read_tokenizer(checkpoint.directory, text_config.vocab_size)
    tokenizer = _configure_tokenizer(wrapper, sentence_config)
    model = checkpoint.read_model()

    max_length = sentence_config.max_length or min(wrapper.model_max_length, DEFAULT_MAX_LENGTH)
    max_length = min(max_length, get_position_count(model) or MAX_LENGTH, MAX_LENGTH)
    sentence_config = replace(sentence_config, max_length=max_length)
    try:
        return convert_bert(checkpoint, model, tokenizer, sentence_config, device_config)
    except UnsupportedArchitectureError as error:
        return wrap_text_model(checkpoint, model, tokenizer, sentence_config, device_config, reason=str(error))
