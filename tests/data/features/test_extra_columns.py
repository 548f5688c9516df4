"""Feature columns and several image columns in the readers, and in the missing patterns."""

import json

import numpy as np
import pandas as pd
import pytest

from muap_fast.config.data import DatasetOptions
from muap_fast.data.dataset import Labels
from muap_fast.data.extra_schema import ExtraSchema
from muap_fast.data.features.encoding import FeatureColumn
from muap_fast.data.missing import draw_missing_mask
from muap_fast.data.readers.reading import read_dataset
from muap_fast.errors import ConfigError, DataError
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.modalities.modality import TOWER_BITS, count_present, get_case_name, get_modality
from tests.support.catalog import write_rows

FRAME = pd.DataFrame(
    {
        "text": ["a", None, "c", None],
        "image": ["1.png", None, "3.png", None],
        "back": [None, None, "4.png", "5.png"],
        "price": [0, 2.5, np.nan, np.nan],
        "brand": ["x", None, None, None],
        "label": list("abab"),
    }
)
COLUMNS = {"feature_column": ["price", "brand"], "image_column": ["image", "back"]}
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", decimal=",", na_rep="NA"),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "parquet": FRAME.to_parquet,
    "xlsx": lambda path: FRAME.to_excel(path, index=False),
}


def read_table(table, **settings):
    return read_dataset(DatasetOptions(data="<in memory>", **settings), tables={"data": table})


@pytest.mark.parametrize("suffix", [*WRITERS, "memory"])
def test_every_format_gives_the_same_values_and_cases(suffix, tmp_path):
    if suffix == "memory":
        dataset = read_table(FRAME, **COLUMNS)
    else:
        WRITERS[suffix](tmp_path / f"train.{suffix}")
        dataset = read_dataset(DatasetOptions(data=str(tmp_path), **COLUMNS))
    split = dataset.splits["train"]
    prices = dataset.extra_schema.feature_columns[0].parse_values(split.extras.features[0])
    np.testing.assert_array_equal(prices, FRAME["price"])
    assert list(map(get_case_name, split.missing_mask)) == [
        "image2_missing",
        "text+image+image2_missing",
        "features_missing",
        "text+image+features_missing",
    ]
    assert not dataset.unused_columns


def test_decimal_comma_does_not_apply_to_the_numbers_of_a_workbook(tmp_path):
    pd.DataFrame({"text": [0.5, "b", "c"], "weight": [1.125, "2,5", 3], "label": list("aba")}).to_excel(
        tmp_path / "train.xlsx", index=False
    )
    dataset = read_dataset(DatasetOptions(data=str(tmp_path), image_column="", feature_column="weight:decimal-comma"))
    split = dataset.splits["train"]
    assert dataset.extra_schema.feature_columns[0].parse_values(split.extras.features[0]).tolist() == [1.125, 2.5, 3]
    assert split.texts[0] == "0.5"


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("feature_column", ["Height", "WIDTH"], ("WIDTH", "Height")),
        ("feature_column", ["height", "w"], ("w", "height")),
        ("feature_column", ["w", "h"], ("w", "h")),
        ("image_column", ["back", "front"], ("front", "back")),
    ],
)
def test_a_column_with_its_training_name_keeps_its_training_index(name, columns, expected):
    schema = ExtraSchema((FeatureColumn("width", "number"), FeatureColumn("height", "number")), ("back",))
    assert schema.resolve_column_settings("front", {name: columns})[name] == expected


def test_a_dotted_name_reads_a_field(tmp_path):
    rows = [{"text": "a", "label": label, "meta": {"size": size}} for label, size in zip("ab", (3, None), strict=True)]
    (tmp_path / "train.json").write_text(json.dumps(rows))
    dataset = read_dataset(DatasetOptions(data=str(tmp_path), image_column="", feature_column="meta.size"))
    assert dataset.splits["train"].extras.features == ([3, None],)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feature_column": "cost"}, r"no column 'cost' \(--feature-column\)"),
        ({"feature_column": "Label"}, "'label' holds the labels"),
        ({"feature_column": "image"}, "'image' is also an image column"),
        ({"feature_column": "empty"}, "feature column 'empty' is blank in every training row"),
        ({"image_column": ["image", "side"]}, r"no column 'side' \(--image-column\)"),
        ({"image_column": ["image", "empty"]}, "image column 'empty' is blank in every training row"),
    ],
)
def test_unusable_column_is_named(settings, message):
    with pytest.raises(DataError, match=message):
        read_table(FRAME.assign(empty=None), **settings)


def test_a_list_is_a_bad_row_that_names_its_column():
    (bad_row,) = read_table(FRAME.assign(brand=["x", "x", ["y"], "y"]), feature_column="brand").bad_rows
    assert bad_row.line == 3 and "feature column 'brand', ['y'] is not a number or a category" in str(bad_row)


def test_too_many_image_columns_are_refused():
    with pytest.raises(ConfigError, match="names 7 columns, and the limit is 6"):
        DatasetOptions(image_column=list("abcdefg"))


def test_invalid_number_follows_the_bad_row_policy(tmp_path):
    rows = [{"text": "a", "price": index * 2.5, "label": "ab"[index % 2]} for index in range(30)]
    rows += [{"text": text, "price": "call us", "label": "a"} for text in ("b", "")]
    options = DatasetOptions(data=str(write_rows(tmp_path / "t.csv", rows)), image_column="", feature_column="price")
    with pytest.raises(DataError, match="line 32: invalid feature: 'call us' in the column 'price' is not a number"):
        read_dataset(options)
    assert len(read_dataset(options.replace(on_bad_rows="skip")).splits["train"]) == 30
    dataset = read_dataset(options.replace(on_bad_rows="missing"))
    assert len(dataset.bad_rows) == 2
    assert list(map(get_case_name, dataset.splits["train"].missing_mask[30:])) == ["image+features_missing"]


@pytest.fixture(scope="module")
def complete_rows():
    return [
        {"text": f"t{index}", "image": f"{index}.png", "back": f"b{index}.png", "price": index / 3, "brand": "x"}
        | {"label": "ab"[index % 2]}
        for index in range(200)
    ]


@pytest.fixture(scope="module")
def complete_split(complete_rows):
    return read_table(complete_rows, **COLUMNS).splits["train"]


@pytest.mark.parametrize("pattern", ["text", "image", "both", "auto"])
def test_extra_columns_do_not_change_which_samples_lack_a_text_or_an_image(pattern, complete_rows, complete_split):
    expected = draw_missing_mask(read_table(complete_rows).splits["train"], pattern, 0.7, 3, epoch=0)
    np.testing.assert_array_equal(draw_missing_mask(complete_split, pattern, 0.7, 3, epoch=0) & TOWER_BITS, expected)


@pytest.mark.parametrize(
    ("pattern", "expected_counts"),
    [("features", [0, 0, 120, 0]), ("image2", [0, 0, 0, 120]), ("any", [30] * 4), ("auto", [30] * 4)],
)
def test_patterns_remove_each_modality_at_its_rate(pattern, expected_counts, complete_split):
    missing_mask = draw_missing_mask(complete_split, pattern, 0.6, 0, epoch=0)
    assert [modality.is_missing(missing_mask).sum() for modality in complete_split.modalities] == expected_counts


def test_no_pattern_removes_the_last_modality():
    split = read_table(pd.concat([FRAME] * 10), **COLUMNS).splits["train"]
    for pattern in ("auto", "any", "both", "text", "features", "image2"):
        assert count_present(draw_missing_mask(split, pattern, 1.0, 0, epoch=0), split.modalities).all()
    with pytest.raises(ConfigError, match="image3 names a modality that the data lacks"):
        draw_missing_mask(split, "image3", 0.5, 0)


def test_scenarios_score_each_sample_once_without_each_modality(complete_split):
    missing_mask = draw_missing_mask(complete_split, "features", 0.25, 1)
    drawn_mask = missing_mask | draw_missing_mask(complete_split, "auto", 0, 0, epoch=0)
    targets = np.arange(200) % 2
    scenarios = Scenarios(Labels(("a", "b"), False), targets, missing_mask, drawn_mask, None, complete_split.modalities)
    is_correct = get_modality("image2").is_present(scenarios.missing_mask)
    logits = np.eye(2, dtype=np.float32)[np.where(is_correct, scenarios.targets, 1 - scenarios.targets)]
    scores = scenarios.compute_scores(logits)
    assert {name: (entry["samples"], entry["accuracy"]) for name, entry in scores["without"].items()} == {
        "text": (200, 1),
        "image": (200, 1),
        "features": (150, 1),
        "image2": (200, 0),
    }
    assert (scores["mixture"]["samples"], scores["mixture"]["accuracy"]) == (200, pytest.approx(0.85))
