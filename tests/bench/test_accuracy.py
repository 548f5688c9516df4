import json
import re
from statistics import mean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import muap_fast
from bench import accuracy, tuning


def parse_table(markdown):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", markdown))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_table_matches_the_runs_and_finished_runs_are_skipped(tiny_siglip, tiny_data, tmp_path, monkeypatch, capsys):
    arguments = ["--data", str(tiny_data), "--output", str(tmp_path), "--variants", "fast", "--seeds", "0", "1"]
    arguments += ["--set", f"backbone={tiny_siglip}", "precision=fp32", "batch-size=8"]
    accuracy.main(arguments)
    markdown = (tmp_path / "accuracy.md").read_text(encoding="utf-8")
    assert markdown in capsys.readouterr().out

    def read_mean_accuracy(variant):
        paths = tmp_path.glob(f"*/{variant}-seed*/metrics.json")
        return mean(100 * json.loads(path.read_text())["test"]["accuracy"] for path in paths)

    probe_row, fast_row = parse_table(markdown)
    assert probe_row["All"] == probe_row["Probe baseline"]
    assert probe_row["Selected"] == probe_row["Against the probe"] == ""
    assert fast_row["All"].startswith(f"{read_mean_accuracy('fast'):.1f} ± ")
    assert fast_row["Selected"].startswith("probe")
    expected_difference = read_mean_accuracy("fast") - read_mean_accuracy("probe")
    assert fast_row["Against the probe"].startswith(f"{expected_difference:+z.1f} [")

    monkeypatch.setattr(muap_fast, "train", lambda **settings: pytest.fail("a finished run was trained again"))
    accuracy.main(arguments)
    assert (tmp_path / "accuracy.md").read_text(encoding="utf-8") == markdown

    for setting in ("missing_rate=0.5", "backbone=other/backbone"):
        with pytest.raises(SystemExit):
            accuracy.main([*arguments, setting])
        assert "has other settings" in capsys.readouterr().err


def test_family_column_groups_the_samples(tmp_path):
    assert accuracy.find_data_settings(tmp_path) == {"data": tmp_path}
    pq.write_table(pa.table({"family": ["bell"]}), tmp_path / "train.parquet")
    assert accuracy.find_data_settings(tmp_path) == {"data": tmp_path, "group_column": "family"}


def test_absent_data_directory_is_reported_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        accuracy.main(["--data", str(tmp_path / "absent")])
    assert "make data" in capsys.readouterr().err


def test_tuning_reports_validation_and_reads_no_test_split(tiny_siglip, tiny_data, tmp_path, capsys):
    arguments = ["--data", str(tiny_data), "--output", str(tmp_path), "--seeds", "0"]
    tuning.main([*arguments, "--variants", "preset=fast,batch_size=8", "--set", f"backbone={tiny_siglip}"])
    (metrics_path,) = tmp_path.glob("*/*/metrics.json")
    metrics = json.loads(metrics_path.read_text())
    assert "test" not in metrics
    output = capsys.readouterr().out
    assert f"{100 * metrics['val']['accuracy']:.1f} | {metrics['val']['loss']:.3f}" in output
    assert all(entry["name"] in output for entry in metrics["leaderboard"])
