"""The text baseline: a linear classifier on the TF-IDF of every word in the training texts."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from muap_fast.evaluation.cross_fit import Folds
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.evaluation.selection import select_best, validate_logits
from muap_fast.modalities.modality import TEXT
from muap_fast.modalities.terms import WORD_PATTERN
from muap_fast.runtime.library_versions import set_inverse_strength
from muap_fast.training.baselines import Baseline, Omission, compute_prior_logits, subsample_indices
from muap_fast.training.inputs import TrainingInputs

# Logistic regression holds several dense [words, classes] arrays. Above this size, an SVM is fitted class by class.
MAX_REGRESSION_WEIGHTS = 2**22
REGRESSION_TOLERANCE = 1e-5
SVM_TOLERANCE = 0.1  # LIBLINEAR's default for its dual solver.


@dataclass(frozen=True)
class _Problem:
    """The data of a linear classification problem."""

    train_features: Any  # sparse [training samples, words]
    train_targets: np.ndarray
    scored_features: Any  # sparse [scored samples, words]: the samples of the other splits, concatenated
    prior_logits: np.ndarray  # [classes]. A label that is constant in `train_targets` keeps its prior logit.
    class_weight: str | None  # scikit-learn's parameter


@contextmanager
def _ignore_solver_warnings() -> Iterator[None]:
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes|.*[Ll]ine [Ss]earch")
        yield


def _fit_regressions(problem: _Problem, inverse_strengths: Sequence[float]) -> Iterator[np.ndarray]:
    """Yields the logits [scored samples, classes] for each of `inverse_strengths`, with warm starts."""
    from sklearn.linear_model import LogisticRegression

    targets = problem.train_targets
    is_multilabel = targets.ndim == 2
    # A multi-label task has one binary regression for each label. Any other task has one multinomial regression.
    target_columns = list(targets.T) if is_multilabel else [targets]
    regressions = {
        index: LogisticRegression(
            solver="newton-cg", tol=REGRESSION_TOLERANCE, class_weight=problem.class_weight, warm_start=True
        )
        for index, column in enumerate(target_columns)
        if column.min() < column.max()
    }
    for inverse_strength in inverse_strengths:
        weights = np.zeros((problem.train_features.shape[1], len(problem.prior_logits)), np.float32)
        biases = problem.prior_logits.copy()
        for index, regression in regressions.items():
            set_inverse_strength(regression, inverse_strength)
            with _ignore_solver_warnings():
                regression.fit(problem.train_features, target_columns[index])
            if is_multilabel:
                weights[:, index] = regression.coef_[0]
                biases[index] = regression.intercept_[0]
            else:
                # The classes that `targets` does not contain are ranked below the fitted ones.
                biases -= problem.prior_logits.max() + np.log(len(targets))
                biases[regression.classes_] = 0
                # With two classes, scikit-learn has coefficients for the second only.
                class_indices = regression.classes_[-len(regression.coef_) :]
                weights[:, class_indices] = regression.coef_.T
                biases[class_indices] = regression.intercept_
        yield problem.scored_features @ weights + biases


def _fit_svms(problem: _Problem, inverse_strengths: Sequence[float]) -> Iterator[np.ndarray]:
    """Yields one-vs-rest margins as the logits [scored samples, classes] for each of `inverse_strengths`.

    Only one class's weights are in memory at a time.
    """
    from sklearn.svm import LinearSVC

    targets = problem.train_targets
    train_features = problem.train_features.astype(np.float64)  # Otherwise every fit would convert them.
    for inverse_strength in inverse_strengths:
        logits = np.tile(problem.prior_logits, (problem.scored_features.shape[0], 1))
        svm = LinearSVC(
            C=inverse_strength, dual=True, tol=SVM_TOLERANCE, class_weight=problem.class_weight, random_state=0
        )
        for index in range(len(problem.prior_logits)):
            is_positive = targets[:, index] > 0 if targets.ndim == 2 else targets == index
            if is_positive.any() and not is_positive.all():
                with _ignore_solver_warnings():
                    svm.fit(train_features, is_positive)
                logits[:, index] = problem.scored_features @ svm.coef_[0].astype(np.float32) + svm.intercept_[0]
        yield logits


@dataclass(frozen=True)
class _Classifier:
    name: str
    fit_grid: Callable[[_Problem, Sequence[float]], Iterator[np.ndarray]]
    inverse_strengths: tuple[float, ...]  # The values of scikit-learn's C that validation selects from.
    default_inverse_strength: float  # Used without a validation split.


REGRESSION = _Classifier("logistic regression", _fit_regressions, (1.0, 10.0, 100.0, 1000.0), 100.0)
SVM = _Classifier("linear SVM", _fit_svms, (1.0, 10.0, 0.1), 10.0)


def _expand_to_scenarios(
    logits: np.ndarray, prior_logits: np.ndarray, scenarios_by_split: Mapping[str, Scenarios]
) -> dict[str, np.ndarray]:
    """Converts `logits` [scored samples, classes] to [scenarios, classes] for each split.

    A scenario whose text is missing gets `prior_logits`.
    """
    logits_by_split = {}
    offset = 0
    for name, scenarios in scenarios_by_split.items():
        has_text = TEXT.is_present(scenarios.missing_mask)
        logits_by_split[name] = np.where(has_text[:, None], logits[offset + scenarios.sample_indices], prior_logits)
        offset += scenarios.sample_count
    return logits_by_split


def fit_tfidf(
    inputs: TrainingInputs, scenarios_by_split: Mapping[str, Scenarios], folds: Folds | None
) -> Baseline | Omission:
    """Fits the baseline. In training and in scoring, it reads a text only where the model receives that text."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    splits = inputs.dataset.splits
    class_count = len(inputs.dataset.classes)
    targets = inputs.dataset.encode_targets("train")
    indices_with_text = np.flatnonzero(TEXT.is_present(inputs.draw_missing_mask("train")))
    train_indices = subsample_indices(indices_with_text, targets, class_count)
    if isinstance(train_indices, Omission):
        return train_indices
    train_texts = [splits["train"].texts[index] or "" for index in train_indices.tolist()]
    if not any(re.search(WORD_PATTERN, text.lower()) for text in train_texts):
        return Omission("no training sample has a text")

    vectorizer = TfidfVectorizer(token_pattern=WORD_PATTERN, sublinear_tf=True, dtype=np.float32)
    problem = _Problem(
        train_features=vectorizer.fit_transform(train_texts),
        train_targets=targets[train_indices],
        scored_features=vectorizer.transform(text or "" for name in scenarios_by_split for text in splits[name].texts),
        prior_logits=compute_prior_logits(inputs),
        class_weight="balanced" if inputs.config.schedule.class_weight == "balanced" else None,
    )
    word_count = problem.train_features.shape[1]
    classifier = REGRESSION if word_count * class_count <= MAX_REGRESSION_WEIGHTS else SVM

    def iter_fits(inverse_strengths: Sequence[float]) -> Iterator[tuple[float, dict[str, np.ndarray]]]:
        for value, logits in zip(inverse_strengths, classifier.fit_grid(problem, inverse_strengths), strict=True):
            yield value, _expand_to_scenarios(logits, problem.prior_logits, scenarios_by_split)

    if "val" in scenarios_by_split:
        candidates = (
            ((value, logits), validate_logits(logits["val"], scenarios_by_split["val"], folds))
            for value, logits in iter_fits(classifier.inverse_strengths)
        )
        (inverse_strength, logits_by_split), selection = select_best(candidates, inputs.selection_metric)
        cross_fit = selection.cross_fit
    else:
        inverse_strength, logits_by_split = next(iter_fits([classifier.default_inverse_strength]))
        cross_fit = None
    metadata = {
        "classifier": classifier.name,
        "c": inverse_strength,
        "words": word_count,
        "trained_on": len(train_indices),
        "of": len(indices_with_text),
    }
    return Baseline(logits_by_split, cross_fit, metadata)
