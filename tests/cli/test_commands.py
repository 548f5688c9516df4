import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from muap_fast.cli.main import main
from muap_fast.cli.setting_groups import INTERNAL_SETTINGS
from muap_fast.config.base import format_flag
from muap_fast.config.training import TrainOptions
from tests.support import tiny
from tests.support.training_processes import find_free_port


def test_help_and_usage_errors_import_no_heavy_module():
    program = (
        "import sys\nfrom muap_fast.cli.main import main\n"
        "for argv in (['--help'], ['train', '--help'], ['train', '--lr', '-1']):\n"
        "    try: main(argv)\n"
        "    except SystemExit: pass\n"
        "print({'torch', 'numpy', 'transformers'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.endswith("set()\n")
    assert all(format_flag(name) in output for name in TrainOptions().to_flat_dict().keys() - INTERNAL_SETTINGS)


@pytest.mark.parametrize(
    ("arguments", "expected_fragment"),
    [
        ("train --fusoin head", "--fusoin"),
        ("train --fusion tail", "--fusion"),
        ("train --epochs many", "--epochs"),
        ("train --missing-rate 70", "--missing-rate"),
        ("train --data nowhere", "nowhere"),
        ("train --config nowhere.json", "nowhere.json"),
        ("train --resume", "--output"),
        ("predict ./nowhere --data a.csv --output b.csv", "nowhere"),
        ("predict run", "--data"),
        ("tran", "tran"),
        ("train --no-class-names", "--no-class-names"),
    ],
)
def test_invalid_argument_prints_one_line_that_names_it(arguments, expected_fragment, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    (line,) = capfd.readouterr().err.splitlines()
    assert exit_info.value.code == 2 and expected_fragment in line
    assert not list(tmp_path.glob("runs/*"))


def test_bad_rows_stop_the_run_or_are_listed_in_its_directory(tiny_settings, tmp_path, capfd):
    data = tiny.write_data(tmp_path / "data")
    (data / "train3.png").write_bytes(b"junk")
    arguments = ["train", *tiny.to_flags(tiny_settings | {"data": data, "max_steps": 1})]
    with pytest.raises(SystemExit):
        main(arguments)
    assert "train.csv, line 5" in capfd.readouterr().err
    main([*arguments, "--on-bad-rows", "skip"])
    assert [row["line"] for row in tiny.read_csv(tiny_settings["output"] / "bad_rows.csv")] == ["5"]
    assert "\x1b" not in capfd.readouterr().err  # plain lines, where there is no terminal


def test_evaluate_and_doctor_print_results(tiny_run, tiny_data, tmp_path, capfd):
    arguments = [
        "--data",
        tiny_data,
        "--missing",
        "text",
        "--missing-rate",
        "0.2",
        "0.8",
        "--output",
        tmp_path / "all.json",
    ]
    main(["evaluate", str(tiny_run.folder), *map(str, arguments)])
    lines = capfd.readouterr().out.splitlines()
    report = json.loads((tmp_path / "all.json").read_text())
    assert lines[1].startswith(f"Missing text 0.8, accuracy {report['results'][1]['accuracy']:.3f} [")
    assert lines[2].startswith("Mean drop")
    main(["doctor", "--kernels", "torch", "--precision", "fp16"])
    assert "fp16, PyTorch operations" in capfd.readouterr().out


def test_demo_trains_under_launcher_in_a_terminal(tmp_path, device):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus", "1", "--master_port", find_free_port()]
    primary_fd, secondary_fd = pty.openpty()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TERM": "xterm", "COLUMNS": "120"}
    command = [*launcher, Path(__file__).parents[2] / "train.py", "--fusion", "head"]
    raw_output = b""
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=secondary_fd, stderr=secondary_fd) as process:
        os.close(secondary_fd)
        with suppress(OSError):  # A pseudoterminal raises this when its other end closes.
            while chunk := os.read(primary_fd, 65536):
                raw_output += chunk
    os.close(primary_fd)
    terminal_output = raw_output.decode()
    assert process.returncode == 0, terminal_output[-3000:]
    assert all(
        fragment in terminal_output
        for fragment in ("This is the demo", "--data", "━", "alignment", "loss", "samples/s")
    )
    test_scores = json.loads((tmp_path / "runs/demo-1/metrics.json").read_text())["test"]
    assert test_scores["accuracy"] >= 0.8
    assert min(case["accuracy"] for case in test_scores["by_case"].values()) >= 0.7  # chance is 1 in 6


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("evaluate", "run/metrics.json"),
        ("evaluate", "data/train.csv"),
        ("evaluate", "data"),
        ("predict", "run/adapter.json"),
    ],
)
def test_output_never_replaces_data_or_run_files(tiny_run, tmp_path, monkeypatch, capfd, command, output):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run.folder, "run")
    tiny.write_data(tmp_path / "data")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/[!.]*.*")}
    with pytest.raises(SystemExit):
        main([command, "run", "--data", "data/test.csv", "--output", output])
    assert "--output" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*/[!.]*.*")} == before


def test_tilde_expands_to_home_directory(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny.write_data(tmp_path)))
    main(["predict", str(tiny_run.folder), "--data=~/test.csv", "--output=~/out/predictions.csv"])
    assert len(tiny.read_csv(tmp_path / "out/predictions.csv")) == 15
