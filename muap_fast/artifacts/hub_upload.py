"""Uploads a run's adapter and model card to a repository on the Hugging Face Hub, and none of its other files."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import validate_repo_id

from muap_fast.artifacts.adapter import load_adapter
from muap_fast.artifacts.model_card import render_model_card
from muap_fast.artifacts.stored_metrics import load_metrics
from muap_fast.errors import ArtifactError, ConfigError, OutputError
from muap_fast.runtime.console import logger
from muap_fast.storage.files import read_bytes
from muap_fast.storage.outputs import is_replaceable
from muap_fast.storage.run_files import ADAPTER, ADAPTER_TENSORS, METRICS, MODEL_CARD

MAX_CARD_BYTES = 2**24


def _collect_files(run_directory: Path, repo_id: str, card_path: Path | None) -> dict[str, bytes]:
    """Returns the content of each file to upload, by name."""
    if not (run_directory / METRICS).is_file():
        raise ArtifactError(f"{run_directory} has no {METRICS}: pass the directory of a finished run")
    # The sketch would tell anyone who has an image whether training saw it, and prediction doesn't read it.
    adapter = replace(load_adapter(str(run_directory.absolute())), trained_on=None)
    with TemporaryDirectory() as directory:
        adapter.save(Path(directory))  # This replaces the absolute backbone path of an older format.
        files = {name: Path(directory, name).read_bytes() for name in (ADAPTER, ADAPTER_TENSORS)}
    if card_path is not None:
        return files | {MODEL_CARD: read_bytes(card_path, MAX_CARD_BYTES, ConfigError)}
    if not is_replaceable(run_directory / MODEL_CARD, "train"):
        logger.info(f"The card is generated anew. To upload {run_directory / MODEL_CARD} instead, pass it as --card")
    return files | {MODEL_CARD: render_model_card(adapter, load_metrics(run_directory), repo_id).encode()}


def push_run(run_directory: Path, repo_id: str, *, private: bool, card_path: Path | None, token: str | None) -> str:
    """Creates the repository if it is missing, commits the files, and returns the repository's URL."""
    if not isinstance(private, bool):  # To the hub's client, None means the account's default, which is public.
        raise ConfigError(f"private must be True or False, not {private!r}")
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise ConfigError(f"the repository's id must have the form OWNER/NAME: {error}") from None
    if "/" not in repo_id:
        raise ConfigError(f"the repository's id must have the form OWNER/NAME, not {repo_id!r}")
    files = _collect_files(run_directory, repo_id, card_path)
    api = HfApi(token=token)
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        is_private = api.model_info(repo_id).private
        if private and not is_private:
            raise OutputError(f"{repo_id} exists and is public: pass `--public` (`private=False`) to upload to it")
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo_id, operations, commit_message="Upload the adapter and its model card")
    except OutputError:
        raise
    except Exception as error:  # The hub's client raises many unrelated types.
        raise OutputError(f"can't upload to {repo_id}: {' '.join(str(error).split())}") from error
    logger.info(f"Uploaded {', '.join(files)} to the {'private' if is_private else 'public'} repository {repo_id}")
    return str(url)
