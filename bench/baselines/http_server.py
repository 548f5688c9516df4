"""A SigLIP probe served by FastAPI around transformers: `python -m bench.baselines.http_server MODE BACKBONE RUN`.

In the mode "unbatched", each request is a batch. Requests are decoded concurrently and take turns on the model, since
concurrent forward passes would compete for the same cores. The mode "batched" puts the same model behind the server
of `muap serve`, which separates the gain of dynamic batching from that of the engine.
"""

import base64
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from fastapi import FastAPI
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, PreTrainedTokenizerFast, SiglipModel

from muap_fast.data.extra_schema import NO_EXTRAS
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.inference.serving.api import Sample
from muap_fast.inference.serving.server import open_listener, run_app, run_server
from muap_fast.inference.serving.settings import ServerSettings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


class TransformersPredictor:
    """Computes the probe in `run_directory` for complete samples."""

    def __init__(self, backbone_directory: Path, run_directory: Path) -> None:
        self._model: Any = SiglipModel.from_pretrained(backbone_directory, dtype=DTYPE)
        self._model.to(DEVICE)
        self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(backbone_directory)
        self._tokenizer.backend_tokenizer.enable_truncation(self._text_length)
        self._tokenizer.backend_tokenizer.enable_padding(length=self._text_length, pad_id=self._tokenizer.pad_token_id)
        self._image_processor = AutoImageProcessor.from_pretrained(backbone_directory)
        self._head = load_file(run_directory / "adapter.safetensors", DEVICE)
        self._lock = Lock()
        self.decision_rule = DecisionRule(json.loads((run_directory / "adapter.json").read_text())["labels"], False)
        self.extra_schema = NO_EXTRAS

    @property
    def _text_length(self) -> int:
        return self._model.config.text_config.max_position_embeddings

    @torch.inference_mode()
    def predict(self, texts: Sequence[Any], images: Sequence[Any]) -> list[dict[str, Any]]:
        token_ids = torch.tensor([self._tokenizer.backend_tokenizer.encode(text.lower()).ids for text in texts])
        rgb_images = [Image.open(io.BytesIO(image)).convert("RGB") for image in images]
        pixels = self._image_processor(rgb_images, return_tensors="pt").pixel_values
        with self._lock:
            text_features = self._model.text_model(token_ids.to(DEVICE)).pooler_output
            image_features = self._model.vision_model(pixels.to(DEVICE, DTYPE)).pooler_output
            features = F.normalize(torch.stack([text_features, image_features], 1).float(), dim=2)
            features = (features - self._head["feature_mean"]) / self._head["feature_scale"]
            features = torch.cat([features.sum(1), features.flatten(1)], 1)  # [samples, 3 * hidden_size]
            logits = F.linear(features, self._head["classifier.weight"], self._head["classifier.bias"])
            probabilities = logits.softmax(1).cpu().numpy()
        ids = [str(index) for index in range(len(texts))]
        return self.decision_rule.make_rows(ids, ["complete"] * len(ids), probabilities)


def create_unbatched_app(predictor: TransformersPredictor) -> FastAPI:
    app = FastAPI()

    @app.post("/predict")
    def predict_samples(body: dict[str, list[Sample]]) -> dict[str, Any]:
        samples = body["samples"]
        images = [base64.b64decode(sample.image or "") for sample in samples]
        return {"predictions": predictor.predict([sample.text for sample in samples], images)}

    return app


def main(mode: str, backbone_directory: str, run_directory: str) -> None:
    predictor = TransformersPredictor(Path(backbone_directory), Path(run_directory))
    settings = ServerSettings(port=0)
    if mode == "batched":
        run_server(lambda: predictor, ValueError, settings)
    else:
        run_app(create_unbatched_app(predictor), open_listener(settings.host, settings.port))


if __name__ == "__main__":
    main(*sys.argv[1:])
