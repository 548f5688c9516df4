"""A report attributes a score only to what produced it."""

import numpy as np
import pytest

import muap_fast
from muap_fast.artifacts.migrations.settings import LEGACY_SETTINGS
from muap_fast.errors import ConfigError
from muap_fast.report.loading import load_study
from muap_fast.report.page import write_report
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.sweep.grid import Sweep, Trial
from muap_fast.sweep.manifest import write_manifest
from tests.support import tiny
from tests.support.fake_comparisons import TARGETS, make_logits, report_differences
from tests.support.fake_runs import (
    VISUALBERT_FINGERPRINTS,
    make_probe_result,
    update_metrics,
    write_run,
    write_scored_run,
)

pytestmark = pytest.mark.usefixtures("without_charts")


def write_sweep(directory, cells):
    """`cells` has the labels and the overrides of each run."""
    trials = [Trial(labels, {"seed": 0} | overrides) for labels, overrides in cells]
    write_manifest(directory, Sweep("", trials))
    return [write_run(directory / trial.name, 0.6, **trial.overrides) for trial in trials]


def read_scores(directory):
    write_report(directory, directory / "report")
    return tiny.read_csv(directory / "report" / "scores.csv")


@pytest.mark.parametrize("layout", ["runs", "method", "kind"])
@pytest.mark.parametrize(
    ("name", "values"),
    [("backbone", ["siglip", "siglip2"]), ("lr", [0.1, 0.01]), ("prompt_length", [4, 8]), ("epochs", [1, 2])],
)
def test_setting_that_changes_with_method_is_axis(tmp_path, layout, name, values):
    cells = [{"method": method, name: value} for method, value in zip(("muap", "mpvr"), values, strict=True)]
    if layout == "runs":
        for index, overrides in enumerate(cells):
            write_run(tmp_path / str(index), 0.6, **overrides)
    else:
        write_sweep(tmp_path, [({layout: overrides["method"]}, overrides) for overrides in cells])
    assert set(load_study(tmp_path).axes) == {name, "kind" if layout == "kind" else "method"}
    assert [row[name] for row in read_scores(tmp_path)] == list(map(str, values))


def test_setting_that_method_ignores_is_not_axis(tmp_path):
    write_run(tmp_path / "probe", 0.6, method="probe")
    write_run(tmp_path / "muap", 0.6, prompt_length=4, kl_text=0, fusion="cross", probe_fallback=False)
    assert load_study(tmp_path).axes == ["method"]


def test_setting_that_changes_with_backbone_is_named(tmp_path):
    for backbone, epochs in (("vilt", 20), ("siglip", 2)):
        for method in ("muap", "mpvr"):
            write_run(tmp_path / f"{backbone}-{method}", 0.6, backbone=backbone, method=method, epochs=epochs)
    assert write_report(tmp_path, tmp_path / "report").axes == ["backbone", "method"]
    assert "also differ, together with the labels shown: epochs." in (tmp_path / "report" / "scores.md").read_text()


def test_method_label_visualbert_needs_no_backbone_axis(tmp_path):
    cells = [({"method": "MuAP"}, {}), ({"method": "VisualBERT"}, {"method": "probe", "backbone": "visualbert"})]
    update_metrics(write_sweep(tmp_path, cells)[1], fingerprints=VISUALBERT_FINGERPRINTS)
    assert load_study(tmp_path).axes == ["method"]


@pytest.mark.parametrize("baseline", ["Probe", "siglip"])
def test_difference_never_spans_method_and_backbone(tmp_path, baseline):
    write_scored_run(tmp_path / "probe", make_logits(200), TARGETS, method="probe", backbone="siglip")
    write_scored_run(tmp_path / "muap2", make_logits(300), TARGETS, backbone="siglip2")
    with pytest.raises(ConfigError, match=r"no finished run with the same seed and (backbone|method)"):
        report_differences(tmp_path, baseline)
    write_scored_run(tmp_path / "muap", make_logits(204), TARGETS, backbone="siglip")
    assert [difference.mean for difference in report_differences(tmp_path, baseline)] == pytest.approx(
        [1 if baseline == "Probe" else 24]
    )


@pytest.mark.parametrize("axis", ["method", "kind"])
@pytest.mark.parametrize(("outcomes", "prefix"), [([True, True], "Probe, in place of"), ([True, False], "Probe or")])
def test_probe_adapter_is_not_labeled_as_method(tmp_path, axis, outcomes, prefix):
    cells = [({axis: "MuAP head"}, {"seed": seed}) for seed in (0, 1)] + [({axis: "MPVR input"}, {"method": "mpvr"})]
    for run, won in zip(write_sweep(tmp_path, cells), [*outcomes, False], strict=True):
        update_metrics(run, probe=make_probe_result(won=won))
    muap, mpvr = read_scores(tmp_path)
    assert (muap["method"], muap["seeds"], mpvr["method"]) == (f"{prefix} MuAP head", "2", "MPVR input")
    assert mpvr["published"] and not muap["published"]


def test_explicit_method_does_not_repeat_run_that_kept_probe(tmp_path):
    update_metrics(write_run(tmp_path / "default", 0.7), probe=make_probe_result(won=True, validated_better=True))
    explicit_run = write_run(tmp_path / "named", 0.6, probe_fallback=False)
    update_metrics(explicit_run, probe=make_probe_result(won=False, validated_better=True))
    scores = {row["method"]: float(row["mean"]) for row in read_scores(tmp_path)}
    assert scores == pytest.approx({"Probe, in place of MuAP head": 70, "MuAP head": 60})


def test_runs_without_test_split_are_compared_by_estimate(tiny_settings, tmp_path):
    settings = tiny_settings | {"data": tiny.write_data(tmp_path / "data", splits={"train": 45}), "val_fraction": 0.4}
    directory = tmp_path / "runs"
    runs = [muap_fast.train(**settings | {"output": directory / name}, method=name) for name in ("muap", "probe")]
    muap, probe = (100 * run.metrics["estimate"]["value"] for run in runs)
    assert report_differences(directory)[0].mean == pytest.approx(muap - probe)
    scores, intervals = (tiny.read_csv(directory / "report" / f"{name}.csv") for name in ("scores", "intervals"))
    assert [(row["score"], float(row["mean"])) for row in scores] == [
        ("cross-fitted accuracy", value) for value in (muap, probe)
    ]
    assert float(intervals[0]["high"]) == 100 * runs[0].metrics["estimate"]["interval"][1]

    np.save(runs[0].folder / "cross_fitted_logits.npy", np.zeros(3))
    with pytest.raises(ConfigError, match="isn't as training wrote it"):
        report_differences(directory)
    update_metrics(runs[0].folder, estimate={"source": None, "value": None, "interval": None, "reason": "of a test"})
    with pytest.raises(ConfigError, match="a score that selected the weights is no estimate"):
        report_differences(directory)


def test_seeds_with_different_reader_versions_are_not_averaged(tmp_path):
    old_run, _ = write_sweep(tmp_path, [({"method": "muap"}, {"seed": seed}) for seed in (0, 1)])
    settings = read_json_object(old_run / "settings.json")
    write_json(old_run / "settings.json", {name: settings[name] for name in settings.keys() - LEGACY_SETTINGS.keys()})
    assert [labels for labels, _ in load_study(tmp_path).runs] == [{"reader_version": "1"}, {"reader_version": "2"}]


@pytest.mark.parametrize(
    ("name", "value", "is_axis"),
    [
        ("lr", 0.5, True),
        ("max_text_len", 7, False),
        ("fit_thresholds", False, False),
        ("score_unseen_labels", False, False),
    ],
)
def test_seeds_with_different_defaults_are_separated_where_the_release_changed_the_result(
    tmp_path, name, value, is_axis
):
    run_directory, _ = write_sweep(tmp_path, [({"method": "muap"}, {"seed": seed}) for seed in (0, 1)])
    write_json(run_directory / "settings.json", read_json_object(run_directory / "settings.json") | {name: value})
    assert [name in labels for labels, _ in load_study(tmp_path).runs] == [is_axis] * 2


def test_seeds_with_different_heads_are_not_averaged(tmp_path):
    cells = [({"method": method}, {"method": method, "seed": seed}) for method in ("mora", "lora") for seed in (0, 1)]
    run_directory, *_ = write_sweep(tmp_path, cells)
    assert {tuple(labels) for labels, _ in load_study(tmp_path).runs} == {("method",)}
    settings = read_json_object(run_directory / "settings.json")
    write_json(run_directory / "settings.json", settings | {"start_from_probe": not settings["start_from_probe"]})
    assert len({tuple(labels.values()) for labels, _ in load_study(tmp_path).runs}) == 3
