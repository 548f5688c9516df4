"""`callbacks=`, and `--report-to` with each tracker offline and without telemetry."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import muap_fast
from muap_fast.errors import ConfigError, DeviceError
from muap_fast.training.monitoring import trackers
from tests.support import tiny


class Recorder(muap_fast.Callback):
    def __init__(self, failing_step=None):
        self.events = []
        self.failing_step = failing_step

    def on_run_start(self, run_directory, settings, is_resumed):
        self.events.append((run_directory, settings["epochs"], is_resumed))

    def on_step(self, record):
        if record["step"] == self.failing_step:
            raise RuntimeError("pruned")
        self.events.append(record)

    def on_run_end(self, metrics):
        self.events.append(metrics)

    def on_run_error(self, error):
        self.events.append(error)


def test_callbacks_see_a_failed_run_and_its_resumption(tiny_settings, tiny_run):
    directory = tiny_settings["output"]
    observer, pruner, resumed = Recorder(), Recorder(failing_step=6), Recorder()
    with pytest.raises(RuntimeError, match="pruned") as raised:
        muap_fast.train(**tiny_settings, callbacks=[observer, pruner])
    assert observer.events == [(directory, 3, False), *tiny.read_log(directory), raised.value]
    assert pruner.events[-1] is raised.value
    run = muap_fast.train(output=directory, resume=True, callbacks=[resumed])
    assert resumed.events == [(directory, 3, True), *tiny.read_log(directory)[4:], run.metrics]
    assert run.metrics["test"] == tiny_run.metrics["test"]


def test_bad_observers_are_refused_before_the_data_is_read(tmp_path, monkeypatch):
    settings = {"data": tmp_path / "absent", "output": tmp_path / "run"}
    for callbacks in ([print], Recorder(), [Recorder]):
        with pytest.raises(ConfigError, match=r"list of muap_fast\.Callback instances"):
            muap_fast.train(**settings, callbacks=callbacks)
    with pytest.raises(ConfigError, match="mlflow or wandb, not 'comet'"):
        muap_fast.train(**settings, report_to=["wandb", "comet"])
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(DeviceError, match=r"muap-fast\[wandb\]"):
        muap_fast.train(**settings, report_to="wandb")
    assert list(tmp_path.iterdir()) == []


def test_both_trackers_get_a_resumed_run_as_one(tiny_settings, tmp_path):
    """The trackers run in a subprocess, because they keep threads and global state."""
    settings = tiny_settings | {"baselines": False, "report_to": ["mlflow", "wandb"]}
    program = (
        "import json, sys, muap_fast; settings = json.loads(sys.argv[1]); "
        "muap_fast.train(**settings, max_steps=4); muap_fast.train(**settings, resume=True)"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    variables |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    command = [sys.executable, "-c", program, json.dumps(settings, default=str)]
    subprocess.run(command, env=variables, cwd=tmp_path, check=True, timeout=600)
    directory = tiny_settings["output"]
    assert "report_to" not in json.loads((directory / "settings.json").read_text())

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:

        def read_metric(key):
            return database.execute("SELECT step, value FROM metrics WHERE key = ? ORDER BY step", [key]).fetchall()

        assert database.execute("SELECT name, status FROM runs").fetchall() == [("run", "FINISHED")]
        assert dict(database.execute("SELECT key, value FROM params"))["batch_size"] == "8"
        assert read_metric("train/loss") == [(record["step"], record["loss"]) for record in tiny.read_log(directory)]
        test_accuracy = json.loads((directory / "metrics.json").read_text())["test"]["accuracy"]
        assert read_metric("final/test/accuracy")[-1] == (12, test_accuracy)

    paths = sorted((tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1
    content = b"".join(path.read_bytes() for path in paths)
    for expected in ("batch_size", "final/test/accuracy", "val/accuracy", repr(tiny.read_log(directory)[-1]["loss"])):
        assert expected.encode() in content


def test_run_and_predictor_have_one_line_reprs(tiny_run):
    accuracy = tiny_run.metrics["test"]["accuracy"]
    assert repr(tiny_run) == f"Run('{tiny_run.folder}', method='muap', accuracy={accuracy:.3f})"
    assert repr(muap_fast.load(tiny_run, device="cpu")) == "Predictor(method='muap', label_count=3, device='cpu')"
