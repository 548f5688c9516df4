"""The numerical parts of `--method auto`, against scikit-learn and transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse import random_array
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from muap_fast.batching.features import Features, FeatureSpec
from muap_fast.config.presets import DEFAULT_BACKBONE, PAPER_BACKBONE
from muap_fast.config.resolve import resolve_backbone_name
from muap_fast.config.training import TrainOptions
from muap_fast.inference.logits import compute_features
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.modalities.terms import WORD_PATTERN, TermVectorizer, count_terms
from muap_fast.model.ensemble_head import MEMBERS
from muap_fast.model.heads import DualEncoderHead
from muap_fast.model.kernel_regressor import KERNEL_GAMMA, KernelRegressor, TableKernelRegressor
from muap_fast.model.losses import compute_sample_losses
from muap_fast.model.methods.auto import TAPPED_LAYER_OFFSETS
from muap_fast.model.term_regressor import TermRegressor
from muap_fast.training import logistic_regression
from muap_fast.training.auto import kernel_ridge, sparse_ridge, term_ridge
from muap_fast.training.auto.held_out import HeldOutScores, concatenate_scores
from muap_fast.training.auto.leaderboard import describe_candidate
from muap_fast.training.auto.ridge_targets import select_subsample
from muap_fast.training.auto.selection import select_ensemble
from tests.support import tiny
from tests.support.parity import ParityInputs, build_dual_encoder_model, build_executor

CLASS_COUNT = 3


def fit_regressor(sample_count, duplicate_count=0):
    """Returns the fitted regressor, and the standardized features and one-hot targets as NumPy arrays."""
    features = torch.randn(sample_count, 12, generator=torch.Generator().manual_seed(0))
    features[len(features) - duplicate_count :] = features[:duplicate_count]
    targets = (features[:, 0] > 0).long() + (features[:, 5] > 0.5).long()
    regressor = KernelRegressor(readout_size=4, block_size=4, block_count=2, class_count=CLASS_COUNT)
    kernel_ridge.fit_kernel_ridge(regressor, features, np.arange(sample_count), targets.numpy(), class_weights=None)
    standardized = regressor.standardize_features(features).double().numpy()
    return regressor(features).numpy(), regressor, standardized, F.one_hot(targets).double().numpy()


@pytest.mark.parametrize("duplicate_count", [0, 20])
def test_exact_fit_matches_kernel_ridge(monkeypatch, duplicate_count):
    monkeypatch.setattr(kernel_ridge, "PENALTIES", (0.1,))
    scores, _, features, targets = fit_regressor(80, duplicate_count)
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=KERNEL_GAMMA).fit(features, targets - targets.mean(0))
    assert scores == pytest.approx(reference.predict(features) + targets.mean(0), abs=1e-3)


@pytest.mark.parametrize("landmark_count", [30, 200])
def test_fit_matches_nystroem_ridge_with_the_leave_one_out_penalty(monkeypatch, landmark_count):
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", landmark_count)
    monkeypatch.setattr(kernel_ridge, "GRAM_BLOCK_SIZE", 8)
    scores, regressor, features, targets = fit_regressor(200)
    assert len(regressor.landmarks) == landmark_count
    mapping = Nystroem(gamma=KERNEL_GAMMA, n_components=landmark_count).fit(regressor.landmarks.double().numpy())
    design, centered_targets = mapping.transform(features), targets - targets.mean(0)
    search = RidgeCV(kernel_ridge.PENALTIES, fit_intercept=False, store_cv_results=True).fit(design, centered_targets)
    landmark_indices = select_subsample(targets.argmax(1), landmark_count)
    penalty = kernel_ridge.PENALTIES[search.cv_results_[landmark_indices].sum((0, 1)).argmin()]
    expected = Ridge(penalty, fit_intercept=False).fit(design, centered_targets).predict(design) + targets.mean(0)
    assert scores == pytest.approx(expected, abs=1e-3)


def test_nystrom_fit_of_a_low_rank_kernel_is_close_to_the_exact_one(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", 500)
    monkeypatch.setattr(kernel_ridge, "PENALTIES", (0.003,))
    features = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    targets = ((3 * features[:, 0]).sin() + features[:, 1] > 0).long().numpy()
    regressor = TableKernelRegressor(2, class_count=2)
    kernel_ridge.fit_kernel_ridge(regressor, features, np.arange(2000), targets, class_weights=None)
    standardized = regressor.standardize_features(features).double().numpy()
    reference = KernelRidge(alpha=0.003, kernel="rbf", gamma=KERNEL_GAMMA).fit(standardized, targets - targets.mean())
    errors = regressor(features)[:, 1].numpy() - targets.mean() - reference.predict(standardized)
    assert regressor.coefficients.any(1).sum() < 100
    assert np.abs(errors).mean() < 0.01
    single_scores = torch.cat([regressor(row[None]) for row in features[:50]])
    assert single_scores.numpy() == pytest.approx(regressor(features)[:50].numpy(), abs=1e-5)


@pytest.mark.parametrize("outlier_value", [1.0, 1e4])
def test_nystrom_fit_learns_a_table_of_repeated_rows_and_outliers(monkeypatch, outlier_value):
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", 400)
    features = torch.zeros(2000, 3)
    features[:40] = outlier_value * (1 + 1e-4 * torch.randn(40, 3, generator=torch.Generator().manual_seed(0)))
    targets = (np.arange(2000) < 40).astype(np.int64)
    regressor = TableKernelRegressor(3, class_count=2)
    kernel_ridge.fit_kernel_ridge(regressor, features, np.arange(2000), targets, class_weights=None)
    assert regressor(features).numpy() == pytest.approx(np.eye(2)[targets], abs=0.01)


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_term_fit_matches_ridge_on_scikit_learn_tfidf(monkeypatch, is_multilabel):
    monkeypatch.setattr(sparse_ridge, "TOLERANCE", 1e-7)
    rng = np.random.default_rng(0)
    words = ["Alpha", "alphabet", "beta", "über", "gamma42", "betamax", "delta", "epsilon"]
    texts = [" ".join(rng.choice(words, rng.integers(7))) + f" zz{index:03}" * (index < 2) for index in range(60)]
    targets = rng.integers(2, size=(60, CLASS_COUNT)) if is_multilabel else rng.integers(CLASS_COUNT, size=60)
    regressor = TermRegressor(CLASS_COUNT)
    term_ridge.fit_term_ridge(regressor, texts, np.arange(40), targets, class_weights=None)

    blocks = []
    for options in ({"token_pattern": WORD_PATTERN}, {"analyzer": "char_wb", "ngram_range": (3, 5)}):
        vectorizer = TfidfVectorizer(min_df=2, sublinear_tf=True, **options).fit(texts[:40])
        blocks.append(vectorizer.transform(texts).toarray() / 2**0.5)
    vectors = np.hstack(blocks)
    encoded_targets = targets if is_multilabel else np.eye(CLASS_COUNT)[targets]
    expected = Ridge(term_ridge.PENALTY).fit(vectors[:40], encoded_targets[:40]).predict(vectors)
    assert len(regressor.terms) == vectors.shape[1]
    assert regressor.score_texts(texts).numpy() == pytest.approx(expected, abs=1e-4)


def test_terms_span_the_characters_of_scripts_that_are_split():
    index_by_term = {}
    count_terms(["手机壳、ab 사료", "แมว"], index_by_term, add_terms=True)
    spanning_terms = [term[1:] for term in index_by_term if term[0] == "+"]
    assert spanning_terms == [
        "手机",
        "机壳",
        "手机壳",
        "사료",
        "แม",
        "มว",
        "แมว",
    ]


def test_vocabulary_without_spanning_terms_gives_the_same_vector():
    vectorizer = TermVectorizer(["=手", " 手 ", "=机", " 机 "], [1.0, 1.0, 1.0, 1.0])
    assert vectorizer.vectorize_texts(["手机"]).toarray() == pytest.approx(np.full((1, 4), 0.5))


def test_term_fit_stays_within_its_limits(monkeypatch):
    monkeypatch.setattr(term_ridge, "MAX_COEFFICIENTS", 5 * CLASS_COUNT)
    monkeypatch.setattr(term_ridge, "MAX_CHARACTERS", 100)
    regressor = TermRegressor(CLASS_COUNT)
    term_ridge.fit_term_ridge(regressor, ["ten chars!"] * 50, np.arange(50), np.arange(50) % CLASS_COUNT, None)
    assert len(regressor.terms) == 5
    # The intercept is the class frequencies, which are tenths if 10 texts were used.
    assert (10 * regressor.intercept).numpy() == pytest.approx((10 * regressor.intercept).round().numpy(), abs=1e-3)


def test_landmarks_include_every_class():
    targets = np.concatenate([np.zeros(1000, int), [1, 2]])
    assert set(targets[select_subsample(targets, 5)]) == {0, 1, 2}


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_layer_features_are_token_means_of_normalized_hidden_states(towers, device, kernels):
    inputs = ParityInputs.from_random([1, 5], [0, 0])
    model = build_dual_encoder_model(towers, method="auto", lora_layers=0, kernels=kernels)
    executor = build_executor(model, max_graph_tokens=1000)
    (features,) = compute_features(executor, executor.compute_parameters(), inputs.build_samples(model), np.arange(2))

    reference = AutoModel.from_pretrained(towers).requires_grad_(False)
    padding = {"padding": "max_length", "max_length": tiny.TOWER_POSITIONS} if model.backbone.tokenizer.padding else {}
    for index, (text, image) in enumerate(zip(inputs.texts, inputs.images, strict=True)):
        ids = AutoTokenizer.from_pretrained(towers)(text, return_tensors="pt", **padding).input_ids
        pixels = AutoImageProcessor.from_pretrained(towers)(image, return_tensors="pt").pixel_values
        outputs = (
            reference.text_model(ids, output_hidden_states=True),
            reference.vision_model(pixels, output_hidden_states=True),
        )
        for tower, output in zip(model.backbone.towers, outputs, strict=True):
            states = [output.hidden_states[len(tower.layers) + offset][0] for offset in TAPPED_LAYER_OFFSETS]
            expected = torch.cat([F.layer_norm(state, state.shape[1:], eps=tower.epsilon).mean(0) for state in states])
            actual = features.values[tower.name][index, tower.output_size :].cpu()
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def make_scores(rng, targets, linear_signal, kernel_signal):
    """Each member's scores are noise plus that multiple of the one-hot target."""
    one_hot = np.eye(CLASS_COUNT)[targets]
    signals = np.array([kernel_signal if member.kind == "kernel" else 0.0 for member in MEMBERS])
    linear_logits = linear_signal * one_hot + rng.normal(size=one_hot.shape)
    member_scores = (
        signals[:, None] * one_hot[:, None] + rng.normal(size=(len(targets), len(MEMBERS), CLASS_COUNT))
    ) / 8
    return HeldOutScores(
        linear_logits={1.0: torch.tensor(linear_logits).float()},
        member_scores=torch.tensor(member_scores).float(),
        missing_mask=np.zeros(len(targets), np.uint8),
        targets=targets,
        weights=np.ones(len(targets)),
        groups=np.arange(len(targets)),
    )


def select_name(seed, kernel_signal, adapted_signal):
    rng = np.random.default_rng(seed)
    targets = rng.integers(CLASS_COUNT, size=400)
    frozen = make_scores(rng, targets, 1.5, kernel_signal)
    adapted = make_scores(rng, targets, adapted_signal, 0.0)
    return select_ensemble(frozen, adapted, "accuracy", None)[0].name


def test_scores_that_contradict_the_targets_are_not_inverted():
    rng = np.random.default_rng(0)
    scores = make_scores(rng, rng.integers(CLASS_COUNT, size=200), linear_signal=-3.0, kernel_signal=-3.0)
    for candidate in select_ensemble(scores, None, "accuracy", None)[1]:
        assert (candidate.mixing_weights[:, 0] > 0).all() and (candidate.mixing_weights >= 0).all()


def select_in_groups(seed, kernel_signal, group_count):
    """The kernel's signal varies between groups by a standard deviation of 1."""
    rng = np.random.default_rng(seed)
    parts = [
        make_scores(rng, rng.integers(CLASS_COUNT, size=50), 1.5, kernel_signal + rng.normal())
        for _ in range(group_count)
    ]
    scores = concatenate_scores([replace(part, groups=np.zeros(len(part), int)) for part in parts])
    selected, candidates = select_ensemble(scores, None, "accuracy", None)
    return selected.name, describe_candidate(candidates[1], candidates[0], scores, "accuracy", 0.0, False)


def test_decisive_gain_in_few_groups_is_selected_and_noise_is_not():
    assert select_in_groups(0, kernel_signal=5.0, group_count=5)[0] == "probe+kernel"
    names = [select_in_groups(seed, kernel_signal=0.0, group_count=4)[0] for seed in range(20)]
    assert names.count("probe") >= 17


def test_one_group_selects_nothing_and_has_no_interval():
    name, entry = select_in_groups(0, kernel_signal=5.0, group_count=1)
    assert (name, entry["interval"]) == ("probe", None) and entry["difference"] > 0


@pytest.mark.parametrize("minority_count", [0, 1])
def test_validation_of_nearly_one_class_does_not_select_lora(minority_count):
    rng = np.random.default_rng(0)
    targets = (np.arange(100) < minority_count).astype(int)
    frozen, adapted = make_scores(rng, targets, 0.5, 0.0), make_scores(rng, targets, 9.0, 0.0)
    assert select_ensemble(frozen, adapted, "accuracy", None)[0].name == "probe"


def test_probe_usually_stays_when_other_candidates_differ_only_by_noise():
    names = [select_name(seed, kernel_signal=0.0, adapted_signal=1.5) for seed in range(20)]
    assert names.count("probe") >= 16


@pytest.mark.parametrize(
    ("kernel_signal", "adapted_signal", "expected"), [(1.5, 1.5, "probe+kernel"), (0.0, 3.0, "lora")]
)
def test_clearly_better_candidate_is_selected(kernel_signal, adapted_signal, expected):
    assert select_name(0, kernel_signal, adapted_signal) == expected


@pytest.mark.parametrize(
    ("overrides", "benchmark_name", "expected"),
    [
        ({}, None, DEFAULT_BACKBONE),
        ({"fusion": "cross"}, None, DEFAULT_BACKBONE),
        ({}, "mmimdb", PAPER_BACKBONE),
        ({"method": "ma"}, None, PAPER_BACKBONE),
        ({"resize": "aspect"}, None, PAPER_BACKBONE),
        ({"backbone": "other/model"}, "mmimdb", "other/model"),
    ],
)
def test_default_backbone(overrides, benchmark_name, expected):
    assert resolve_backbone_name(TrainOptions(**overrides), benchmark_name) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sparse_ridge_matches_scikit_learn_with_constant_columns(device):
    rng = np.random.default_rng(0)
    design = random_array((300, 500), density=0.02, format="csr", dtype=np.float32, rng=rng)
    targets = np.column_stack([rng.integers(2, size=(300, 3)), np.zeros(300), np.ones(300)]).astype(np.float32)
    coefficients, intercept = sparse_ridge.solve_sparse_ridge(design, torch.from_numpy(targets).to(device), 0.3)
    expected = Ridge(0.3).fit(design.toarray(), targets)
    assert coefficients.cpu().numpy() == pytest.approx(expected.coef_.T, abs=5e-3)
    assert intercept.cpu().numpy() == pytest.approx(expected.intercept_, abs=5e-3)


@pytest.mark.parametrize("max_transposed_classes", [2, 3])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_logistic_regression_does_not_depend_on_chunks_or_the_order_of_cases(
    monkeypatch, is_multilabel, max_transposed_classes
):
    monkeypatch.setattr(logistic_regression, "MAX_TRANSPOSED_CLASSES", max_transposed_classes)
    generator = torch.Generator().manual_seed(0)
    specs = (FeatureSpec("text", (TEXT,), 6), FeatureSpec("image", (IMAGE,), 6))
    presence = torch.tensor([[True, True], [False, True], [True, False]]).repeat(20, 1)
    features = Features(specs, torch.randn(60, 12, generator=generator), presence)
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=(60, 3), dtype=np.uint8) if is_multilabel else rng.integers(3, size=60)
    examples = logistic_regression.TrainingExamples(features, targets, rng.random(60) + 0.5)
    monkeypatch.setattr(logistic_regression, "MAX_CHUNK_LOGITS", 3 * 25)
    head = DualEncoderHead(6, 3)
    logistic_regression.LogisticRegressionPath(head, examples, None).fit_head(2.0)

    # The gradient of the objective, computed on all examples at once, is zero at the fit.
    losses = compute_sample_losses(head(features.values, features.present), torch.from_numpy(targets))
    summed_loss = (3 if is_multilabel else 1) * losses @ torch.from_numpy(examples.weights).float()
    objective = (summed_loss + head.classifier.weight.square().sum() / 4) / examples.weights.sum()
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(objective, [*head.parameters()])) < 1e-3
