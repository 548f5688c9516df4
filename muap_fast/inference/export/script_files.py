"""Writes the files that accompany the ONNX model: the script, and what it needs to prepare the model's inputs."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from muap_fast.artifacts.adapter import Adapter
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.inference.export.bundling import build_script, build_server_script
from muap_fast.inference.export.predict import SETTINGS_FILE, TOKENIZER_FILE
from muap_fast.inference.predictor import Predictor
from muap_fast.modalities.modality import IMAGE
from muap_fast.model.ensemble_head import TERM_VOCABULARY
from muap_fast.storage.files import write_json

SCRIPT_FILE = "predict.py"
SERVER_FILE = "serve.py"
REQUIREMENTS_FILE = "requirements.txt"
DEPENDENCIES = ("numpy>=2.6,<3", "onnxruntime>=1.32,<2", "pillow>=13.1,<14", "tokenizers>=1.0.1,<2")
IMAGE_SETTINGS = ("image_size", "patch_size", "mode", "filter", "uncropped_side")  # parameters of `resize_image`
SERVER_DEPENDENCIES = ("fastapi>=0.172,<1", "python-multipart>=0.0.38,<1", "uvicorn>=0.59,<1")
SCIPY_DEPENDENCY = "scipy>=1.18,<2"  # Only an adapter with "no photo" images or TF-IDF terms needs it.


def _describe_terms(adapter: Adapter) -> dict[str, Any] | None:
    """Returns the arguments of `TermVectorizer`, or None if the adapter has no terms."""
    if TERM_VOCABULARY not in adapter.vocabularies:
        return None
    return {"terms": adapter.vocabularies[TERM_VOCABULARY], "idf": adapter.tensors["tfidf.idf"].tolist()}


def _make_settings(predictor: Predictor, precision: str) -> dict[str, Any]:
    """Returns the content of predict.json."""
    assert isinstance(predictor.embedding, ImageEmbedding)
    adapter = predictor.adapter
    model = predictor.model
    decode_config = predictor.embedding.decode_config
    (image_tower,) = (tower for tower in model.encoder.towers if IMAGE in tower.modalities)
    reads_placeholder = not (image_tower.is_unimodal or image_tower.format.views)
    # If the model does not attend to a missing image's patches, one patch is enough to fill the input.
    attends_to_white_image = reads_placeholder and model.options.placeholder == "white"
    has_full_size = attends_to_white_image or adapter.extra_schema.image_columns  # A sample's images have one size.
    return {
        "adapter_sha256": adapter.sha256,
        "precision": precision,
        "labels": predictor.labels,
        "multilabel": adapter.labels.multilabel,
        "decisions": adapter.decisions,
        "special_tokens_as_text": model.backbone.tokenizer.encode_special_tokens,  # tokenizer.json omits this.
        "modalities": adapter.modalities,
        "placeholder_images": [placeholder.model_dump() for placeholder in adapter.placeholder_images],
        "literal_texts": adapter.data.get("literal_texts", False),
        "conversion": {name: getattr(decode_config, name) for name in ("image_bits", "background", "min_peak_value")},
        "image": {name: getattr(decode_config, name) for name in IMAGE_SETTINGS},
        "placeholder_size": decode_config.image_size if has_full_size else decode_config.patch_size,
        "tfidf": _describe_terms(adapter),
        **({"extras": adapter.extra_schema.to_json()} if adapter.extra_schema else {}),
    }


def _write_tokenizer(predictor: Predictor, path: Path) -> None:
    """Writes a copy of the backbone's tokenizer that truncates at the adapter's `max_text_len`."""
    tokenizer = Tokenizer.from_str(predictor.model.backbone.tokenizer.to_str())
    assert predictor.model.options.max_text_len is not None
    tokenizer.enable_truncation(predictor.model.options.max_text_len)
    tokenizer.save(str(path))


def write_script_files(predictor: Predictor, directory: Path, precision: str = "fp32") -> None:
    """Writes the scripts, their requirements, their settings and the tokenizer into `directory`."""
    _write_tokenizer(predictor, directory / TOKENIZER_FILE)
    write_json(directory / SETTINGS_FILE, _make_settings(predictor, precision))
    (directory / SCRIPT_FILE).write_text(build_script(), encoding="utf-8")
    (directory / SERVER_FILE).write_text(build_server_script(), encoding="utf-8")
    dependencies = [*DEPENDENCIES, *SERVER_DEPENDENCIES]
    if predictor.adapter.placeholder_images or predictor.adapter.vocabularies:
        dependencies.append(SCIPY_DEPENDENCY)
    (directory / REQUIREMENTS_FILE).write_text("\n".join(dependencies) + "\n", encoding="utf-8")
