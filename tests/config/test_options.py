import os
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from muap_fast.config.resolve import apply_recipe, expand_missing_specs
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ConfigError

VALIDATORS = [TrainOptions.validate_individually, lambda settings: TrainOptions(**settings).to_flat_dict()]
NOT_UTF_8 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize("validate", VALIDATORS)
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("epochs", np.int16(3), 3),
        ("lr", np.float32(0.5), 0.5),
        ("lr", Fraction(1, 4), 0.25),
        ("lr", 1, 1.0),
        ("data", Path(NOT_UTF_8), NOT_UTF_8),
        ("fusion", np.str_("cross"), "cross"),
    ],
)
def test_values_are_converted_to_builtin_types(validate, name, value, expected):
    actual = validate({name: value})[name]
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize("validate", VALIDATORS)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": True}, "--lr must be a number, not True"),
        ({"lr": np.True_}, "--lr must be a number, not np.True_"),
        ({"lr": Decimal(1)}, "--lr must be a number, not Decimal('1')"),
        ({"lr": "1"}, "--lr must be a number, not '1'"),
        ({"lr": float("inf")}, "--lr must be at least 0, not inf"),
        ({"seed": None}, "--seed must be a whole number, not None"),
        ({"cache": 1}, "--cache must be true or false, not 1"),
        ({"data": b"x"}, "--data must be text, not b'x'"),
        ({"plots": NOT_UTF_8}, r"--plots must be one of longest, all, not 'caf\udce9'"),
        ({"schedule": {}}, "unknown setting: schedule"),
    ],
)
def test_invalid_value_raises_one_line_error(validate, settings, message):
    with pytest.raises(ConfigError) as error:
        validate(settings)
    assert str(error.value) == message


@pytest.mark.parametrize("training_settings", [{}, {"missing": "none"}, {"missing": "text", "missing_rate": 0.2}])
@pytest.mark.parametrize(("pattern", "rate"), [("image", None), (None, 0.4), (None, 0), ("both", 1)])
def test_evaluation_resolves_patterns_and_rates_like_the_test_split(training_settings, pattern, rate):
    missing_options = apply_recipe(
        TrainOptions(**training_settings, test_missing=pattern, test_missing_rate=rate), None
    ).missing
    patterns = [] if pattern is None else [pattern]
    rates = [] if rate is None else [rate]
    assert expand_missing_specs(patterns, rates, missing_options.to_flat_dict()) == [missing_options.get_spec("test")]
