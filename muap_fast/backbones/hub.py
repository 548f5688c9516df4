"""Downloads files from the hub. transformers is then given a directory, so it never uses the network itself.

It would retry for most of a minute when offline, and start a conversion that downloads the weights twice.
"""

from collections.abc import Container, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars

from muap_fast.runtime.console import logger
from muap_fast.storage.files import read_json_object

CONFIG_FILE = "config.json"
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")  # Either one defines a tokenizer.
TOKENIZER_PATTERNS = ("tokenizer*.json", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
METADATA_PATTERNS = (CONFIG_FILE, *TOKENIZER_PATTERNS, *PROCESSOR_FILES)
# The files of sentence-transformers, and SentencePiece models.
ENCODER_PATTERNS = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[0-9]_Pooling/*", "[0-9]_Dense/*", "*.model"),
)


def _find_cached_snapshot(name: str, revision: str | None, file_names: Sequence[str]) -> Path | None:
    """Returns the directory of the snapshot if the hub's cache has any of `file_names`."""
    for file_name in file_names:
        path = try_to_load_from_cache(name, file_name, revision=revision)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _has_cached_metadata(name: str, snapshot: Path, model_types_without_processor: Container[str]) -> bool:
    if not _find_cached_snapshot(name, snapshot.name, TOKENIZER_FILES):
        return False
    if _find_cached_snapshot(name, snapshot.name, PROCESSOR_FILES):
        return True
    if not _find_cached_snapshot(name, snapshot.name, [CONFIG_FILE]):
        return False
    return str(read_json_object(snapshot / CONFIG_FILE).get("model_type")) in model_types_without_processor


def _fetch_small_files(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    with disable_progress_bars():  # The client would show one at every load, even if it downloads nothing.
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


def fetch_metadata(name: str, revision: str | None, model_types_without_processor: Container[str] = ()) -> Path:
    """Returns a snapshot's directory, which is named after its commit, with the config, tokenizer and processor."""
    snapshot = _find_cached_snapshot(name, revision, WEIGHT_FILES)
    if snapshot and snapshot.name == revision and _has_cached_metadata(name, snapshot, model_types_without_processor):
        return snapshot  # A commit never changes, so no request is needed.
    return _fetch_small_files(name, revision, METADATA_PATTERNS)


def fetch_encoder_metadata(name: str, revision: str | None) -> Path:
    """Like `fetch_metadata`, for a model whose files only the repository's listing reveals.

    The client caches that listing for each commit, so it needs no request once it has fetched a `revision`.
    """
    return _fetch_small_files(name, revision, [*METADATA_PATTERNS, *ENCODER_PATTERNS])


def fetch_weights(name: str, snapshot: Path) -> None:
    """Downloads the weights into `snapshot`, in the first of `WEIGHT_FILES` that the repository has."""
    if _find_cached_snapshot(name, snapshot.name, WEIGHT_FILES):
        return
    logger.info(f"Fetching the weights of {name}")
    for file_name in WEIGHT_FILES:
        shard_pattern = file_name.replace(".", "-*-of-*.")
        # The config is included because the client warns if no file matches.
        patterns = [CONFIG_FILE, file_name, f"{file_name}.index.json", shard_pattern]
        snapshot_download(name, revision=snapshot.name, allow_patterns=patterns)
        if any(snapshot.glob(f"{file_name}*")):
            return
