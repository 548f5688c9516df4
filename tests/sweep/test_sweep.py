import json
import os
import shutil
import signal
import subprocess
import sys
import time
from statistics import mean
from unittest.mock import Mock

import pytest
from filelock import FileLock

import muap_fast
from muap_fast.backbones import loading
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.sweep import runner
from muap_fast.sweep.manifest import MANIFEST_FILE, read_current_evaluation
from muap_fast.training import resource_cache
from tests.support import tiny
from tests.support.sweep_jobs import InProcessPool


@pytest.fixture
def build_argv(tmp_path, tiny_data, tiny_backbone):
    def write_file_and_build_argv(text, *extra_arguments):
        (tmp_path / "study.yaml").write_text(f"settings: {json.dumps(tiny.SETTINGS)}\n{text}")
        paths = tiny.to_flags({"data": tiny_data, "backbone": tiny_backbone, "output": tmp_path / "out"})
        return ["sweep", str(tmp_path / "study.yaml"), *paths, *map(str, extra_arguments)]

    return write_file_and_build_argv


@pytest.fixture
def run_sweep_in_process(build_argv, monkeypatch):
    monkeypatch.setattr(runner, "WorkerPool", InProcessPool)
    return lambda text, *extra_arguments: main(build_argv(text, "--no-estimate", *extra_arguments))


def get_modification_times(directory, name):
    return {path.parent.name: path.stat().st_mtime_ns for path in directory.glob(f"*/{name}")}


def test_demo_recipe_trains_and_reports(tmp_path, capfd):
    main(["sweep", "demo", "--output", str(tmp_path), "--epochs", "1", "--batch-size", "192", "--prompt-layers", "1"])
    messages = capfd.readouterr().err
    assert 0 < messages.index("Estimate: about 0:") < messages.index("[1/6] Starting")
    assert "for 6 of 6 runs" in messages
    main(["report", str(tmp_path)])
    scores = {row["method"]: row for row in tiny.read_csv(tmp_path / "report" / "scores.csv")}
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("method=muap-head,*/metrics.json")]
    assert float(scores["MuAP head"]["mean"]) == pytest.approx(100 * mean(run["test"]["accuracy"] for run in runs))
    assert [row["seeds"] for row in scores.values()] == ["2"] * 3
    gains = {row["method"]: float(row["mean"]) for row in tiny.read_csv(tmp_path / "report" / "differences.csv")}
    assert gains["MuAP head"] == pytest.approx(float(scores["MuAP head"]["mean"]) - float(scores["Probe"]["mean"]))
    assert len(tiny.read_csv(tmp_path / "report" / "rates.csv")) == 3 * 3 * 4
    page = (tmp_path / "report" / "report.html").read_text()
    assert "These are demo runs" in page and "ublished" not in page


def test_sweep_run_equals_standalone_run_and_reuses_loaded_inputs(
    run_sweep_in_process, tmp_path, tiny_run, monkeypatch
):
    load_or_convert = Mock(wraps=loading.load_or_convert)
    read_dataset = Mock(wraps=resource_cache.read_dataset)
    monkeypatch.setattr(loading, "load_or_convert", load_or_convert)
    monkeypatch.setattr(resource_cache, "read_dataset", read_dataset)
    run_sweep_in_process(
        "grid: {resize: [aspect, square]}\nseeds: [1, 0]\nevaluate: {missing: [both], missing_rate: [0.6]}"
    )
    assert (load_or_convert.call_count, read_dataset.call_count) == (1, 2)
    (run,) = tmp_path.glob("out/*resize=square,seed=0")
    assert json.loads((run / "metrics.json").read_text())["test"] == tiny_run.metrics["test"]
    (evaluated,) = json.loads((run / "evaluation.json").read_text())["results"]
    assert evaluated["loss"] == pytest.approx(tiny_run.metrics["test"]["loss"], rel=1e-4)


def test_fusion_layer_is_searched_per_seed_and_report_averages_seeds(build_argv, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "WorkerPool", InProcessPool)
    argv = build_argv("grid: {method: [ma]}\nseeds: [0, 1, 2]", "--no-baselines", "--epochs", 1)
    main(argv)
    assert "for 3 of 3 runs to train" in capsys.readouterr().err
    assert len({read_json_object(path)["fusion_layer"] for path in tmp_path.glob("out/*/settings.json")}) > 1
    main(argv)
    assert "0 to do" in capsys.readouterr().err
    for directory in ("sweep", "runs"):
        main(["report", str(tmp_path / "out"), "--output", str(tmp_path / directory)])
        assert [row["seeds"] for row in tiny.read_csv(tmp_path / directory / "scores.csv")] == ["3"]
        (tmp_path / "out" / MANIFEST_FILE).unlink(missing_ok=True)


def test_second_invocation_runs_only_pending_work(run_sweep_in_process, tmp_path, capsys):
    sweep_directory = tmp_path / "out"
    run_sweep_in_process("", "--max-steps", 2)
    run_sweep_in_process("", "--dry-run")
    assert capsys.readouterr().out.endswith(",seed=0\n")
    run_sweep_in_process("")
    assert "Resuming after step 2" in capsys.readouterr().err
    previous_times = get_modification_times(sweep_directory, "metrics.json")
    run_sweep_in_process("evaluate: {missing: [text], missing_rate: [0.5]}", "--seeds", 1, "--row-budget", 500)
    run_sweep_in_process("evaluate: {missing: [text], missing_rate: [0.5, 1]}", "--seeds", 0, 1)
    assert previous_times.items() < get_modification_times(sweep_directory, "metrics.json").items()
    assert [len(json.loads(path.read_text())["results"]) for path in sweep_directory.glob("*/evaluation.json")] == [
        2,
        2,
    ]


def test_partial_run_is_evaluated_and_reevaluated_after_resume(run_sweep_in_process, tmp_path):
    text, sweep_directory = "evaluate: {missing: [text], missing_rate: [0.5]}", tmp_path / "out"
    run_sweep_in_process(text, "--max-steps", 0)
    main(["report", str(sweep_directory)])
    assert [row["stopped"] for row in tiny.read_csv(sweep_directory / "report" / "rates.csv")] == ["early, at step 0"]
    (path,) = sweep_directory.glob("*/evaluation.json")
    early_evaluation = read_json_object(path)
    run_sweep_in_process(text)
    final_evaluation = read_json_object(path)
    assert final_evaluation["results"] != early_evaluation["results"]
    write_json(path, {key: value for key, value in final_evaluation.items() if key != "adapter_sha256"})
    edited = path.read_bytes()
    path.with_name("error.txt").write_text("my notes")
    run_sweep_in_process(text)
    assert read_json_object(path)["adapter_sha256"] == final_evaluation["adapter_sha256"]
    renamed_files = {renamed_path.name: renamed_path.read_bytes() for renamed_path in path.parent.glob("*.?.*")}
    assert renamed_files == {"evaluation.2.json": edited, "error.2.txt": b"my notes"}


def test_evaluate_without_labeled_split_fails_before_training(run_sweep_in_process, tmp_path, tiny_backbone, capsys):
    data = tiny.write_data(tmp_path / "data", splits={"train": 9})
    (tmp_path / "only.yaml").write_text("evaluate: {missing: [text], missing_rate: [0.5]}")
    settings = tiny.SETTINGS | {"data": data, "backbone": tiny_backbone, "output": tmp_path / "out", "val_fraction": 0}
    with pytest.raises(SystemExit):
        main(["sweep", str(tmp_path / "only.yaml"), "--no-estimate", *tiny.to_flags(settings)])
    assert "`evaluate` has nothing to score" in capsys.readouterr().err
    assert not get_modification_times(tmp_path / "out", "settings.json")


def test_started_run_with_other_settings_is_rejected(run_sweep_in_process, tmp_path, tiny_data, tiny_settings, capsys):
    run_sweep_in_process("", "--validations", 2)
    manual_run = tmp_path / "out" / f"data={tiny_data.name},seed=5"
    muap_fast.train(**tiny_settings | {"output": manual_run, "seed": 5, "max_steps": 0})
    previous_times = get_modification_times(tmp_path / "out", "metrics.json")
    for extra_arguments, message in [
        (["--validations", 2, "--lr", 0.5], "lr is 0.5, and was 0.01"),
        ([], "validations is unset, and was 2"),
        (["--validations", 3, "--seeds", 1], "validations is 3, and was 2"),
        (["--validations", 2, "--seeds", 5], "this sweep didn't start"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run_sweep_in_process("", *extra_arguments)
        assert message in capsys.readouterr().err
    run_sweep_in_process("", "--validations", 2, "--shuffle", "balanced")  # the value that the run had by default
    assert get_modification_times(tmp_path / "out", "metrics.json") == previous_times


@pytest.mark.parametrize(
    ("modify_files", "changed_input"),
    [
        (lambda data, _: tiny.write_data(data, label=lambda index: "bca"[index % 3]), "data set"),
        (lambda data, _: shutil.copy(data / "test1.png", data / "test0.png"), "data set"),
        (lambda _, backbone: tiny.write_backbone(backbone, seed=1), "backbone"),
    ],
)
def test_runs_on_changed_files_are_never_averaged(
    run_sweep_in_process, tmp_path, tiny_data, tiny_backbone, capsys, modify_files, changed_input
):
    data, vilt = shutil.copytree(tiny_data, tmp_path / "data"), shutil.copytree(tiny_backbone, tmp_path / "vilt")
    settings = tiny.SETTINGS | {"data": data, "backbone": vilt, "epochs": 1}
    (tmp_path / "custom.yaml").write_text("title: Custom")
    argv = [
        "sweep",
        str(tmp_path / "custom.yaml"),
        "--no-estimate",
        *tiny.to_flags(settings | {"output": tmp_path / "out"}),
    ]
    main(argv)
    (first_run,) = tmp_path.glob("out/*seed=0")
    modify_files(data, vilt)
    for extra_arguments in ([], ["--seeds", "1"]):
        with pytest.raises(SystemExit, match="2"):
            main(argv + extra_arguments)
        assert f"the {changed_input} changed since {first_run} began" in capsys.readouterr().err

    shutil.copytree(first_run, tmp_path / "runs" / "before")
    for seed in (0, 1):
        muap_fast.train(**settings, seed=seed, output=tmp_path / "runs" / f"after{seed}")
    main(["report", str(tmp_path / "runs")])
    assert [row["seeds"] for row in tiny.read_csv(tmp_path / "runs" / "report" / "scores.csv")] == ["2", "1"]


def test_evaluation_of_changed_labels_is_not_current(tiny_settings, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    run = muap_fast.train(**tiny_settings | {"data": data}, max_steps=0).folder
    write_json(run / "evaluation.json", muap_fast.evaluate(run, data=data))
    assert read_current_evaluation(run)["split"] == "test"
    write_json(run / "evaluation.json", muap_fast.evaluate(run, data=tiny.write_data(data, label=lambda _: "a")))
    with pytest.raises(ArtifactError, match="another version"):
        read_current_evaluation(run)


def test_sweep_holds_out_groups(run_sweep_in_process, tmp_path, tiny_backbone):
    rows = "".join(f"one {index},{'ab'[index % 2]},{index // 6}\n" for index in range(24))
    (tmp_path / "data.csv").write_text(f"text,label,author\n{rows}")
    (tmp_path / "custom.yaml").write_text("grid: {group_column: [author, '']}")
    settings = {"data": tmp_path / "data.csv", "backbone": tiny_backbone, "output": tmp_path / "out", "max_steps": 0}
    flags = tiny.to_flags(tiny.SETTINGS | settings | {"image_column": ""})
    main(["sweep", str(tmp_path / "custom.yaml"), "--no-estimate", *flags])
    assert sorted(read_json_object(path)["val"]["samples"] for path in tmp_path.glob("out/*/metrics.json")) == [2, 6]


@pytest.mark.parametrize(
    ("text", "extra_arguments", "message"),
    [
        ("grid: {method: [muap, muapp]}", [], "not 'muapp'"),
        ("grid: {method: [mpvr], level: [input, attention]}", [], "even --prompt-length"),
        ("", ["--data", "./absent"], "./absent doesn't exist"),
        ("", ["--workers", 0], "at least 1"),
        ("", ["--resume"], "--resume is for `muap train`"),
    ],
)
def test_all_trials_are_validated_before_any_write(
    run_sweep_in_process, tmp_path, capsys, text, extra_arguments, message
):
    with pytest.raises(SystemExit, match="2"):
        run_sweep_in_process(text, *extra_arguments)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_locked_sweep_directory_is_rejected(run_sweep_in_process, tmp_path, capsys):
    with FileLock(tmp_path / "out" / ".sweep.lock"), pytest.raises(SystemExit):
        run_sweep_in_process("")
    assert "another sweep is running" in capsys.readouterr().err


def test_two_workers_continue_after_failure_and_stop_on_sigint(build_argv, tmp_path, capsys):
    sweep_directory = tmp_path / "out"
    argv = build_argv(
        "grid: {kind: {Deep: {prompt_layers: 9}, A: {}, B: {}, C: {}}}", "--no-estimate", "--epochs", 9999
    )
    process = subprocess.Popen([sys.executable, "-m", "muap_fast", *argv, "--workers", "2"], start_new_session=True)
    try:
        deadline = time.monotonic() + 240
        while len(get_modification_times(sweep_directory, "checkpoint.safetensors")) < 2:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        status = process.wait(120)
    assert status == 130
    assert len(get_modification_times(sweep_directory, "settings.json")) == 2
    assert ["Traceback" in log.read_text() for log in sweep_directory.glob("worker-*.log")] == [False, False]
    main(["report", str(sweep_directory)])
    states = [line.partition(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert states[0].startswith("failed: --prompt-layers 9") and states[1:] == ["unfinished"] * 2 + ["not started"]


def test_failed_run_gives_nonzero_status_and_is_retried(run_sweep_in_process, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(runner.RunJob, "__call__", lambda *_: runner.JobFailure("out of memory"))
        run_sweep_in_process("")
    assert "1 of 1 runs failed" in capsys.readouterr().err and get_modification_times(tmp_path / "out", "error.txt")
    run_sweep_in_process("")
    assert get_modification_times(tmp_path / "out", "metrics.json") and not get_modification_times(
        tmp_path / "out", "error.txt"
    )
