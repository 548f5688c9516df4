"""No label becomes a class unintentionally, and a flag can keep every real class."""

import json
import re
import shutil

import pytest

import muap_fast
from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import DataError
from tests.support import tiny
from tests.support.data_builders import read_test_dataset, write_labeled_csv
from tests.support.sample_tables import (
    get_joined_labels,
)

MULTILABEL = {"task": "multilabel"}
KEEP_SPELLING = {"label_spelling": "keep"}


@pytest.mark.parametrize(
    ("cells", "overrides", "names"),
    [
        (["1.", "1", "+1", "1.0", "1.00e+00", "１", "0"], {}, "1,1,1,1,1,1,0"),
        (["1.000000000000000000e+00", "0E+00"], {}, "1,0"),
        (["007", "10", "1E1"], {}, "007,10,1E1"),
        (["TRUE", "True", "True", "false"], {}, "True,True,True,false"),
        (["a\u00a0b", "a  b", "\u200bc", "c\ufeff", "c"], {}, "a b,a b,c,c,c"),
        (["a\u200b|b", "b\u00a0|a"], MULTILABEL, "a+b,a+b"),
        (["[01, 2]", "[1]"], {"label_spelling": "merge"}, "1+2,1"),
        (
            ["CAT", "cat", "Cat", "hot_dog", "Hot dog", "Hot dog"],
            {"label_spelling": "merge"},
            "cat,cat,cat,Hot dog,Hot dog,Hot dog",
        ),
        # These resemble ambiguous labels, but are classes.
        (["-1", "1"], {}, "-1,1"),
        (["-2", "-1", "0"], {}, "-2,-1,0"),
        (["none", "unknown", "other"], {}, "none,unknown,other"),
        (["C", "C++", "C#", "A-", "A", "1-2", "12"], {}, "C,C++,C#,A-,A,1-2,12"),
        (["tench, Tinca tinca", "sea lion", "lion"], {}, "tench, Tinca tinca,sea lion,lion"),
        (["hot dog|ice cream", "hot|dog"], MULTILABEL, "hot dog+ice cream,dog+hot"),
        (["['hot dog']", "['tea']"], {}, "hot dog,tea"),
        (["👨\u200d👩", "می\u200cرود"], {}, "👨\u200d👩,می\u200cرود"),
    ],
)
def test_spellings_of_one_class_are_unified(tmp_path, cells, overrides, names):
    dataset = read_test_dataset(write_labeled_csv(tmp_path / "a.csv", *cells), **overrides)
    assert (",".join(get_joined_labels(dataset)), dataset.bad_rows) == (names, ())


@pytest.mark.parametrize(
    ("cells", "overrides", "message", "resolution", "names"),
    [
        (["[0.9, 0.05, 0.05]"], {}, "line 2: '0.05'", KEEP_SPELLING, ["0.05+0.9"]),
        (["[1e-05, 0.9]"], {"task": "multiclass"}, "line 2: '[1e-05", KEEP_SPELLING, ["[1e-05, 0.9]"]),
        (["0.9 0.1"], {}, "line 2: '0.9 0.1'", KEEP_SPELLING, ["0.9 0.1"]),
        (["1", "0.5"], {"task": "multiclass"}, "line 3: '0.5'", KEEP_SPELLING, ["1", "0.5"]),
        (["3,5", "33%", "1e-05"], {}, "line 4: '1e-05'", KEEP_SPELLING, ["3,5", "33%", "1e-05"]),
        (["0|1|0"], MULTILABEL, "0|1|0 holds a number twice", KEEP_SPELLING, ["0+1"]),
        (["[3, 0, 0]", "[1, 2, 0]"], {}, "[3, 0, 0] holds a number twice", KEEP_SPELLING, ["0+3", "0+1+2"]),
        (list(range(60)), {}, "and 54 more", KEEP_SPELLING, list(map(str, range(60)))),
        (["a" * 501], {}, "line 2: 'aaa", KEEP_SPELLING, ["a" * 501]),
        (["010", "10", "7"], {}, "line 2: '010'", KEEP_SPELLING, ["010", "10", "7"]),
        (["010", "10", "7"], {}, "line 3: '10'", {"label_spelling": "merge"}, ["10", "10", "7"]),
        (["a", "b", "A"], {}, "line 4: 'A'", KEEP_SPELLING, ["a", "b", "A"]),
        (["cat", "'cat'", "cat."], {}, "line 4: 'cat.'", {"label_spelling": "merge"}, ["cat"] * 3),
        (["1", "1", "true"], {}, "line 4: 'true'", {"label_spelling": "merge"}, ["1"] * 3),
        (["0", "1", "-1.0"], {}, "line 4: '-1'", {"keep_labels": "-1"}, ["0", "1", "-1"]),
        (["0", "1", "-100", "NA"], {}, "line 4: '-100'", {"unlabelled": "-100"}, ["0", "1"]),
        (["0", "1", "inf", "inf"], {}, "line 4: 'inf'", {"unlabelled": "inf"}, ["0", "1"]),
        ([*"0101", "total"], {}, "line 6: 'total'", {"keep_labels": "total"}, [*"0101", "total"]),
        (["EU", "NA", "None"], {}, "line 3: 'NA'", {"keep_labels": "NA,None"}, ["EU", "NA", "None"]),
        (["a", "nan", "#N/A", "?"], {}, "line 4: '#N/A'", {"unlabelled": "nan,#N/A,?"}, ["a"]),
        (["NA", "nan", "a"], {"unlabelled": "nan"}, "line 2: 'NA'", {"keep_labels": "NA"}, ["NA", "a"]),
        (["a|b", "nan"], MULTILABEL, "line 3: 'nan'", {"unlabelled": "nan"}, ["a+b"]),
        (["c", "a,b"], MULTILABEL, "line 3: 'a,b'", {"label_separator": ","}, ["c", "a+b"]),
        (["c", "a b"], MULTILABEL, "line 3: 'a b'", {"label_separator": " "}, ["c", "a+b"]),
        (["c", "a b"], MULTILABEL, "line 3: 'a b'", KEEP_SPELLING, ["c", "a b"]),
        (["a|b", "a; b"], MULTILABEL, "line 3: 'a; b'", KEEP_SPELLING, ["a+b", "a; b"]),
        (["a", "b", "a,b"], {}, "line 4: 'a,b'", {"task": "multiclass"}, ["a", "b", "a,b"]),
    ],
)
def test_ambiguous_label_error_names_the_flag_that_resolves_it(tmp_path, cells, overrides, message, resolution, names):
    path = write_labeled_csv(tmp_path / "a.csv", *cells)
    with pytest.raises(DataError, match=re.escape(message)) as error:
        read_test_dataset(path, **overrides)
    assert "=".join(tiny.to_flags(resolution)).replace(" ", "=") in str(error.value).replace("'", "").replace(" ", "=")
    assert get_joined_labels(read_test_dataset(path, **overrides | resolution)) == names


@pytest.mark.parametrize("classes", [("0", "1"), ("False", "True")])
def test_na_with_numeric_or_boolean_classes_is_no_label(tmp_path, classes):
    path = write_labeled_csv(tmp_path / "a.csv", *classes, "NA", "#DIV/0!")
    dataset = read_test_dataset(path)
    assert (dataset.classes, [row.line for row in dataset.bad_rows]) == (classes, [4, 5])
    assert str(dataset.bad_rows[0].cause) == "no label: 'NA' stands for none (see --keep-labels)"
    kept = read_test_dataset(path, keep_labels="NA", unlabelled="#DIV/0!")
    assert get_joined_labels(kept) == [*classes, "NA"]
    assert "With only one training sample" in kept.describe()


def test_other_splits_use_training_split_spelling(tmp_path):
    write_labeled_csv(tmp_path / "train.csv", "01", "Cat")
    write_labeled_csv(tmp_path / "test.csv", "1", "cat")
    with pytest.raises(DataError, match=r"test.csv, line 3: 'cat'"):
        read_test_dataset(tmp_path)
    options = DatasetOptions(data=tmp_path, label_spelling="merge")
    evaluated = read_dataset(options, classes=("01", "Cat"), multilabel=False, only_split="test")
    assert get_joined_labels(read_dataset(options), "test") == get_joined_labels(evaluated, "test") == ["01", "Cat"]


@pytest.mark.parametrize("placeholder", ["-1", "-1.0", "?", "NA"])
def test_test_split_with_only_placeholders_is_unlabeled(tmp_path, placeholder):
    write_labeled_csv(tmp_path / "train.csv", "a", "b")
    write_labeled_csv(tmp_path / "test.csv", placeholder, "")
    assert read_test_dataset(tmp_path).splits["test"].labels is None


def test_evaluation_inherits_label_settings(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", lambda index: ["a", "b", "A", "x"][index % 4])
    overrides = {"data": data, "label_spelling": "merge", "unlabelled": "b", "on_bad_rows": "skip", "max_steps": 0}
    run = muap_fast.train(**tiny_settings | overrides)
    (result,) = muap_fast.evaluate(run, data=data, on_bad_rows="skip", resamples=0)["results"]
    assert result["samples"] == run.metrics["test"]["samples"] == 11


def test_format_1_run_resumes_and_evaluates_without_label_rules(tiny_settings, tmp_path):
    cells = ["cat", "Cat", "1", "01", "nan", "-1", "0.5", "a b", "a\u00a0b"]
    data = tiny.write_data(tmp_path / "data", lambda index: cells[index % len(cells)])
    (data / "train2.csv").touch()
    run_directory = muap_fast.train(
        **tiny_settings | KEEP_SPELLING | {"data": data}, check_files=False, max_steps=1
    ).folder
    settings, adapter = (json.loads((run_directory / name).read_bytes()) for name in ("settings.json", "adapter.json"))
    for name in ("label_spelling", "unlabelled", "keep_labels", "check_files", "check_quotes", "reader_version"):
        del settings[name]
        adapter["data"].pop(name, None)
    adapter["format_version"] = 1
    (run_directory / "settings.json").write_text(json.dumps(settings))
    (run_directory / "adapter.json").write_text(json.dumps(adapter))
    shutil.rmtree(run_directory / ".muap")  # Format 1 has no such directory.
    trained_metrics = json.loads((run_directory / "metrics.json").read_bytes())["test"]
    (result,) = muap_fast.evaluate(run_directory, data=data, resamples=0)["results"]
    assert (result["samples"], result["loss"]) == (15, pytest.approx(trained_metrics["loss"], rel=1e-5))
    assert muap_fast.train(output=run_directory, resume=True, max_steps=2).metrics["steps"] == 2
    assert sorted(muap_fast.load(run_directory).labels) == sorted(cells)
