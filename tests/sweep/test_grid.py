from collections import Counter
from pathlib import Path

import pytest

from muap_fast.config.presets import PAPER_BACKBONE
from muap_fast.config.resolve import apply_recipe
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError
from muap_fast.report.published import find_published_score
from muap_fast.storage.files import write_json
from muap_fast.sweep.grid import list_recipes, read_sweep
from muap_fast.sweep.validation import validate_trial

# For each recipe: its runs per seed on one dataset, and how many of them have a published score.
RUN_COUNTS = {
    "muap-table-1": (21, 21),
    "muap-table-2": (5, 5),
    "muap-table-3": (4, 0),
    "muap-table-4": (5, 5),
    "muap-table-5": (16, 16),
    "muap-figure-3": (60, 12),
    "muap-figure-4": (18, 18),
    "muap-figure-6": (3, 3),
    "muap-figure-7": (18, 18),
    "mpvr-position": (8, 1),
    "mpvr-length": (6, 1),
}


@pytest.fixture
def read_sweep_text(tmp_path):
    def write_and_read(text, *arguments, **keywords):
        (tmp_path / "sweep.yaml").write_text(text)
        return read_sweep(str(tmp_path / "sweep.yaml"), *arguments, **keywords)

    return write_and_read


@pytest.mark.parametrize("name", RUN_COUNTS)
def test_recipe_expands_to_distinct_runs_with_published_settings(name, tmp_path):
    trials = [validate_trial(trial) for trial in read_sweep(name, data=[str(tmp_path)], seeds=[0]).trials]
    distinct_options = {apply_recipe(TrainOptions(**trial.overrides), "hateful_memes") for trial in trials}
    published_scores = []
    for options in distinct_options:
        settings = options.to_saved_dict() | {"backbone": PAPER_BACKBONE}
        if score := find_published_score(
            "hateful_memes", settings, 1000, False, "visualbert" in (options.backbone or "")
        ):
            published_scores.append(score)
    assert (len(distinct_options), len(published_scores)) == RUN_COUNTS[name]
    assert {(options.dataset.plots, options.model.prompt_init) for options in distinct_options} == {("all", "authors")}
    departures = [departure for score in published_scores for departure in score.departures]
    assert len(departures) == (6 if name == "muap-table-1" else 0)
    assert all("our reading" in departure for departure in departures)


def test_every_recipe_has_expected_run_counts():
    assert list_recipes().keys() == {"demo", "compare-methods", *RUN_COUNTS}


def test_table_1_has_18_muap_runs_per_seed():
    sweep = read_sweep("muap-table-1", {"method": "muap"}, data=["imdb", "food", "memes"])
    assert Counter(trial.overrides["seed"] for trial in sweep.trials) == {0: 18, 1: 18, 2: 18}


def test_table_1_matches_the_seven_published_columns():
    trials = read_sweep("muap-table-1", {"missing": "both"}, ["imdb"], [0]).trials
    scores = {
        trial.labels["method"]: find_published_score(
            "mmimdb",
            apply_recipe(TrainOptions(**trial.overrides), "mmimdb").to_saved_dict(),
            7799,
            False,
            trial.labels["method"] == "VisualBERT",
        ).value
        for trial in trials
    }
    assert list(scores) == [
        "ViLT",
        "MPVR input",
        "MPVR attention",
        "VisualBERT",
        "Ma et al.",
        "MuAP head",
        "MuAP cross",
    ]
    assert list(scores.values()) == [36.30, 42.41, 41.56, 37.23, 41.28, 42.57, 43.92]


@pytest.mark.parametrize("model_types", [["vilt"], ["visual_bert"], ["visual_bert", "vilt"]])
def test_table_1_assigns_backbones_by_family(tmp_path, model_types):
    directories = {model_type: str(tmp_path / str(index)) for index, model_type in enumerate(model_types)}
    for model_type, directory in directories.items():
        write_json(Path(directory, "config.json"), {"model_type": model_type})
    sweep = read_sweep("muap-table-1", {"missing": "text", "resnet": "mine"}, ["d"], [0], list(directories.values()))
    actual = {
        trial.labels["method"]: (trial.overrides.get("backbone"), trial.overrides.get("resnet"))
        for trial in sweep.trials
    }
    assert actual.pop("VisualBERT") == (directories.get("visual_bert", "uclanlp/visualbert-vqa-coco-pre"), "mine")
    assert list(actual.values()) == [(directories.get("vilt", PAPER_BACKBONE), None)] * 6


def test_multiple_backbones_form_an_axis_unless_groups_name_one(read_sweep_text):
    assert [trial.name for trial in read_sweep_text("{}", backbones=["a", "b"]).trials] == [
        "backbone=a,seed=0",
        "backbone=b,seed=0",
    ]
    assert [trial.overrides for trial in read_sweep_text("{}", backbones=["a"]).trials] == [
        {"backbone": "a", "seed": 0}
    ]
    with pytest.raises(ConfigError, match="one VisualBERT and one other model here, not a and b"):
        read_sweep("muap-table-1", data=["d"], backbones=["a", "b"])


def test_benchmark_recipe_requires_data():
    with pytest.raises(ConfigError, match=r"--data is needed: .*Hateful Memes"):
        read_sweep("muap-table-2")


def test_values_are_parsed_by_setting_type(read_sweep_text):
    text = "settings: {lr: 1e-3, missing: none, text_column: no, text_step: no, epochs: 010, batch_size: null}"
    (trial,) = read_sweep_text(text).trials
    assert trial.overrides == {
        "lr": 0.001,
        "missing": "none",
        "text_column": "no",
        "text_step": False,
        "epochs": 10,
        "seed": 0,
    }


def test_flags_override_settings_replace_lists_and_filter_groups(read_sweep_text):
    text = "settings: {epochs: 9}\ngrid:\n  lr: [0.1, 0.2]\n  kind: {A: {}, B: {fusion: cross}}\nseeds: [1, 2]"
    (trial,) = read_sweep_text(text, {"epochs": 2, "lr": 0.5, "fusion": "head"}, seeds=[7]).trials
    assert trial.name == "lr=0.5,kind=a,seed=7"
    assert trial.overrides == {"epochs": 2, "lr": 0.5, "fusion": "head", "seed": 7}
    with pytest.raises(ConfigError, match="--method mine matches no method of: Probe"):
        read_sweep("demo", {"method": "mine"})


def test_quoted_empty_value_disables_a_column(read_sweep_text):
    trials = read_sweep_text("settings: {image_column: ''}\ngrid: {text_column: [caption, '']}").trials
    assert [(trial.overrides["image_column"], trial.overrides["text_column"]) for trial in trials] == [
        ("", "caption"),
        ("", ""),
    ]


def test_sweep_path_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.yaml").write_text("seeds: [4]")
    assert [trial.name for trial in read_sweep("~/mine.yaml").trials] == ["seed=4"]


def test_combinations_with_inapplicable_settings_are_excluded(read_sweep_text):
    def get_label_texts(sweep):
        return {" ".join(trial.labels.values()) for trial in sweep.trials}

    methods = "grid:\n  method: [muap, mpvr, probe]"
    full_sweep = read_sweep_text(methods + "\n  fusion: [head, cross]\n  level: [input, attention]")
    assert get_label_texts(full_sweep) == {
        "muap head input",
        "muap cross input",
        "mpvr head input",
        "mpvr head attention",
        "probe head input",
    }
    expected_reason = "--fusion cross has no effect with --method mpvr: it is for muap, muap-lora"
    assert expected_reason in full_sweep.exclusion_reasons
    assert get_label_texts(read_sweep_text(methods, {"fusion": "cross"})) == {"muap"}
    assert get_label_texts(read_sweep_text(methods, {"level": "attention"})) == {"mpvr"}
    assert get_label_texts(read_sweep("muap-table-1", {"level": "attention", "missing": "text"}, ["d"])) == {
        "d text MPVR attention"
    }


def test_label_cannot_escape_the_sweep_directory(read_sweep_text):
    (trial,) = read_sweep_text("grid: {kind: {'../../x y': {}}}").trials
    assert "/" not in trial.name and trial.labels == {"kind": "../../x y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has the keys"),
        ("grid: [", "line 1"),
        ("grid: {kind: {A: {}}}\nbaseline: B", "the baseline 'B' is none of"),
        ("grids: {}", "unknown key grids"),
        ("settings:\n  lr: 1\n  lr: 2", "line 3 gives lr a second time"),
        ("settings: {learning_rate: 1}", "unknown setting: learning_rate"),
        ("settings: {lr: [1, 2]}", "lists go under grid"),
        ("settings: {output: here}", "output can't be set"),
        ("settings: {text_step: maybe}", "true or false"),
        ("settings:\n  text_column:", "line 2 gives text_column no value"),
        ("settings: {lr: ''}", "--lr must be a number"),
        ("grid: {fusion: [head, crosss]}", "not 'crosss'"),
        ("settings: {method: probe, fusion: cross}", "has no effect"),
        ("seeds: 3", "seeds must be a list"),
        ("seeds: []", "seeds must be a list"),
        ("seeds: [1]\nsettings: {seed: 2}", "both given"),
        ("grid: {lr: [0.001, 1e-3]}", "lists a value twice"),
        ("grid: {epochs: [1, 2.5]}", "epochs=2.5,seed=0: --epochs must be a whole number"),
        ("grid: {missing: [text, none], missing_rate: [0.5]}", "missing=none.*--missing-rate needs"),
        ("grid: {lr: [1], kind: {A: {lr: 2}}}", "lr is set by two axes"),
        ("grid: {kind: {A: probe}}", "kind: A must hold settings"),
        ("grid: {case: {A: {}}}", "can't name groups"),
        ("grid: {kind: {A b: {}, a-B: {lr: 1}}}", "share the directory"),
        ("evaluate: {missing: [text]}", "two lists"),
        ("evaluate: {missing: [text], missing_rate: [1], seed: [1]}", "two lists"),
        ("title: [a]", "title must be text"),
        ("grid: lr", "grid must be lines"),
        ("grid: {lr: []}", "lr needs a list"),
        ("evaluate: {missing: [text], missing_rate: [70]}", "from 0 to 1"),
        ("settings: {lr: 1}\ngrid: {lr: [2, 3]}", "lr is given under both settings and grid"),
        ("seeds: [1]\nseeds: [2]", "line 2 gives seeds a second time"),
        ("grid: {kind: {A: {}, A: {lr: 1}}}", "gives A a second time"),
        ("seeds: [1]\n---\nseeds: [2]", "single document"),
        ("seeds: &a [*a]", "recursive"),
    ],
)
def test_invalid_file_raises_with_its_cause(read_sweep_text, text, message):
    with pytest.raises(ConfigError, match=message):
        read_sweep_text(text)


VALUES = list(range(1, 101))
OVERSIZED_FILES = {
    r"1,000,000 runs \(100 seed x 100 lr": f"seeds: {VALUES}\ngrid: {{lr: {VALUES}, epochs: {VALUES}}}",
    "100 axes": "grid:" + "".join(f"\n  axis{index}: {{A: {{}}}}" for index in VALUES),
    "1,100 pairs": f"evaluate: {{missing: {['text'] * 11}, missing_rate: {VALUES}}}",
    "more than 32 levels": "seeds: " + "[" * 50_000,
    "32 levels deep": "".join(" " * depth + "a:\n" for depth in range(600)),
    "100,000 values": "seeds: [&a0 [1, 1]" + "".join(f", &a{n} [*a{n - 1}, *a{n - 1}]" for n in VALUES) + "]",
    "limit of 0.25 MiB": "#" * 300_000,
    "too large a number": f"settings: {{epochs: {10**400}}}",
}


@pytest.mark.parametrize("message", OVERSIZED_FILES)
def test_oversized_file_is_rejected(read_sweep_text, message):
    with pytest.raises(ConfigError, match=message):
        read_sweep_text(OVERSIZED_FILES[message])


def test_aliases_expand_and_flags_reduce_a_grid_below_the_limit(read_sweep_text):
    text = f"seeds: &all {VALUES}\ngrid: {{lr: *all, epochs: *all}}"
    assert [trial.overrides["lr"] for trial in read_sweep_text(text, {"epochs": 1}, seeds=[0]).trials] == VALUES


@pytest.mark.parametrize(("methods", "expected"), [("[muap, ma]", PAPER_BACKBONE), ("[muap, mpvr]", None)])
def test_trials_share_one_default_backbone(tmp_path, methods, expected):
    path = tmp_path / "sweep.yaml"
    path.write_text(f"grid: {{method: {methods}}}")
    trials = read_sweep(str(path), data=["my-data"]).trials
    assert [trial.overrides.get("backbone") for trial in trials] == [expected, expected]


def test_setting_of_auto_needs_no_method(read_sweep_text, tmp_path):
    sweep = read_sweep_text("grid:\n  preset: [fast, balanced]\n  lora_rank: [4]\n", data=[str(tmp_path)], seeds=[0])
    assert [validate_trial(trial).overrides["preset"] for trial in sweep.trials] == ["fast", "balanced"]
