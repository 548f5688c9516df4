"""Reads the checkpoint of an encoder. Everything that can make it unusable is read before its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from muap_fast.backbones.hub import CONFIG_FILE, PROCESSOR_FILES, TOKENIZER_FILES, fetch_encoder_metadata
from muap_fast.backbones.identity import BackboneIdentity, compute_tokenizer_fingerprint
from muap_fast.backbones.pretrained import is_path, read_config, read_weights, require_config_file
from muap_fast.storage.files import read_json_object

SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "spm.model")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # the hub's commit
    directory: Path
    model_type: str  # from config.json, which is read without importing transformers

    @classmethod
    def from_location(cls, name: str, revision: str | None) -> "Checkpoint":
        directory = Path(name) if is_path(name) else fetch_encoder_metadata(name, revision)
        require_config_file(directory)
        model_type = str(read_json_object(directory / CONFIG_FILE).get("model_type"))
        return cls(name, None if is_path(name) else directory.name, directory, model_type)

    @cached_property
    def config(self) -> Any:
        return read_config(self.directory)

    def _require_any_file(self, file_names: tuple[str, ...], description: str) -> None:
        if not any((self.directory / file_name).is_file() for file_name in file_names):
            raise ValueError(f"it is a {self.model_type} model without {description}")

    def require_tokenizer_files(self) -> None:
        self._require_any_file((*TOKENIZER_FILES, "vocab.json", *SENTENCEPIECE_FILES), "tokenizer files")

    def require_processor_files(self) -> None:
        self._require_any_file(PROCESSOR_FILES, f"an image processor's {PROCESSOR_FILES[0]}")

    def read_model(self) -> Any:
        """A checkpoint that was saved with a task's head may lack the base model's pooler, which then is None."""
        return read_weights(self.name, self.directory, optional_module="pooler")

    def make_identity(self, fingerprint: str, tokenizer: Tokenizer | None = None) -> BackboneIdentity:
        tokenizer_fingerprint = None if tokenizer is None else compute_tokenizer_fingerprint(tokenizer)
        return BackboneIdentity(self.name, self.revision, fingerprint, tokenizer_fingerprint)
