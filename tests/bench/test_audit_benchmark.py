import numpy as np
import pytest

pytest.importorskip("cleanlab")

from bench import audit


def test_every_flip_changes_the_label():
    targets = np.arange(200) % 3
    assert (audit.flip_labels(targets, 3, 0.1, seed=0) != targets).sum() == 20


def test_scores_count_flags_and_suggestions():
    true_targets, given_targets = np.array([0, 0, 0, 1, 1]), np.array([1, 1, 1, 1, 1])
    detection = audit.Detection(np.array([1, 1, 0, 1, 1], bool), np.arange(5, 0, -1), np.array([0, 2, 0, 0, 0]))
    assert audit.score_detection(detection, true_targets, given_targets) == pytest.approx(
        [4, 1 / 2, 2 / 3, 4 / 7, 1, 0.5]
    )


def test_table_has_a_row_for_each_method(tiny_data, tiny_siglip, capsys, monkeypatch):
    monkeypatch.setattr(audit, "FOLD_COUNT", 3)
    audit.main([str(tiny_data / "train.csv"), "--backbone", str(tiny_siglip), "--seeds", "1", "--missing-rate", "0.5"])
    table = capsys.readouterr().out
    assert table.count("| cleanlab") == len(audit.CLEANLAB_FILTERS) and "| `muap audit`" in table
