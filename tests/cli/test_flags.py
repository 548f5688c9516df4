"""Flags and settings files: no value is silently dropped, and flags are validated with the stored settings."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import muap_fast
from muap_fast.cli.flags import get_explicit_settings
from muap_fast.cli.main import build_parser, main
from muap_fast.errors import ArtifactError, ConfigError
from muap_fast.storage.files import MAX_JSON_BYTES, MAX_NESTING_DEPTH, read_json_object
from tests.support import tiny


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("train", "--id-column a", "--id-column b"),
        ("train", "--seed 0", "--seed 1"),
        ("train", "--config a", "--config b"),
        ("train", "--no-cache", "--cache"),
        ("evaluate run", "--data a", "--data b"),
        ("evaluate run", "--output a", "--output b"),
        ("predict run --output c", "--data a", "--data b"),
        ("sweep demo", "--lr 0.1", "--lr 0.2"),
        ("sweep demo", "--workers 1", "--workers 2"),
        ("report runs", "--output a", "--output b"),
        ("doctor", "--kernels torch", "--kernels triton"),
    ],
)
def test_flag_repeats_only_with_the_same_value(command, first, second):
    def parse_flags(*flags):
        return build_parser().parse_args(" ".join([command, *flags]).split())

    assert parse_flags(first, first) == parse_flags(first) != parse_flags(second)
    with pytest.raises(ConfigError, match=f"{first} and {second} are both given"):
        parse_flags(first, second)


def test_multi_value_flags_accumulate():
    arguments = build_parser().parse_args(["sweep", "demo", "--seed", "1", "--seeds", "2", "3", "--no-cache"])
    assert (arguments.seeds, get_explicit_settings(arguments)) == ([1, 2, 3], {"cache": False})


def test_flags_are_validated_with_stored_settings(tiny_settings, tmp_path, capfd):
    run = muap_fast.train(**tiny_settings | {"prompt_length": 2}, method="mpvr", level="attention", max_steps=1).folder
    overrides = {"level": "attention", "max_steps": 2}
    main(["train", "--resume", *tiny.to_flags(overrides | {"output": run})])
    main(["train", *tiny.to_flags(overrides | {"config": run / "settings.json", "output": tmp_path / "new"})])
    for directory in (run, tmp_path / "new"):
        assert (len(tiny.read_log(directory)), read_json_object(directory / "adapter.json")["method"]) == (2, "mpvr")
    for arguments in (["--resume"], ["--config", str(run / "settings.json"), "--method", "muap"]):
        with pytest.raises(SystemExit):
            main(["train", *arguments, *tiny.to_flags(overrides | {"output": tmp_path / "other"})])
        assert "no effect with --method muap" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"lr": 1, "seed": 0, "lr": 2}', "'lr' is given twice"),
        ('{"lr": ' + "[" * 100_000, "more than 32 levels"),
        ('{"lr": ' + "[" * 500 + "]" * 500 + "}", "more than 32 levels"),
    ],
    ids=["repeated", "too deep to parse", "too deep to use"],
)
@pytest.mark.parametrize(
    ("file_name", "command"),
    [
        ("settings.json", "train --config run/settings.json"),
        ("settings.json", "train --resume --output run"),
        ("adapter.json", "predict run --data a.csv --output b.csv"),
        ("settings.json", "report run"),
    ],
)
def test_malformed_json_error_names_its_cause(
    tiny_run, tmp_path, monkeypatch, capfd, file_name, command, content, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run.folder, "run")
    Path("run", file_name).write_text(content)
    with suppress(SystemExit):  # a report lists the run, and goes on
        main(command.split())
    assert message in capfd.readouterr().err


def test_json_depth_and_size_limits(tmp_path):
    path, content = tmp_path / "a.json", 0
    for _ in range(MAX_NESTING_DEPTH):
        content = {"a": content}
    path.write_text(json.dumps(content))
    assert read_json_object(path) == content
    with path.open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(ArtifactError, match="limit of 256 MiB"):
        read_json_object(path)
