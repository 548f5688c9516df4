"""A method's own settings, from their declaration to flags, sweeps, stored files and pickles."""

import pickle
import re
import subprocess
import sys
from typing import Literal
from unittest.mock import patch

import pytest
from pydantic import create_model, model_validator
from safetensors.torch import load_file

import muap_fast
from muap_fast.cli.main import main
from muap_fast.config.model import METHOD_OPTIONS
from muap_fast.config.resolve import merge_overrides
from muap_fast.config.training import RESERVED_SETTING_NAMES, TrainOptions
from muap_fast.errors import ArtifactError, ConfigError, MethodError
from muap_fast.model.methods import Field, ModelOptions, PromptMethod
from muap_fast.model.methods.muap import Muap
from muap_fast.report.loading import load_study
from muap_fast.storage.files import read_json_object, write_json
from muap_fast.sweep.grid import read_sweep
from tests.support import tiny

SCRIPT = """
from typing import Literal

import torch
from torch import nn

from muap_fast.cli.main import main
from muap_fast.model.methods import Field, ModelOptions, PromptMethod, Prompts


class LowRank(PromptMethod, name="low_rank"):
    class Options(ModelOptions):
        rank: int = Field(2, ge=1, description="100% of the factors' inner size")
        squash: Literal["tanh", "sin"] = "tanh"
        scaled: bool = True
        limit: float | None = Field(None, gt=0)

    def __init__(self, options, width):
        super().__init__(options, width)
        self.squash = getattr(torch, options.squash)
        self.left = nn.Parameter(torch.randn(3, options.prompt_layers, options.prompt_length, options.rank))
        self.right = nn.Parameter(torch.randn(options.rank, width) / (options.rank if options.scaled else 1))

    def forward(self, run):
        return Prompts(self.squash(self.left @ self.right))


if __name__ == "__main__":
    main()
"""


pytestmark = pytest.mark.usefixtures("built_in_methods_only")


@pytest.fixture
def script_path(tmp_path):
    (tmp_path / "low_rank.py").write_text(SCRIPT)
    return tmp_path / "low_rank.py"


@pytest.fixture
def low_rank(script_path, monkeypatch):
    monkeypatch.syspath_prepend(script_path.parent)
    yield __import__("low_rank").LowRank
    del sys.modules["low_rank"]


def declare_method(name, **fields):
    options = create_model("Options", __base__=ModelOptions, **fields)
    return type(name, (PromptMethod,), {"Options": options}, name=name)


def capture_help(command, capsys):
    with pytest.raises(SystemExit), patch.dict("os.environ", COLUMNS="1000"):
        main([command, "--help"])
    return " ".join(capsys.readouterr().out.split())


def test_flags_reach_method_and_files_and_are_checked_on_resume(low_rank, tiny_settings, tmp_path, capsys):
    assert "--method low_rank: --rank N 100% of the factors' inner size (default: 2)" in capture_help("train", capsys)
    method_settings = {"rank": 3, "squash": "sin", "scaled": False, "limit": None}
    run = tiny_settings["output"]
    flags = tiny.to_flags(tiny_settings | {"method": "low_rank", "rank": 3, "squash": "sin", "max_steps": 5})
    main(["train", *flags, "--no-scaled"])
    for name in ("settings.json", "adapter.json"):
        assert read_json_object(run / name).items() >= (method_settings | {"fusion": "head", "level": "input"}).items()
    assert load_file(run / "adapter.safetensors")["prompts.right"].shape == (3, 48)

    with pytest.raises(ConfigError, match="rank is 4, and was 3"):
        muap_fast.train(output=run, resume=True, rank=4)
    muap_fast.train(output=run, resume=True)
    by_keywords = muap_fast.train(
        **tiny_settings | {"output": tmp_path / "keywords"}, method="low_rank", **method_settings
    )
    repeated = muap_fast.train(config=run / "settings.json", output=tmp_path / "repeated")
    run_directories = (run, by_keywords.folder, repeated.folder)
    assert len({(directory / "adapter.safetensors").read_bytes() for directory in run_directories}) == 1


def test_predictor_loads_and_unpickles_with_method_settings(low_rank, script_path, tiny_settings):
    run = muap_fast.train(**tiny_settings, method="low_rank", rank=3, squash="sin", max_steps=1)
    predictor = muap_fast.load(run)
    assert isinstance(predictor.adapter.options, low_rank.Options) and predictor.adapter.options.squash == "sin"
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).predict(['two'])[0]['p_a'])"
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps(predictor), cwd=script_path.parent
    )
    assert float(output) == pytest.approx(predictor.predict(["two"])[0]["p_a"], abs=1e-6)

    content = read_json_object(run.folder / "adapter.json")
    write_json(run.folder / "adapter.json", {name: value for name, value in content.items() if name != "squash"})
    with pytest.raises(ArtifactError, match="it lacks 'squash'"):
        muap_fast.load(run)
    del PromptMethod.registry["low_rank"], METHOD_OPTIONS["low_rank"]
    with pytest.raises(ConfigError, match="not 'low_rank'; import"):
        muap_fast.load(run)
    with pytest.raises(ConfigError, match="import the method 'low_rank'"):
        muap_fast.train(config=run.folder / "settings.json", output=run.folder / "again")


def test_sweep_varies_method_settings_and_report_needs_no_method_class(script_path, tiny_settings, tmp_path):
    (tmp_path / "sweep.yaml").write_text("grid: {method: [low_rank, probe], rank: [2, 3]}")
    flags = tiny.to_flags(tiny_settings | {"epochs": 1, "squash": "tanh"})
    subprocess.run([sys.executable, script_path, "sweep", tmp_path / "sweep.yaml", "--no-estimate", *flags], check=True)
    sweep_directory = tiny_settings["output"]
    main(["report", str(sweep_directory)])
    actual = [
        (labels["method"], labels["rank"], run.settings.get("rank")) for labels, run in load_study(sweep_directory).runs
    ]
    assert actual == [("low_rank", "2", 2), ("low_rank", "3", 3), ("probe", "2", None)]
    (sweep_directory / "sweep.json").unlink()  # Without the manifest, the runs must still be told apart by `rank`.
    assert sorted(labels["rank"] for labels, _ in load_study(sweep_directory).runs) == ["2", "3", "unset"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "low_rank", "rank": 0}, "--rank must be at least 1, not 0"),
        ({"method": "low_rank", "rank": True}, "--rank must be a whole number, not True"),
        ({"method": "low_rank", "limit": 0}, "--limit must be greater than 0, not 0"),
        (
            {"method": "low_rank", "fusion": "cross"},
            "--fusion cross has no effect with --method low_rank: it is for muap, muap-lora",
        ),
        ({"rank": 3}, "--rank 3 has no effect with --method muap: it is for low_rank"),
        ({"squash": "cos"}, "--squash must be one of tanh, sin, not 'cos'"),
    ],
)
def test_invalid_method_setting_raises_one_line_error(low_rank, settings, message):
    with pytest.raises(ConfigError) as error:
        TrainOptions(**settings)
    assert str(error.value) == message


def test_other_method_settings_are_dropped_at_default_or_on_method_change(low_rank):
    assert TrainOptions(method="mpvr", rank=2, fusion="head") == TrainOptions(method="mpvr")
    saved = TrainOptions(method="low_rank", rank=5).to_saved_dict()
    assert TrainOptions(**merge_overrides(saved, {"method": "mpvr"})) == TrainOptions(method="mpvr")
    assert TrainOptions(**merge_overrides({"fusion": "cross"}, {"method": "muap"})).model.fusion == "cross"


def test_undeclared_options_include_built_in_ones_and_subclasses_inherit():
    type("Plain", (PromptMethod,), {}, name="plain")
    type("Child", (Muap,), {}, name="child")
    options = ModelOptions(method="plain", fusion="cross", level="attention")
    assert (options.fusion, options.level) == ("cross", "attention")
    assert ModelOptions(method="child", fusion="cross").fusion == "cross"
    with pytest.raises(ConfigError, match=r"it is for muap, muap-lora, child$"):
        ModelOptions(method="probe", fusion="cross")


def test_methods_share_a_flag_with_separate_defaults_and_limits(tmp_path, capsys):
    declare_method("narrow", hidden=(int, Field(4, le=8)), mode=(Literal["a"], "a"))
    declare_method("wide", hidden=(int, Field(64, ge=16)), mode=(Literal["b"], "b"), prompt_length=(int, 2))
    text = capture_help("sweep", capsys)
    assert "--method narrow, wide: --hidden N narrow: (default: 4); wide: (default: 64) --mode {a,b}" in text
    (tmp_path / "sweep.yaml").write_text("grid: {method: [narrow, wide]}\nsettings: {hidden: ~, prompt_length: ~}")
    models = [TrainOptions(**trial.overrides).model for trial in read_sweep(str(tmp_path / "sweep.yaml")).trials]
    assert [(options.hidden, options.prompt_length) for options in models] == [(4, 16), (64, 2)]
    assert TrainOptions(**TrainOptions.validate_individually({"method": "wide", "hidden": 32})).model.hidden == 32
    with pytest.raises(ConfigError, match="--hidden must be less than or equal to 8, not 32"):
        TrainOptions(method="narrow", hidden=32)
    with pytest.raises(MethodError, match="has another type than --hidden has for narrow"):
        declare_method("third", hidden=(str, "few"))


def test_local_options_class_validates_jointly_and_pickles():
    class Heads(PromptMethod, name="heads"):
        class Options(ModelOptions):
            heads: int = 2

            @model_validator(mode="after")
            def divides(self):
                if self.prompt_length % self.heads:
                    raise ValueError("--heads must divide --prompt-length")
                return self

    settings = TrainOptions(**TrainOptions.validate_individually({"method": "heads", "heads": 3, "prompt_length": 6}))
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(ConfigError, match=r"^--heads must divide --prompt-length$"):
        TrainOptions(method="heads", heads=3)


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("hidden", (int, ...), "needs a default"),
        ("hidden", (int, Field(1, alias="size")), "alias"),
        ("hidden", (dict[str, int], {}), "must be an int, float"),
        ("hidden", (int | str, 1), "must be an int, float"),
        ("hidden", (Literal[1, 2], 1), "must be an int, float"),
        ("prompt_length", (str, "long"), "another type"),
        *[(name, (int, 1), "built-in name") for name in ("lr", "backbone", "workers", "labels", "no_cache")],
    ],
)
def test_setting_that_cannot_be_a_flag_is_rejected(name, field, message):
    with pytest.raises(MethodError, match=f"the setting {name} of the method bad .*{message}"):
        declare_method("bad", **{name: field})
        TrainOptions()


def test_all_other_flags_and_adapter_keys_are_reserved(tiny_run, capsys):
    flags = {flag.replace("-", "_") for flag in re.findall(r" --(?:no-)?([a-z][\w-]*) ", capture_help("sweep", capsys))}
    assert (
        flags | read_json_object(tiny_run.folder / "adapter.json").keys()
        <= RESERVED_SETTING_NAMES | TrainOptions.get_setting_owners().keys()
    )
