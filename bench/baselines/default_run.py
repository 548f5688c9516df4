"""The work of a default run, in transformers, peft and scikit-learn: `python default_run.py DATA BACKBONE OUTPUT`.

It fits a probe, kernel regressions and TF-IDF, trains LoRA, selects on validation, and scores the test split. It is a
script that imports nothing of this project, so that its wall time includes only its own imports.
"""

import csv
import json
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, PreTrainedTokenizerFast, SiglipModel

# These are the engine's defaults.
INVERSE_STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
INITIAL_INVERSE_STRENGTH = 1.0
KERNEL_PENALTY = 0.1  # The engine selects this from eight values.
MAX_LANDMARKS = 4096
TAPPED_STATES = (-4, -2)  # of transformers' `hidden_states`: the inputs of the last and the third-last layer
LORA_LAYER_COUNT = 3
LORA_RANK = 16
EPOCH_COUNT = 2
BATCH_SIZE = 32
MISSING_FRACTION = 0.15  # of an epoch's samples lack the text, and as many the image

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
ENCODING_BATCH_SIZE = 128 if ON_GPU else 32
WORKER_COUNT = min(32, len(os.sched_getaffinity(0))) if ON_GPU else 0  # On a CPU the towers use every core.


class Row(NamedTuple):
    image: Path
    text: str
    label: int


class Features(NamedTuple):
    """Each list has the text tower's array and then the image tower's."""

    pooled: list[np.ndarray]  # [samples, hidden_size], of unit length
    tapped: list[np.ndarray]  # [samples, taps * hidden_size]


@dataclass(frozen=True)
class Collator:
    tokenizer: Any
    image_processor: Any
    text_length: int

    def __call__(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the token ids, the pixels and the labels of `rows`."""
        texts = [row.text.lower() for row in rows]
        token_ids = self.tokenizer(texts, padding="max_length", truncation=True, max_length=self.text_length).input_ids
        images = [Image.open(row.image).convert("RGB") for row in rows]
        pixels = self.image_processor(images, return_tensors="pt").pixel_values.to(DTYPE)
        return torch.tensor(token_ids), pixels, torch.tensor([row.label for row in rows])


def read_rows(table_path: Path) -> list[Row]:
    with table_path.open(newline="") as file:
        return [Row(table_path.parent / row["image"], row["text"], int(row["label"])) for row in csv.DictReader(file)]


def build_loader(rows: Any, collator: Collator, batch_size: int, is_training: bool = False) -> DataLoader[Any]:
    worker_count = min(WORKER_COUNT, len(rows) // batch_size)
    return DataLoader(
        rows,
        batch_size,
        shuffle=is_training,
        collate_fn=collator,
        num_workers=worker_count,
        pin_memory=ON_GPU,
        persistent_workers=is_training and worker_count > 0,
    )


def iter_batches(loader: DataLoader[Any]) -> Iterator[list[Tensor]]:
    for batch in loader:
        yield [tensor.to(DEVICE, non_blocking=True) for tensor in batch]


@torch.inference_mode()
def encode_rows(model: Any, rows: list[Row], collator: Collator) -> Features:
    pooled: list[list[Tensor]] = [[], []]
    tapped: list[list[Tensor]] = [[], []]
    for *inputs, _ in iter_batches(build_loader(rows, collator, ENCODING_BATCH_SIZE)):
        for index, tower in enumerate((model.text_model, model.vision_model)):
            with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
                outputs = tower(inputs[index], output_hidden_states=True)
            pooled[index].append(F.normalize(outputs.pooler_output.float()))
            states = [outputs.hidden_states[position] for position in TAPPED_STATES]
            tapped[index].append(torch.cat([F.layer_norm(state, state.shape[2:]).mean(1) for state in states], 1))
    return Features(*([torch.cat(parts).float().cpu().numpy() for parts in kind] for kind in (pooled, tapped)))


def fit_probes(features: Features, labels: np.ndarray) -> dict[float, Any]:
    """Fits each sample in all three cases. Each fit starts from the previous one."""
    text, image = features.pooled
    inputs = np.block([[text, image], [np.zeros_like(text), image], [text, np.zeros_like(image)]])
    regression = LogisticRegression(max_iter=200, warm_start=True)
    probes = {}
    for inverse_strength in INVERSE_STRENGTHS:
        penalty = {"alpha": 1 / inverse_strength} if hasattr(regression, "alpha") else {"C": inverse_strength}
        probes[inverse_strength] = deepcopy(regression.set_params(**penalty).fit(inputs, np.tile(labels, 3)))
    return probes


def fit_kernel_regressions(features: Features, targets: np.ndarray) -> list[Any]:
    regressions = []
    for inputs in map(np.hstack, zip(*features, strict=True)):
        gamma = 0.5 / inputs.shape[1]
        if len(inputs) <= MAX_LANDMARKS:
            steps = [KernelRidge(KERNEL_PENALTY, kernel="rbf", gamma=gamma)]
        else:
            steps = [Nystroem(gamma=gamma, n_components=MAX_LANDMARKS, random_state=0), Ridge(KERNEL_PENALTY)]
        regressions.append(make_pipeline(StandardScaler(), *steps).fit(inputs, targets))
    return regressions


def fit_tfidf_regression(rows: list[Row], targets: np.ndarray) -> Any:
    words = TfidfVectorizer(sublinear_tf=True)
    ngrams = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(3, 5), min_df=2)
    ridge = Ridge(0.3, solver="sparse_cg", tol=1e-3)
    return make_pipeline(make_union(words, ngrams), ridge).fit([row.text for row in rows], targets)


def train_lora(model: Any, rows: list[Row], collator: Collator, probe: Any) -> tuple[Any, torch.nn.Linear]:
    """Adapts `model` in place. Returns peft's wrapper of it, and the classifier, which starts as `probe`."""
    layer_count = model.config.vision_config.num_hidden_layers
    layers = "|".join(map(str, range(layer_count - LORA_LAYER_COUNT, layer_count)))
    modules = rf".*layers\.({layers})\..*(q_proj|k_proj|v_proj|out_proj|fc1|fc2)"
    peft_model = get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=modules))
    class_count, feature_size = probe.coef_.shape
    head = torch.nn.Linear(feature_size, class_count, device=DEVICE)
    head.load_state_dict({"weight": torch.tensor(probe.coef_), "bias": torch.tensor(probe.intercept_)})
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [{"params": factors, "lr": 1e-3}, {"params": head.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    step_count = EPOCH_COUNT * -(-len(rows) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    rng = np.random.default_rng(0)
    loader = build_loader(rows, collator, BATCH_SIZE, is_training=True)
    for _ in range(EPOCH_COUNT):
        for *inputs, labels in iter_batches(loader):
            missing_towers = rng.random(len(labels)) // MISSING_FRACTION  # 0 or 1 is the index of a skipped tower.
            features = torch.zeros(len(labels), 2, feature_size // 2, device=DEVICE)
            for index, tower in enumerate((model.text_model, model.vision_model)):
                present = torch.from_numpy(np.flatnonzero(missing_towers != index)).to(DEVICE, non_blocking=True)
                if len(present):
                    with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
                        features[present, index] = F.normalize(tower(inputs[index][present]).pooler_output.float())
            F.cross_entropy(head(features.flatten(1)), labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return peft_model, head


class Candidate(NamedTuple):
    is_adapted: bool
    weight: np.ndarray  # [classes, 2 * hidden_size]
    bias: np.ndarray  # [classes]
    kernel_regressions: list[Any]
    tfidf_regression: Any | None

    def compute_accuracy(self, features: Features, rows: list[Row]) -> float:
        scores = np.hstack(features.pooled) @ self.weight.T + self.bias
        for regression, inputs in zip(self.kernel_regressions, zip(*features, strict=True), strict=False):
            scores += 4 * regression.predict(np.hstack(inputs))
        if self.tfidf_regression:
            scores += 4 * self.tfidf_regression.predict([row.text for row in rows])
        return float(np.mean(scores.argmax(1) == [row.label for row in rows]))


def main(data_directory: Path, backbone_directory: Path, output_directory: Path) -> None:
    """The data must have only complete samples, and labels that count from 0 to at least 2."""
    train_rows, val_rows, test_rows = (read_rows(data_directory / f"{name}.csv") for name in ("train", "val", "test"))
    model: Any = SiglipModel.from_pretrained(backbone_directory, dtype=DTYPE)
    model.to(DEVICE)
    collator = Collator(
        PreTrainedTokenizerFast.from_pretrained(backbone_directory),
        AutoImageProcessor.from_pretrained(backbone_directory),
        model.config.text_config.max_position_embeddings,
    )
    labels = np.array([row.label for row in train_rows])
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    tfidf_regression = fit_tfidf_regression(train_rows, targets)
    scored_candidates: list[tuple[float, Candidate]] = []

    def add_candidates(is_adapted: bool, linear_fits: list[tuple[np.ndarray, np.ndarray]], features: Features) -> None:
        val_features = encode_rows(model, val_rows, collator)
        linear_candidates = [Candidate(is_adapted, weight, bias, [], None) for weight, bias in linear_fits]
        linear = max(linear_candidates, key=lambda candidate: candidate.compute_accuracy(val_features, val_rows))
        kernel = linear._replace(kernel_regressions=fit_kernel_regressions(features, targets))
        for candidate in (linear, kernel, kernel._replace(tfidf_regression=tfidf_regression)):
            scored_candidates.append((candidate.compute_accuracy(val_features, val_rows), candidate))

    train_features = encode_rows(model, train_rows, collator)
    probes = fit_probes(train_features, labels)
    add_candidates(False, [(probe.coef_, probe.intercept_) for probe in probes.values()], train_features)
    peft_model, head = train_lora(model, train_rows, collator, probes[INITIAL_INVERSE_STRENGTH])
    lora_fit = head.weight.numpy(force=True), head.bias.numpy(force=True)
    add_candidates(True, [lora_fit], encode_rows(model, train_rows, collator))

    _, selected = max(scored_candidates, key=lambda pair: pair[0])
    output_directory.mkdir()
    if selected.is_adapted:
        peft_model.save_pretrained(output_directory)
    else:
        peft_model.unload()
    (output_directory / "heads.pickle").write_bytes(pickle.dumps(tuple(selected)))
    accuracy = selected.compute_accuracy(encode_rows(model, test_rows, collator), test_rows)
    (output_directory / "metrics.json").write_text(json.dumps({"test": {"accuracy": accuracy}}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
