"""Compares rules for multi-label decision thresholds by cross-validation. It reads no test split, and no backbone.

python -m bench.thresholds runs/data/apps runs/data/tabler runs/data/openmoji

Each sample gets out-of-fold logits from a logistic regression on its text's TF-IDF and its image's thumbnail, with 70%
of the samples lacking one of them. A rule is fitted on a random part of the samples, and scored on a disjoint half. A
data set with one label a sample gets its texts' keywords as labels, and keeps only the names as texts.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import normalize

from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.evaluation.thresholds import DEFAULT_SHRINKAGE, ThresholdFitter
from muap_fast.evaluation.weighted_metrics import compute_weighted_metrics
from muap_fast.modalities.image.preprocessing import make_preview
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.runtime.library_versions import set_inverse_strength
from muap_fast.storage.markdown import format_markdown_table

CASE_SHARES = (0.3, 0.35, 0.35)
MIN_KEYWORD_SHARE = 0.014
INVERSE_STRENGTH = 30.0
VALIDATION_SIZES = (40, 125)  # and half of the samples
REPETITION_COUNT = 10


class Scored(NamedTuple):
    logits: np.ndarray  # [samples, classes]
    targets: np.ndarray  # [samples, classes]
    cases: np.ndarray  # [samples]

    def select_samples(self, indices: np.ndarray) -> "Scored":
        return Scored(*(array[indices] for array in self))


def read_samples(directory: Path) -> tuple[list[str], list[Any], np.ndarray]:
    """Returns the texts, the images and the targets [samples, classes] of the training and validation splits."""
    dataset = read_dataset(DatasetOptions(data=str(directory)))
    splits = [dataset.splits[name] for name in ("train", "val")]
    texts = [text or "" for split in splits for text in split.texts]
    images = [image for split in splits for image in split.images]
    if dataset.multilabel:
        return texts, images, np.concatenate([dataset.encode_targets(name) for name in ("train", "val")])
    keyword_sets = [set(text.partition(". ")[2].split(", ")) for text in texts]
    counts = Counter(chain.from_iterable(keyword_sets))
    labels = sorted(name for name, count in counts.items() if name and count >= MIN_KEYWORD_SHARE * len(texts))
    targets = np.array([[label in keywords for label in labels] for keywords in keyword_sets], np.uint8)
    return [text.partition(". ")[0] for text in texts], images, targets


def compute_features(texts: Sequence[str], images: Sequence[Any], cases: np.ndarray) -> np.ndarray:
    terms = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4), sublinear_tf=True).fit_transform(texts)
    text_features = normalize(TruncatedSVD(192, n_iter=3, random_state=0).fit_transform(terms))
    pixels = np.array([np.asarray(make_preview(image, 48).resize((12, 12))).ravel() for image in images], np.float32)
    image_features = normalize(PCA(48, random_state=0).fit_transform(pixels))
    blocks = [text_features * TEXT.is_present(cases)[:, None], image_features * IMAGE.is_present(cases)[:, None]]
    return np.hstack([*blocks, np.eye(len(CASE_SHARES))[cases] / 2]).astype(np.float32)


def predict_out_of_fold(features: np.ndarray, targets: np.ndarray, class_weight: str | None) -> np.ndarray:
    classifier = set_inverse_strength(LogisticRegression(class_weight=class_weight, max_iter=1000), INVERSE_STRENGTH)
    folds = KFold(4, shuffle=True, random_state=0)
    predict_class = partial(cross_val_predict, classifier, features, cv=folds, method="decision_function")
    return np.stack([predict_class(class_targets) for class_targets in targets.T], axis=1)


def compute_macro_f1(scored: Scored, thresholds: np.ndarray) -> float:
    """`thresholds` are logits that broadcast to [cases, classes]."""
    margins = scored.logits - np.broadcast_to(thresholds, (len(CASE_SHARES), scored.logits.shape[1]))[scored.cases]
    return compute_weighted_metrics(margins, scored.targets, np.ones((1, len(margins))))["f1_macro"].item()


def search_shared_threshold(scored: Scored) -> np.ndarray:
    return max(np.arange(-5, 5, 0.25), key=partial(compute_macro_f1, scored))


def search_class_thresholds(scored: Scored) -> np.ndarray:
    """Returns each class's threshold with the best F1 on `scored`, or 0 for a class without a label there."""
    order = np.argsort(-scored.logits, axis=0)
    logits, targets = (np.take_along_axis(array, order, 0) for array in (scored.logits, scored.targets))
    best_ranks = (targets.cumsum(0) / (np.arange(1, len(targets) + 1)[:, None] + targets.sum(0))).argmax(0)
    midpoints = (logits + np.vstack([logits[1:], logits[-1:] - 1])) / 2
    return np.where(targets.any(0), midpoints[best_ranks, np.arange(len(best_ranks))], 0)


def search_case_thresholds(scored: Scored) -> np.ndarray:
    return np.array([search_class_thresholds(scored.select_samples(scored.cases == case)) for case in range(3)])


def fit_shrunk_thresholds(scored: Scored, shrinkage: float) -> np.ndarray:
    fitter = ThresholdFitter(scored.logits, scored.targets, np.ones(len(scored.cases)), scored.cases, len(CASE_SHARES))
    return fitter.fit_thresholds(shrinkage=shrinkage)


RULES: dict[str, Callable[[Scored], np.ndarray]] = {
    "0.5": lambda scored: np.zeros(1),
    "The best shared threshold": search_shared_threshold,
    "The best for each class": search_class_thresholds,
    "The best for each class and case": search_case_thresholds,
    **{
        f"Ours, shrinkage {shrinkage:g}": partial(fit_shrunk_thresholds, shrinkage=shrinkage)
        for shrinkage in (0, 3, DEFAULT_SHRINKAGE, 30, 100)
    },
}


def score_rules(scored: Scored, validation_size: int) -> dict[str, float]:
    """Returns each rule's mean macro F1 in percent."""
    rng = np.random.default_rng(0)
    scores: dict[str, float] = defaultdict(float)
    for _ in range(REPETITION_COUNT):
        order = rng.permutation(len(scored.cases))
        validation = scored.select_samples(order[:validation_size])
        held_out = scored.select_samples(order[len(order) // 2 :])
        for name, fit_rule in RULES.items():
            scores[name] += 100 * compute_macro_f1(held_out, fit_rule(validation)) / REPETITION_COUNT
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--class-weight", choices=["balanced"])
    arguments = parser.parse_args()
    columns = {}
    for directory in arguments.data:
        texts, images, targets = read_samples(directory)
        print(f"{directory.name}: {len(targets):,} samples, {targets.shape[1]} labels")
        cases = np.random.default_rng(0).choice(len(CASE_SHARES), len(targets), p=CASE_SHARES)
        logits = predict_out_of_fold(compute_features(texts, images, cases), targets, arguments.class_weight)
        for size in (*VALIDATION_SIZES, len(targets) // 2):
            columns[f"{directory.name}, {size:,}"] = score_rules(Scored(logits, targets, cases), size)
    columns["Mean"] = {name: float(np.mean([column[name] for column in columns.values()])) for name in RULES}
    rows = [[name, *(f"{column[name]:.1f}" for column in columns.values())] for name in RULES]
    print(format_markdown_table(["Rule", *columns], rows))


if __name__ == "__main__":
    main()
