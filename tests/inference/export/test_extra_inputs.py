"""The export and the server of an adapter with feature columns and several images."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ConfigError, DataError
from muap_fast.inference.serving.settings import ServerSettings
from muap_fast.training.auto import selection
from tests.support import catalog
from tests.support.predictions import get_probabilities


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return catalog.write_catalog(tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="module")
def run(data, tiny_siglip, tmp_path_factory):
    """Every member is selected."""
    frame = pd.read_csv(data / "val.csv")
    frame["side"] = np.roll(frame["back"], 1)
    columns = {"feature_column": catalog.FEATURE_COLUMNS, "image_column": ["image", "back", "side"], "group_column": ""}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "is_significantly_better", lambda *_: True)
        patch.setattr("muap_fast.training.auto.member_fitting.MIN_VALIDATION_SAMPLES", 0)
        settings = {"backbone": tiny_siglip, "output": tmp_path_factory.mktemp("run"), "precision": "fp32"}
        return muap_fast.train(train=frame, test=frame, val_fraction=0.4, image_dir=data, **settings, **columns)


@pytest.fixture(scope="module")
def directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "new"
    main(["export", str(run.folder), "--output", str(directory)])
    return directory


@pytest.fixture
def script(directory):
    return runpy.run_path(str(directory / "predict.py"))["Predictor"](directory)


def test_script_matches_predict_in_every_case(run, script, data):
    frame = pd.read_csv(data / "test.csv").assign(side=lambda frame: np.roll(frame["back"], 2))
    frame = frame.assign(**{name: f"{data}/" + frame[name] for name in ("image", "back", "side")})
    frame.loc[0, ["brand", "price"]] = ["never seen", "1e9"]
    expected = muap_fast.load(run, precision="fp32").predict(frame)
    actual = script.predict(frame["text"], frame["image"], columns=frame)
    assert len({row["case"] for row in expected}) > 10
    assert [row["case"] for row in actual] == [row["case"] for row in expected]
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"price": ["€5"]}, r"'€5' in the column 'price' is not a number in \$"),
        ({"cost": [5]}, "columns has 'cost'"),
        ({"back": [b"broken"]}, r"columns\['back'\]\[0\] can't be read"),
        ({"price": [None]}, "sample 0 has neither"),
    ],
)
def test_script_names_invalid_cells(script, columns, message):
    with pytest.raises(ValueError, match=message):
        script.predict(columns=columns)


def test_script_takes_columns_as_flags(script, directory):
    command = [sys.executable, directory / "predict.py", "--column", "brand=Bolt", "--column", "price=$2,500"]
    row = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert row["case"] == "text+image+image2+image3_missing"
    (expected,) = script.predict(columns={"brand": ["bolt"], "price": [2500]})
    assert row["p_c"] == pytest.approx(expected["p_c"])


def test_int8_is_refused(run, tmp_path):
    with pytest.raises(ConfigError, match="int8 supports only a text and one image"):
        muap_fast.export(run, tmp_path / "int8", precision="int8")


@pytest.mark.parametrize("source", ["run", "export"])
def test_server_reads_columns_and_opens_no_path(source, run, script, data):
    from tests.support import servers

    predictor, error_type = (muap_fast.load(run), DataError) if source == "run" else (script, ValueError)
    path = data / "test0-back.png"
    cells = [
        {"price": 0, "back": servers.encode_base64(path.read_bytes())},
        {"brand": "Acme"},
        {"back": str(path)},
        {"Back": str(path)},
        {"price": "cheap"},
    ]
    with servers.serve_in_thread(predictor, error_type, ServerSettings()) as client:
        info = client.get("/info").json()
        response = client.post("/predict", json={"samples": [{"columns": columns} for columns in cells]})
    assert (info["feature_columns"], info["extra_image_columns"]) == (["brand", "price"], ["back", "side"])
    rows = response.json()["predictions"]
    expected = predictor.predict(columns={"price": [0, None], "back": [path, None], "brand": [None, "Acme"]})
    np.testing.assert_allclose(get_probabilities(rows[:2]), get_probabilities(expected), atol=1e-4)
    for row, message in zip(rows[2:], ("never opened", "may only have the model's", "not a number"), strict=True):
        assert message in row["error"]


@pytest.mark.parametrize(("reader_version", "expected_kinds"), [(2, ["category"] * 2), (3, ["date", "number"])])
def test_local_dates_and_units_resume_and_export(tiny_siglip, tmp_path, reader_version, expected_kinds):
    rows = [
        {
            "text": f"one {index}",
            "day": f"3/{1 + index % 30}/2024",
            "weight": f"{index % 30} kg",
            "label": index % 30 // 10,
        }
        for index in range(90)
    ]
    settings = {"feature_column": ["day", "weight"], "image_column": "", "reader_version": reader_version}
    data = catalog.write_rows(tmp_path / "rows.csv", rows)
    muap_fast.train(data=data, backbone=tiny_siglip, output=tmp_path / "run", method="probe", **settings)
    run = muap_fast.train(output=tmp_path / "run", resume=True)
    predictor = muap_fast.load(run, precision="fp32")
    assert [column.kind for column in predictor.extra_schema.feature_columns] == expected_kinds

    directory = muap_fast.export(run, tmp_path / "export")
    script = runpy.run_path(str(directory / "predict.py"))["Predictor"](directory)
    inputs = {"texts": [None, None], "images": [None, None]}
    inputs["columns"] = {"day": ["3/2/2024", "2024-03-29"], "weight": ["1 kg", "28000 g"]}
    expected = get_probabilities(predictor.predict(**inputs))
    np.testing.assert_allclose(get_probabilities(script.predict(**inputs)), expected, atol=1e-4)
    assert reader_version == 2 or expected.argmax(1).tolist() == [0, 2]
