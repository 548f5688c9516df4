"""The public Python API: its typed keywords, and errors that name keywords in place of flags."""

import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.cli.setting_groups import INTERNAL_SETTINGS
from muap_fast.config.audit import AuditOptions
from muap_fast.config.base import get_value_type, is_repeatable
from muap_fast.config.data import PATH_SETTINGS, SOURCE_SETTINGS
from muap_fast.config.inference import EvaluateOptions, LoadOptions
from muap_fast.config.keywords import convert_flags_to_keywords, use_keywords_in_errors
from muap_fast.config.model import InapplicableSettingError
from muap_fast.config.signatures import AuditKeywords, EvaluateKeywords, LoadKeywords, PathArgument, TrainKeywords
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError, MuapError, Stopped

PATH_KEYWORDS = {
    *PATH_SETTINGS,
    "backbone",
    "text_backbone",
    "image_backbone",
    "resnet",
    "init_from",
    "lora_from",
    "output",
    "config",
}
BACKBONE_DEPENDENT_KEYWORDS = {"prompt_length", "prompt_layers", "first_prompt_layer"}


def get_union_members(annotation):
    return set(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else {annotation}


@pytest.mark.parametrize(
    ("keywords", "options_class"),
    [
        (TrainKeywords, TrainOptions),
        (LoadKeywords, LoadOptions),
        (EvaluateKeywords, EvaluateOptions),
        (AuditKeywords, AuditOptions),
    ],
)
def test_typed_keywords_equal_options_fields(keywords, options_class, built_in_methods_only):
    owners = options_class.get_setting_owners()
    annotations = get_type_hints(keywords)
    assert annotations.keys() == owners.keys() - INTERNAL_SETTINGS
    for name, annotation in annotations.items():
        field = owners[name][0].model_fields[name]
        actual = get_union_members(annotation)
        expected = get_union_members(field.annotation)
        if name in SOURCE_SETTINGS:
            assert Any in actual
        elif is_repeatable(field):
            assert {str, NoneType} < actual
        elif name in PATH_KEYWORDS:
            assert get_value_type(field)[0] is str and actual == expected | get_union_members(PathArgument)
        elif name in BACKBONE_DEPENDENT_KEYWORDS:
            assert actual == expected | {NoneType}
        else:
            assert actual == expected, name


def test_importing_the_package_loads_no_dependency():
    program = "import sys, muap_fast; print({'torch', 'numpy', 'pydantic', 'rich'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Check --label-column.", "Check label_column."),
        ("pass --missing both, or --no-cache", "pass missing='both', or cache=False"),
        ("needs --missing text, image or both", "needs missing='text', 'image' or 'both'"),
        ("--method must be probe; --method probe gives it", "method must be probe; method='probe' gives it"),
        ("--image-bits 12 if it is dark, or --lr 1e-3.", "image_bits=12 if it is dark, or lr=1e-3."),
        ("pass --text-column '' or --text-column NAME", "pass text_column='' or text_column='NAME'"),
        ("pass --unlabelled=-1,NA --on-bad-rows skip;", "pass unlabelled='-1,NA', on_bad_rows='skip';"),
        ("Go on with --resume --output runs/a-1", "Go on with resume=True, output='runs/a-1'"),
        ("--literal-texts is True, and was False", "literal_texts is True, and was False"),
        ("--data my files/a.csv doesn't exist", "data my files/a.csv doesn't exist"),
        ("can't use --seed, and doesn't need --lr", "can't use seed, and doesn't need lr"),
    ],
)
def test_flags_become_keywords(message, expected):
    assert convert_flags_to_keywords(message) == expected
    assert convert_flags_to_keywords(expected) == expected


@pytest.mark.parametrize(
    "message",
    [
        "the label 'use --lr 3' is rare",
        'the text "it\'s --no-cache" is empty',
        "run `muap cache --clear` or `muap train --resume`",
        "For tables and charts: muap report runs --data x",
        "srun --gpus-per-task=1 --no-such-setting",
        "hub/models--data--vilt and runs/--seed",
    ],
)
def test_quoted_text_commands_and_unknown_flags_are_unchanged(message):
    assert convert_flags_to_keywords(message) == message


def test_conversion_keeps_the_exception_object():
    stopped = Stopped("Pass --resume", 15)
    with pytest.raises(Stopped, match="Pass resume=True") as raised, use_keywords_in_errors():
        raise stopped
    assert raised.value is stopped and stopped.exit_status == 143


def test_public_calls_name_keywords(tiny_run, tiny_data, tmp_path):
    with pytest.raises(InapplicableSettingError, match="fusion='cross' has no effect with method='probe'"):
        muap_fast.train(method="probe", fusion="cross")
    with pytest.raises(ConfigError, match=r"^row_budget must"):
        muap_fast.load(tiny_run, row_budget=0)
    with pytest.raises(ConfigError, match=r"^missing_rate must"):
        muap_fast.evaluate(tiny_run, data=tiny_data, missing_rate=70)
    with pytest.raises(MuapError, match=r"^output "):
        muap_fast.export(tiny_run, Path(__file__) / "export")
    predictor = muap_fast.load(tiny_run)
    with pytest.raises(ConfigError, match=r"^on_bad_rows must"):
        predictor.predict(["one"], on_bad_rows="ignore")
    with pytest.raises(MuapError, match=r"\(text_column\)"):
        predictor.predict_file(tiny_data / "test.csv", tmp_path / "predictions.csv", text_column="absent")


def test_commands_keep_flags_and_leave_the_api_unaffected(tiny_run, tiny_data, capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", str(tiny_run.folder), "--data", str(tiny_data), "--missing-rate", "70"])
    assert "muap: --missing-rate must" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"^lr must"):
        muap_fast.train(lr=-1)
