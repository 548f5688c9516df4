import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ConfigError
from muap_fast.sweep.grid import Sweep, Trial, find_baseline
from muap_fast.sweep.manifest import write_manifest
from tests.support.fake_comparisons import SAMPLE_COUNT, TARGETS, make_logits, report_differences
from tests.support.fake_runs import write_run, write_scored_run
from tests.support.tiny import read_csv

pytestmark = pytest.mark.usefixtures("without_charts")


def write_pair(directory, probe_correct_count, muap_correct_count, seed=0, **options):
    probe_logits = make_logits(probe_correct_count)
    write_scored_run(directory / f"probe{seed}", probe_logits, TARGETS, method="probe", seed=seed, **options)
    write_scored_run(directory / f"muap{seed}", make_logits(muap_correct_count), TARGETS, seed=seed, **options)


@pytest.mark.parametrize(("group_size", "group_count"), [(1, 400), (10, 40)])
def test_interval_is_paired_and_resamples_groups(tmp_path, group_size, group_count):
    """A tenth of the groups gain, and none lose. Unpaired, the interval would be over twice as wide."""
    write_pair(tmp_path, 200, 240, groups=np.arange(SAMPLE_COUNT) // group_size)
    ((mean, low, high, _),) = report_differences(tmp_path)
    assert mean == pytest.approx(10)
    assert high - low == pytest.approx(2 * 196 * np.sqrt(0.1 * 0.9 / group_count), rel=0.1)
    assert r"+10.00\* (95% interval [+" in (tmp_path / "report" / "differences.md").read_text()


def test_too_few_groups_give_no_interval(tmp_path):
    write_pair(tmp_path, 200, 201, groups=np.arange(SAMPLE_COUNT) % 9)
    with pytest.raises(ConfigError, match="fewer than 10 groups"):
        report_differences(tmp_path)


def test_training_records_groups_to_resample(tiny_settings):
    run = muap_fast.train(**tiny_settings, group_column="label", max_steps=0, baselines=False)
    rows = read_csv(run.folder / "test_predictions.csv")
    assert len({row["group"] for row in rows}) == len({(row["group"], row["truth"]) for row in rows}) == 3


def test_identical_seeds_do_not_narrow_interval(tmp_path):
    write_pair(tmp_path, 200, 240)
    (single_seed,) = report_differences(tmp_path)
    for seed in (1, 2):
        write_pair(tmp_path, 200, 240, seed, missing_mask=np.arange(SAMPLE_COUNT) // seed % 3)
    assert report_differences(tmp_path) == [pytest.approx(single_seed._replace(seeds=3))]


def test_gain_in_one_of_three_seeds_is_not_significant(tmp_path):
    for seed, correct_count in enumerate([320, 200, 200]):
        write_pair(tmp_path, 200, correct_count, seed)
    ((mean, low, high, _),) = report_differences(tmp_path)
    assert mean == pytest.approx(10) and low == 0 and high > 20
    assert "+10.00 (95%" in (tmp_path / "report" / "differences.md").read_text()


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_auroc_and_f1_intervals_match_reference_bootstrap(tmp_path, task):
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=200 if task == "binary" else (200, 2))
    signal = np.eye(2)[targets] if task == "binary" else targets - 0.5
    probe_logits, muap_logits = (strength * signal + rng.normal(size=signal.shape) for strength in (1, 2))
    for method, logits in (("probe", probe_logits), ("muap", muap_logits)):
        write_scored_run(tmp_path / method, logits, targets, class_names=["=a", "b|c"], method=method)

    def compute_score(logits, sample_indices):
        if task == "binary":
            return roc_auc_score(targets[sample_indices], logits[sample_indices, 1] - logits[sample_indices, 0])
        return f1_score(targets[sample_indices], logits[sample_indices] > 0, average="macro")

    def compute_gain(sample_indices):
        return 100 * (compute_score(muap_logits, sample_indices) - compute_score(probe_logits, sample_indices))

    ((mean, low, high, _),) = report_differences(tmp_path)
    assert mean == pytest.approx(compute_gain(slice(None)))
    resampled_gains = [compute_gain(sample_indices) for sample_indices in rng.integers(200, size=(200, 200))]
    assert high - low == pytest.approx(3.92 * np.std(resampled_gains), rel=0.15)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"id_prefix": "new"}, "other samples"),
        ({"hashes": "1-3"}, "other samples"),
        ({"hashes": "3-2"}, "other samples"),
        ({"targets": TARGETS[::-1].copy()}, "other samples"),
        ({"groups": np.arange(SAMPLE_COUNT) // 2}, "grouped them otherwise"),
        ({"missing_mask": np.ones(SAMPLE_COUNT, int)}, "lacked other modalities"),
        ({"seed": 5}, "no finished run with the same seed"),
    ],
)
def test_runs_on_different_samples_are_not_paired(tmp_path, changes, cause):
    write_scored_run(tmp_path / "probe", make_logits(0), TARGETS, method="probe")
    write_scored_run(tmp_path / "mismatched", make_logits(0), **{"targets": TARGETS} | changes)
    with pytest.raises(ConfigError, match=f"not compared with Probe, as .*{cause}.*: mismatched"):
        report_differences(tmp_path)
    write_scored_run(tmp_path / "matched", make_logits(1), TARGETS, hashes="1-4", method="mpvr", region_features="/npy")
    assert len(report_differences(tmp_path)) == 1 and cause in (tmp_path / "report" / "report.html").read_text()


def test_edited_or_missing_predictions_are_named(tmp_path):
    write_pair(tmp_path, 200, 240)
    predictions_path = tmp_path / "muap0" / "test_predictions.csv"
    predictions_path.write_text(predictions_path.read_text().replace("\n0,0,", "\n0,2,"))
    with pytest.raises(ConfigError, match="isn't as training wrote it"):
        report_differences(tmp_path)
    predictions_path.unlink()
    with pytest.raises(ConfigError, match=r"test_predictions\.csv is missing"):
        report_differences(tmp_path)


def test_baseline_matches_missing_pattern_but_not_prompt_length(tmp_path):
    for case, (missing, correct_count) in enumerate({"text": 100, "image": 200}.items(), 1):
        options = {"missing": missing, "missing_mask": np.full(SAMPLE_COUNT, case)}
        write_scored_run(tmp_path / f"probe-{missing}", make_logits(correct_count), TARGETS, method="probe", **options)
        for length in (4, 8):
            logits = make_logits(correct_count + case * length)
            write_scored_run(tmp_path / f"{missing}-{length}", logits, TARGETS, prompt_length=length, **options)
    assert [difference.mean for difference in report_differences(tmp_path)] == pytest.approx([2, 4, 1, 2])
    assert "always that with prompt_length 16" in (tmp_path / "report" / "report.html").read_text()


def test_missing_sweep_baseline_does_not_fail_report(tmp_path, capfd):
    trials = [Trial({"kind": label}, {"seed": 0}) for label in ("Old", "New")]
    write_manifest(tmp_path, Sweep("", trials, baseline="Old"))
    write_run(tmp_path / trials[1].name, 0.6)
    main(["report", str(tmp_path)])
    assert "Nothing is compared" in capfd.readouterr().err
    main(["report", str(tmp_path), "--baseline", ""])
    assert "Nothing is compared" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["old/vilt", "/models/old/vilt", "backbone=/models/old/vilt"])
def test_baseline_may_be_full_path(tmp_path, name):
    for version, correct_count in (("old", 200), ("new", 240)):
        write_scored_run(tmp_path / version, make_logits(correct_count), TARGETS, backbone=f"/models/{version}/vilt")
    assert report_differences(tmp_path, name)[0].mean == pytest.approx(10)


def test_baseline_name_resolves_to_axis_and_label():
    labels = {"method": ["Probe", "MuAP"], "length": ["4", "8"], "layers": ["4"]}
    assert [find_baseline(name, labels) for name in ("probe", "length=4")] == [("method", "Probe"), ("length", "4")]
    with pytest.raises(ConfigError, match="could be 'length=4' or 'layers=4'"):
        find_baseline("4", labels)
    with pytest.raises(ConfigError, match=r"none of the runs' labels \(method: Probe, MuAP;"):
        find_baseline("mpvr", labels)
