"""Parsing, inference and encoding of single feature columns."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from muap_fast.data.extra_schema import ExtraSchema
from muap_fast.data.features.encoding import FeatureColumn
from muap_fast.data.features.fitting import (
    MAX_CATEGORIES_PER_COLUMN,
    describe_feature_column,
    fit_feature_columns,
    infer_feature_column,
)
from muap_fast.data.features.values import parse_quantity, read_feature_cell
from muap_fast.errors import ConfigError, DataError

PRICES = [f"{index * 7.3:.2f}" for index in range(40)]


def fit_column(values, setting="x"):
    cells = list(map(read_feature_cell, values))
    (column,) = fit_feature_columns([infer_feature_column(setting, cells)], [cells])
    return column


def encode_values(column, values):
    return column.encode_cells(list(map(read_feature_cell, values)))


@pytest.mark.parametrize(
    ("text", "decimal_separator", "expected"),
    [
        ("0", ".", (0, "")),
        ("-.5", ".", (-0.5, "")),
        ("1.5E+03", ".", (1500, "")),
        ("1,234,567.5", ".", (1_234_567.5, "")),
        ("12,34,567", ".", (1_234_567, "")),
        ("1'234.5", ".", (1234.5, "")),
        ("1.234,5", ",", (1234.5, "")),
        ("1\N{NARROW NO-BREAK SPACE}234,5\N{NO-BREAK SPACE}€", ",", (1234.5, "€")),
        ("\N{MINUS SIGN}3", ".", (-3, "")),
        ("-$1,200", ".", (-1200, "$")),
        ("R$ -5", ".", (-5, "R$")),
        ("($12.50)", ".", (-12.5, "$")),
        ("12EUR", ".", (12, "EUR")),
        ("45 %", ".", (0.45, "%")),
        ("1,5 KG", ",", (1.5, "kg")),
        *((text, ".", None) for text in ("1,5", "0,500", "1.2.3", ".", "5k", "12 pcs", "A12", "1e999", "inf", "--1")),
    ],
)
def test_numbers_are_parsed(text, decimal_separator, expected):
    assert parse_quantity(read_feature_cell(text), decimal_separator) == expected


def test_a_zero_is_data_and_every_null_is_blank():
    blanks = [None, "", " ", "NA", "#N/A", "-", float("nan"), np.float32("nan"), Decimal("NaN"), pd.NA, pd.NaT]
    assert set(map(read_feature_cell, [*blanks, np.datetime64("NaT", "s"), pa.scalar(None)])) == {None}
    zeros = [0, 0.0, "0", np.int8(0), Decimal(0), pa.scalar(0)]
    encoded = encode_values(fit_column([-1, 0, 1, 2]), [None, *zeros])
    assert encoded[:, 0].tolist() == [1] + [0] * len(zeros)
    assert (encoded[1:] == encoded[1]).all()


@pytest.mark.parametrize(
    ("values", "setting", "expected_kind"),
    [
        (PRICES, "x", "number"),
        ([*PRICES, "call us"], "x", "number"),
        ([0, 1, 1], "x", "number"),
        ([True, "FALSE", "yes", 0, None], "x", "boolean"),
        (["no", "se", "no"], "x", "category"),
        ([date(2020, 1, 1), "2021/05/06 07:08:09Z", np.datetime64("2022-01-01", "ns")], "x", "date"),
        (["38", "40", "42", "XL"], "x", "category"),
        (["01234", "90210"], "x", "category"),
        (["01234", "90210"], "x:number", "number"),
        (["64 GB", "128 GB", "64 GB"], "x", "category"),
        (["64 GB", "128 GB", "64 GB"], "x:number", "number"),
        ([f"{30 + index // 4}{'ABCD'[index % 4]}" for index in range(40)] * 2, "x", "category"),
        ([f"{30 + index // 3}{'LRS'[index % 3]}" for index in range(36)] * 2, "x", "category"),
        ([f"1.{index // 9}.{10 + index % 9}" for index in range(36)] * 2, "x", "category"),
        ([f"\N{MINUS SIGN}{index} °C" for index in range(30)], "x", "number"),
        ([1, 2, 3], "x:category", "category"),
        (list(range(50)), "x:number", "number"),
    ],
)
def test_kind_is_inferred(values, setting, expected_kind):
    column = fit_column(values, setting)
    assert (column.name, column.kind) == ("x", expected_kind)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.500", "950"], "'1.500' may mark decimals or thousands"),
        (["", None], "blank in every training row"),
        (list(range(100, 150)), "looks like a row number"),
        ([f"SKU-{index}" for index in range(50)], "50 distinct values in 50 cells"),
        ([f"{index} pcs" for index in range(50)], "remove unknown units"),
        ([*(f"{index} g" for index in range(700, 730)), "2,310 kg"], "'2,310 kg' may mark decimals or thousands"),
        (["3/14/2024", "3/15/2024", "03.01.2024"], "others such as '03.01.2024'. A spreadsheet may have swapped"),
        (["3/4/2024", "5/6/2024"], "'3/4/2024' may start with the day or the month.*price:day-first"),
        ([f"3/{day}/24" for day in range(1, 30)] * 2, "dates without a century"),
    ],
)
def test_unusable_column_is_named(values, message):
    with pytest.raises(DataError, match=f"'price'.*{message}"):
        fit_column(values, "price")


def test_one_cell_decides_the_decimal_separator_and_an_ambiguity_is_reported():
    assert fit_column(["1.234", "2,5"]).parse_values(["1.234", 1.234]).tolist() == [1234, 1.234]
    assert fit_column(["1,234", "2.5"]).parse_value("1,234") == 1234
    assert fit_column(["1.234", "950"], "x:decimal-comma").parse_value("1.234") == 1234
    for cells, is_ambiguous in ((["1.234", "9.500"], True), (["1.234", "9.5"], False)):
        assert ("'1.234' is read as 1.234" in describe_feature_column(fit_column(cells), cells)) == is_ambiguous


@pytest.mark.parametrize(
    "date_format",
    [
        "%-m/%-d/%Y %-I:%M:%S %p",
        "%a %d/%m/%Y  %H:%M:%S",
        "%-dth %B %Y %H:%M:%S",
        "%d.%m.%Y, %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        "%A, %B %-d, %Y %H:%M:%S",
        "%Y/%-m/%-d %-H:%M:%S",
        "%Y.%m.%d %H:%M:%S.000 UTC",
    ],
)
def test_dates_in_a_local_format_give_the_encoding_of_iso_dates(date_format):
    moments = [datetime(2023, 1, 1) + timedelta(days=9 * index, hours=index, seconds=index) for index in range(60)]
    cells = [moment.strftime(date_format) for moment in moments]
    column = fit_column(cells)
    assert np.array_equal(encode_values(column, cells), encode_values(fit_column(moments), moments))
    assert np.array_equal(encode_values(column, cells), encode_values(column, moments))
    assert list(column.find_errors(["31/31/2024", "1 Foo 2024", cells[0]])) == [0, 1]


@pytest.mark.parametrize(
    ("cell", "setting", "expected"),
    [
        ("3/4/2024", "x:day-first", "2024-04-03"),
        ("3/4/2024", "x:month-first", "2024-03-04"),
        ("3.4.2024", "x", "2024-04-03"),
    ],
)
def test_date_order_follows_the_annotation_or_a_point(cell, setting, expected):
    column = fit_column([cell], setting)
    assert column.parse_value(cell) == column.parse_value(expected)


@pytest.mark.parametrize(
    ("training_cell", "cell", "expected"),
    [
        ("11/26/2024", "01.09.2024", "2024-09-01"),
        ("11/26/2024", "01-09-2024", None),
        ("11/26/2024", "26/11/2024", None),
        ("26.11.2024", "1/9/2024", None),
        ("Nov 6, 2024", "9/1/2024", None),
        ("2024-11-06", "31 Jan 2025", "2025-01-31"),
        ("11.2023", "03.2024", "2024-03-01"),
    ],
)
def test_order_of_day_and_month_applies_only_to_the_training_separator(training_cell, cell, expected):
    column = fit_column([training_cell])
    assert column.parse_value(cell) == (expected and column.parse_value(expected))


@pytest.mark.parametrize("annotation", ["day-first", "decimal-comma"])
def test_prediction_refuses_another_format_than_that_of_training(annotation):
    schema = ExtraSchema((fit_column(["11/26/2024"]),))
    assert schema.resolve_column_settings(None, {"feature_column": "day:month-first"}) == {"feature_column": ("day",)}
    with pytest.raises(ConfigError, match=f"'day:{annotation}' is not the format of the adapter's 'x'"):
        schema.resolve_column_settings(None, {"feature_column": f"day:{annotation}"})


def test_measurements_are_converted_to_the_most_frequent_unit():
    column = fit_column([*(f"{index} kg" for index in range(30)), "500 g"])
    assert column.unit == "kg"
    assert column.parse_values(["500g", "2 LB", "7", 7.0]) == pytest.approx([0.5, 0.90718474, 7, 7])
    assert column.find_errors(["3 cm", "$3"]).keys() == {0, 1}


def test_a_unit_among_bare_numbers_is_invalid():
    assert fit_column([*PRICES, "5m"]).find_errors(["5m"]) == {0: "'5m' in the column 'x' is not a number"}


@pytest.mark.parametrize("template", ["{} kg", "{}/3/2024", "3/{}/24"])
def test_reader_version_2_keeps_local_formats_as_categories(template):
    cells = [template.format(index) for index in range(1, 30)] * 2
    assert infer_feature_column("x", cells, infers_local_formats=False).kind == "category"


def test_another_currency_or_an_infinity_is_invalid():
    errors = fit_column(["$1", "$2", "3"]).find_errors(["$5", "5", None, "€5", float("inf")])
    assert errors == {
        3: "'€5' in the column 'x' is not a number in $",
        4: "inf in the column 'x' is not a number in $",
    }


def test_outliers_are_clipped_and_leave_the_other_values_distinct():
    values = np.linspace(0, 1, 200).tolist()
    encoded = encode_values(fit_column([*values, 1e300]), [-1e300, 0, 0.4, 0.5, 1, 1e300])
    assert np.array_equal(encoded[0], encoded[1]) and np.array_equal(encoded[-2], encoded[-1])
    assert np.linalg.norm(encoded[2] - encoded[3]) > 0.2
    assert np.linalg.norm(encoded[0] - encoded[-1]) == pytest.approx(2**0.5)


def test_a_rare_nonzero_value_is_not_clipped():
    zero, five = encode_values(fit_column([0] * 500 + [5]), [0, 5])
    assert not np.array_equal(zero, five)


def test_categories_ignore_spelling_and_unseen_ones_share_an_indicator_with_rare_ones():
    column = fit_column(["Big  Co", "big co", 7, "7.0", "once"], "x:category")
    assert column.categories == ("7", "big co")
    assert encode_values(column, [None, "once", "unseen", "007", " BIG CO"]).argmax(1).tolist() == [0, 1, 1, 2, 3]


def test_a_negative_code_is_one_category_as_a_text_and_as_a_number():
    column = fit_column(["-1", "-1", "1", "1"], "x:category")
    assert encode_values(column, ["-1", -1, "-1.0", 1]).argmax(1).tolist() == [2, 2, 2, 3]


def test_vocabulary_keeps_the_most_frequent_categories():
    column = fit_column([f"c{index}" for index in range(2000)] * 2 + ["c999"])
    assert len(column.categories) == MAX_CATEGORIES_PER_COLUMN
    assert "c999" in column.categories


def test_bare_number_beyond_the_range_of_percentages_is_invalid():
    column = FeatureColumn("discount", "number", unit="%", knots=(0.1, 1.5))
    cells = ["45%", 0.45, "1.2", "450%", "45", 45.0]
    assert [column.parse_value(cell) for cell in cells] == [0.45, 0.45, 1.2, 4.5, None, None]
