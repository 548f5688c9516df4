"""The audit's three checks, on generated features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from muap_fast.auditing import noise_model, out_of_fold
from muap_fast.auditing.duplicates import Conflict, find_conflicts
from muap_fast.auditing.inputs import TowerFeatures
from muap_fast.auditing.label_errors import find_label_errors
from muap_fast.auditing.outliers import MAX_INLIER_SCORE, compute_outlier_scores
from muap_fast.data.extra_columns import ExtraColumns
from muap_fast.data.hashes import ContentHashes, hash_strings
from muap_fast.data.split import ContentIdentity, Split
from muap_fast.modalities.modality import IMAGE, TEXT, compute_missing_mask

CLASS_COUNT = 4
SAMPLE_COUNT = 240
FEATURE_SIZE = 24
TRUE_TARGETS = np.arange(SAMPLE_COUNT) % CLASS_COUNT
MISSING_MASK = (np.arange(SAMPLE_COUNT) // CLASS_COUNT % 3).astype(np.uint8)
FLIPPED_INDICES = np.arange(5, SAMPLE_COUNT, 13)


def make_towers(multi_hot, signal=1.2, device="cpu"):
    """Each tower's features are the sum of a vector for each of the sample's classes, and noise."""
    generator = torch.Generator().manual_seed(0)
    towers = []
    for modality in (TEXT, IMAGE):
        centers = signal * torch.randn(multi_hot.shape[1], FEATURE_SIZE, generator=generator)
        values = torch.tensor(multi_hot).float() @ centers + torch.randn(
            SAMPLE_COUNT, FEATURE_SIZE, generator=generator
        )
        is_present = modality.is_present(MISSING_MASK)
        towers.append(TowerFeatures(modality.name, (values * torch.tensor(is_present)[:, None]).to(device), is_present))
    return towers


TOWERS = make_towers(np.eye(CLASS_COUNT)[TRUE_TARGETS])


def check_labels(targets, towers=TOWERS, class_count=CLASS_COUNT, **changes):
    defaults = {"groups": np.arange(SAMPLE_COUNT), "is_fitted": np.ones(SAMPLE_COUNT, bool)}
    return find_label_errors(towers, targets, class_count, missing_mask=MISSING_MASK, **defaults | changes)


def flip_targets():
    targets = TRUE_TARGETS.copy()
    targets[FLIPPED_INDICES] += 1 + np.arange(len(FLIPPED_INDICES)) % (CLASS_COUNT - 1)
    return targets % CLASS_COUNT


def assert_most_flips_are_corrected(errors, true_targets):
    flagged_indices = np.flatnonzero(errors.is_error)
    assert set(flagged_indices) <= set(FLIPPED_INDICES) and len(flagged_indices) > 2 / 3 * len(FLIPPED_INDICES)
    np.testing.assert_array_equal(errors.suggested_targets[flagged_indices], true_targets[flagged_indices])
    assert set(MISSING_MASK[flagged_indices]) == {0, TEXT.bit, IMAGE.bit}


def test_closed_form_equals_a_refit_without_each_group():
    tower = TOWERS[0]
    groups = np.random.default_rng(0).integers(70, size=SAMPLE_COUNT)
    is_fitted = np.arange(SAMPLE_COUNT) % 5 > 0
    targets = F.one_hot(torch.tensor(TRUE_TARGETS)).float()
    regressor = out_of_fold.fit_kernel(tower, np.flatnonzero(tower.is_present & is_fitted))
    standardized = regressor.standardize_features(tower.values).double()
    kernel = torch.exp(-0.25 * torch.cdist(standardized, standardized).square()) + 1
    expected = torch.zeros_like(targets)
    for group in np.unique(groups):
        fitted = np.flatnonzero(tower.is_present & is_fitted & (groups != group))
        held_out = np.flatnonzero(tower.is_present & (groups == group))
        system = kernel[fitted][:, fitted] + out_of_fold.PENALTY * torch.eye(len(fitted))
        expected[held_out] = (
            kernel[held_out][:, fitted] @ torch.linalg.solve(system, targets[fitted].double())
        ).float()
    actual = out_of_fold.predict_out_of_fold(tower, targets, is_fitted, groups)
    torch.testing.assert_close(actual, expected, rtol=0, atol=out_of_fold.KERNEL_JITTER)


@pytest.mark.parametrize("group_size", [1, 7, 90])
def test_own_group_does_not_affect_a_nystrom_prediction(group_size, monkeypatch):
    monkeypatch.setattr(out_of_fold, "MAX_LANDMARKS", 16)
    monkeypatch.setattr(out_of_fold, "CHUNK_SIZE", 50)
    groups = np.arange(SAMPLE_COUNT) // group_size
    targets = F.one_hot(torch.tensor(TRUE_TARGETS)).float()
    changed_targets = torch.where(torch.tensor(groups == 0)[:, None], 1 - targets, targets)
    original, changed = (
        out_of_fold.predict_out_of_fold(TOWERS[0], values, np.ones(SAMPLE_COUNT, bool), groups)
        for values in (targets, changed_targets)
    )
    torch.testing.assert_close(changed[groups == 0], original[groups == 0])
    assert (changed - original).abs().max() > 0.01


@pytest.mark.parametrize("max_paired_classes", [CLASS_COUNT, CLASS_COUNT - 1])
def test_flipped_labels_are_found_with_their_true_labels(max_paired_classes, device, monkeypatch):
    monkeypatch.setattr(noise_model, "MAX_PAIRED_CLASSES", max_paired_classes)
    errors = check_labels(flip_targets(), make_towers(np.eye(CLASS_COUNT)[TRUE_TARGETS], device=device))
    assert_most_flips_are_corrected(errors, TRUE_TARGETS)
    assert set(np.argsort(-errors.probabilities)[: len(FLIPPED_INDICES)]) == set(FLIPPED_INDICES)


def test_clean_labels_have_no_error():
    assert check_labels(TRUE_TARGETS).probabilities.max() < 0.5


def test_added_and_omitted_labels_are_found(device):
    true_targets = (np.random.default_rng(0).random((SAMPLE_COUNT, 3)) < 0.4).astype(np.uint8)
    targets = true_targets.copy()
    targets[FLIPPED_INDICES, FLIPPED_INDICES % 3] ^= 1
    errors = check_labels(targets, make_towers(true_targets, signal=2, device=device), class_count=3)
    assert_most_flips_are_corrected(errors, true_targets)
    assert {-1, 1} <= set((errors.suggested_targets.astype(int) - targets).ravel())


@pytest.mark.parametrize("frequencies", [[0.5, 0.5], [0.93, 0.07], [0.7, 0.1, 0.1, 0.1]])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_uninformative_features_report_nothing(frequencies, is_multilabel):
    rng = np.random.default_rng(1)
    targets = rng.choice(len(frequencies), SAMPLE_COUNT, p=frequencies)
    if is_multilabel:
        targets = (rng.random((SAMPLE_COUNT, len(frequencies))) < frequencies).astype(np.uint8)
    errors = check_labels(targets, make_towers(np.zeros((SAMPLE_COUNT, 1))), len(frequencies))
    assert np.isnan(errors.probabilities).all() and not errors.is_error.any()


def test_mislabeled_copies_do_not_confirm_each_other():
    copy_indices = np.flatnonzero((TRUE_TARGETS == 0) & (MISSING_MASK == 0))[:8]
    source_indices = np.where(np.isin(np.arange(SAMPLE_COUNT), copy_indices), 0, np.arange(SAMPLE_COUNT))
    towers = [tower._replace(values=tower.values[source_indices]) for tower in TOWERS]
    targets = flip_targets()
    targets[copy_indices] = 1
    assert check_labels(targets, towers, groups=source_indices).is_error[copy_indices].all()
    assert not check_labels(targets, towers).is_error[copy_indices].any()


def test_test_labels_are_checked_but_affect_no_other_sample():
    is_fitted = np.arange(SAMPLE_COUNT) < 200
    targets = flip_targets()
    original = check_labels(targets, is_fitted=is_fitted)
    changed = check_labels(np.where(is_fitted, targets, 0), is_fitted=is_fitted)
    np.testing.assert_array_equal(np.flatnonzero(original.is_error), FLIPPED_INDICES)
    np.testing.assert_array_equal(changed.probabilities[is_fitted], original.probabilities[is_fitted])


def test_class_with_too_few_groups_is_not_checked():
    targets = flip_targets() + 1
    targets[:3] = 0
    errors = check_labels(targets, class_count=CLASS_COUNT + 1)
    assert errors.unchecked_classes == [0]
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(errors.probabilities)), [0, 1, 2])
    np.testing.assert_array_equal(errors.suggested_targets[FLIPPED_INDICES], TRUE_TARGETS[FLIPPED_INDICES] + 1)
    assert np.isnan(check_labels(TRUE_TARGETS, groups=np.arange(SAMPLE_COUNT) // 120).probabilities).all()


def test_modality_that_training_lacks_is_not_checked():
    errors = check_labels(TRUE_TARGETS, is_fitted=IMAGE.bit == MISSING_MASK)
    np.testing.assert_array_equal(np.isnan(errors.probabilities), TEXT.bit == MISSING_MASK)


def test_outlier_is_found_despite_its_copies(device):
    tower = make_towers(np.eye(CLASS_COUNT)[TRUE_TARGETS], signal=3, device=device)[0]
    outlier_indices = np.flatnonzero(tower.is_present)[:12]
    tower.values[outlier_indices] = torch.linspace(-1, 1, FEATURE_SIZE, device=device)
    groups = np.where(np.isin(np.arange(SAMPLE_COUNT), outlier_indices), 0, np.arange(SAMPLE_COUNT))
    scores = compute_outlier_scores(tower, groups, MISSING_MASK)
    np.testing.assert_array_equal(np.flatnonzero(scores > MAX_INLIER_SCORE), outlier_indices)
    np.testing.assert_array_equal(np.isfinite(scores), tower.is_present)


def test_equal_features_have_no_outlier():
    tower = TOWERS[0]._replace(values=torch.ones(SAMPLE_COUNT, FEATURE_SIZE))
    assert compute_outlier_scores(tower, np.arange(SAMPLE_COUNT), MISSING_MASK).max() < MAX_INLIER_SCORE


def make_split(rows):
    """Each row is a text, an image's name and a string with one character for each label. Distinct rows follow."""
    rows = [*rows, *((f"text {index}", f"image {index}", "ab"[index % 2]) for index in range(60))]
    texts, images, labels = map(list, zip(*rows, strict=True))
    hashes = ContentHashes(hash_strings(images), hash_strings(texts))
    split = Split(list(map(str, range(len(rows)))), texts, compute_missing_mask(texts, images), None, images)
    return replace(split, labels=list(map(tuple, labels)), identity=ContentIdentity(hashes, hashes))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("t", "i", "a"), ("t", "i", "b")], {0: Conflict(1, 0.5, False), 1: Conflict(0, 0.5, False)}),
        ([("t", "i", "a"), ("u", "i", "b"), (None, "i", "b"), ("v", "i", "b")], {0: Conflict(1, 0.75, True)}),
        ([("t", "i", "b"), ("t", None, "b"), ("t", "j", "a"), ("t", "k", "b")], {2: Conflict(0, 0.75, True)}),
        ([("t", "i", "ab"), ("t", "i", "ba")], {}),
        ([("no description", f"photo {index}", "ab"[index % 2]) for index in range(12)], {}),
        ([(f"question {index}", f"photo {index // 2}", "ab"[index % 2]) for index in range(40)], {}),
    ],
    ids=["tie", "same image", "same text", "label order", "boilerplate text", "several questions for each image"],
)
def test_conflicts(rows, expected):
    assert find_conflicts(make_split(rows)) == expected


def test_variants_that_differ_in_a_feature_column_are_no_duplicates():
    """Samples 0 and 1 have the same size too. Samples 40 and 41 have only a size, which is equal."""
    variants = [(f"shirt {index // 2}", f"photo {index // 2}", "ab"[index % 2]) for index in range(40)]
    split = make_split([*variants, (None, None, "a"), (None, None, "b")])
    sizes = ["small", "small", *["small", "large"] * 19, *["small"] * 62]
    assert len(find_conflicts(split)) == 40
    assert find_conflicts(replace(split, extras=ExtraColumns(features=(sizes,)))).keys() == {0, 1}
