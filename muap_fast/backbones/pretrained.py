"""Reads a model and its tokenizer through transformers, or raises ValueError. It never returns random weights."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from tokenizers import Tokenizer

from muap_fast.backbones.hub import CONFIG_FILE, TOKENIZER_FILES, fetch_metadata, fetch_weights

# `read_model` stores each module's qualified name in this attribute, so that a family does not have to list the names.
MODULE_NAME_ATTRIBUTE = "_muap_qualified_name"


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hides the list of unused pre-training heads and the progress bars of local reads.

    It hides the hub's progress bars too, so nothing may be downloaded inside it.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def is_path(name: str) -> bool:
    """Returns whether `name` refers to the file system instead of the hub."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name.partition("/")[0]).exists()


class CheckpointLayout(Protocol):
    """The part of a `BackboneFamily` that says which files its checkpoints have."""

    reads_image_processor: ClassVar[bool]

    def get_fallback_tokenizer(self, config: Any) -> str | None: ...


class PretrainedModel(NamedTuple):
    name: str
    revision: str | None  # the hub's commit
    model: Any  # transformers' base model: frozen, float32 and on the CPU. Its weights may be memory-mapped.
    tokenizer: Tokenizer  # without padding or truncation
    tokenizer_class: str | None
    pad_id: int | None
    directory: Path


def require_config_file(directory: Path) -> None:
    if not directory.is_dir():
        raise ValueError("there is no such directory")
    if not (directory / CONFIG_FILE).is_file():
        raise ValueError(f"it has no {CONFIG_FILE}")


def read_config(directory: Path) -> Any:
    from transformers import AutoConfig

    require_config_file(directory)
    with silence_transformers():
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def read_weights(name: str, directory: Path, optional_module: str | None = None) -> Any:
    """Returns the `model` of a `PretrainedModel`. Its attribute `optional_module` is None if that has no weights."""
    import torch
    from transformers import AutoModel

    from muap_fast.runtime.seeding import INIT_LOCK

    if not is_path(name):
        fetch_weights(name, directory)
    with INIT_LOCK, silence_transformers():
        model, report = AutoModel.from_pretrained(
            directory,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            # Otherwise transformers downloads and runs kernels from the hub: its own, or those that the config names.
            use_kernels=False,
            attn_implementation=None,
        )
    if mismatched_names := sorted(entry[0] for entry in report["mismatched_keys"]):
        raise ValueError(f"{mismatched_names[0]} has another shape than its {CONFIG_FILE} says")
    missing_names = sorted(report["missing_keys"])
    if optional_module and {missing_name.partition(".")[0] for missing_name in missing_names} == {optional_module}:
        setattr(model, optional_module, None)
    elif missing_names:
        raise ValueError(f"it lacks {len(missing_names)} of its weights, including {missing_names[0]}")
    for module_name, module in model.named_modules():
        setattr(module, MODULE_NAME_ATTRIBUTE, module_name)
    return model.requires_grad_(False).eval()


def read_model(
    name: str, revision: str | None, model_types: Container[str], model_types_without_processor: Container[str] = ()
) -> tuple[Any, Path, str | None]:
    """Returns the `model`, `directory` and `revision` of a `PretrainedModel` whose type is in `model_types`."""
    is_on_hub = not is_path(name)
    directory = fetch_metadata(name, revision, model_types_without_processor) if is_on_hub else Path(name)
    model_type = read_config(directory).model_type
    if model_type not in model_types:
        raise ValueError(f"it is a {model_type} model")
    return read_weights(name, directory), directory, directory.name if is_on_hub else None


def _find_tokenizer_directory(directory: Path, fallback_name: str | None) -> Path:
    if fallback_name is None or any((directory / file_name).exists() for file_name in TOKENIZER_FILES):
        return directory
    try:
        return fetch_metadata(fallback_name, None)
    except Exception as error:  # The hub's client raises many unrelated types.
        message = f"it has no tokenizer files, and the hub didn't serve those of {fallback_name}: copy them in"
        raise ValueError(message) from error


def read_tokenizer(directory: Path, vocab_size: int) -> tuple[Any, str | None]:
    """Returns transformers' tokenizer, and the name of the class that the checkpoint asks for."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    class_name = get_tokenizer_config(directory).get("tokenizer_class")
    needs_sentencepiece = class_name == "SiglipTokenizer"  # Its checkpoints have a tokenizer.json too.
    if needs_sentencepiece and not (directory / "tokenizer.json").is_file():
        raise ValueError("it has no tokenizer.json: copy that from the SigLIP that it was derived from")
    loader = PreTrainedTokenizerFast if needs_sentencepiece else AutoTokenizer
    with silence_transformers():
        tokenizer = loader.from_pretrained(directory, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    if len(tokenizer) > vocab_size:
        raise ValueError(f"its tokenizer has {len(tokenizer)} tokens and its weights {vocab_size}")
    return tokenizer, class_name


def read_pretrained(name: str, revision: str | None, layouts: Mapping[str, CheckpointLayout]) -> PretrainedModel:
    """Reads the checkpoint `name`, whose model type must be a key of `layouts`."""
    without_processor = [model_type for model_type, layout in layouts.items() if not layout.reads_image_processor]
    model, directory, revision = read_model(name, revision, layouts, without_processor)
    config = model.config
    fallback_name = layouts[config.model_type].get_fallback_tokenizer(config)
    tokenizer_directory = _find_tokenizer_directory(directory, fallback_name)
    wrapper, class_name = read_tokenizer(tokenizer_directory, config.get_text_config().vocab_size)
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return PretrainedModel(name, revision, model, tokenizer, class_name, wrapper.pad_token_id, directory)


def require_start_and_end_tokens(tokenizer: Tokenizer) -> None:
    if len(tokenizer.encode("").ids) != 2:
        raise ValueError("its tokenizer doesn't put a start and an end token, such as [CLS] and [SEP], around a text")
