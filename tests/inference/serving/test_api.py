"""The HTTP API gives the rows of `predict`, and isolates and names bad input."""

import numpy as np
import pytest
from PIL import Image

import muap_fast
from muap_fast.errors import DataError
from muap_fast.inference.serving.settings import ServerSettings
from tests.support import tiny
from tests.support.exports import encode_image
from tests.support.predictions import get_probabilities
from tests.support.servers import encode_base64, serve_in_thread

SETTINGS = ServerSettings(max_samples=12, max_request_bytes=200_000, max_pixels=40_000, max_characters=50)
IMAGE = encode_image(tiny.make_image(np.random.default_rng(0), (30, 20)))
LARGE_IMAGE = encode_image(tiny.make_image(np.random.default_rng(1), (170, 170)))  # It is checked in a thread.


@pytest.fixture(scope="module")
def predictor(tiny_run):
    return muap_fast.load(tiny_run, precision="fp32")


@pytest.fixture(scope="module")
def client(predictor):
    with serve_in_thread(predictor, DataError, SETTINGS) as client:
        yield client


def assert_same_rows(response, expected):
    assert response.status_code == 200, response.text
    assert response.json() == {"predictions": [pytest.approx(row, abs=1e-5) for row in expected]}


def test_json_gives_the_rows_of_predict(client, predictor):
    samples = [
        {"text": "one two", "image": encode_base64(IMAGE)},
        {"image": f"data:image/png;base64,{encode_base64(LARGE_IMAGE)}"},
        {"text": "three", "image": None},
        {"text": "four", "image": ""},
        {"image": "\n".join(encode_base64(IMAGE).rstrip("=").replace("+", "-").replace("/", "_").partition("A"))},
    ]
    expected = predictor.predict(["one two", None, "three", "four", None], [IMAGE, LARGE_IMAGE, None, None, IMAGE])
    assert np.ptp(get_probabilities(expected), axis=0).max() > 1e-3
    assert_same_rows(client.post("/predict", json={"samples": samples}), expected)


def test_uploads_give_the_rows_of_predict(client, predictor):
    files = [("image", ("a.png", IMAGE)), ("image", ("b.png", LARGE_IMAGE))]
    response = client.post("/predict/upload", data={"text": ["one two", ""]}, files=files)
    assert_same_rows(response, predictor.predict(["one two", None], [IMAGE, LARGE_IMAGE]))
    assert_same_rows(client.post("/predict/upload", files=files[:1]), predictor.predict(None, [IMAGE]))
    assert_same_rows(client.post("/predict/upload", data={"text": "one"}), predictor.predict(["one"]))


def test_form_without_a_chosen_file_has_no_image(client, predictor):
    parts = ['name="text"\r\n\r\none', 'name="image"; filename=""\r\n\r\n']
    body = "".join(f"--x\r\nContent-Disposition: form-data; {part}\r\n" for part in parts) + "--x--\r\n"
    response = client.post("/predict/upload", content=body, headers={"Content-Type": "multipart/form-data; boundary=x"})
    assert_same_rows(response, predictor.predict(["one"]))


def test_query_selects_top_k_and_abstention(client, predictor):
    response = client.post("/predict?top_k=2&min_confidence=1", json={"samples": [{"text": "one"}]})
    expected = predictor.predict(["one"], top_k=2, min_confidence=1)
    assert expected[0]["abstained"] and "top2_label" in expected[0]
    assert_same_rows(response, expected)


def test_ids_are_returned_unchanged(client):
    body = r'{"samples": [{"id": 0, "text": "one"}, {"id": "\ud83d =é", "text": "six \ud83d"}, {"id": "x"}]}'
    response = client.post("/predict", content=body, headers={"Content-Type": "application/json"})
    assert [row["id"] for row in response.json()["predictions"]] == [0, "\ud83d =é", "x"]


def test_bad_samples_get_errors_and_the_others_get_predictions(client, predictor, tmp_path):
    (tmp_path / "image.png").write_bytes(IMAGE)
    errors_and_samples = [
        ("image: broken image", {"text": "one", "image": encode_base64(IMAGE[:-200])}),
        ("sample has neither", {"text": " "}),
        ("A path or a URL is never opened", {"image": str(tmp_path / "image.png")}),
        ("A path or a URL is never opened", {"image": encode_base64(bytes(tmp_path / "image.png"))}),
        ("A path or a URL is never opened", {"image": str(client.base_url.join("/health"))}),
        ("one of the formats JPEG", {"image": encode_base64(encode_image(Image.new("RGB", (4, 4)), "EPS"))}),
        (
            "more than 40,000 pixels: it is 201 x 200",
            {"image": encode_base64(encode_image(Image.new("1", (201, 200))))},
        ),
        ("more than 50 characters", {"text": "x" * 51}),
    ]
    samples = [{"text": "one"}, *(sample for _, sample in errors_and_samples), {"image": encode_base64(IMAGE)}]
    response = client.post("/predict", json={"samples": samples})
    first_row, *error_rows, last_row = response.json()["predictions"]
    expected = predictor.predict(["one", None], [None, IMAGE])
    assert response.status_code == 200
    assert [first_row, last_row | {"id": "1"}] == [pytest.approx(row, abs=1e-5) for row in expected]
    for (message, _), row in zip(errors_and_samples, error_rows, strict=True):
        assert row.keys() == {"id", "error"} and message in row["error"]

    response = client.post("/predict", json={"samples": samples[1:3]})
    assert response.status_code == 422 and len(response.json()["predictions"]) == 2


@pytest.mark.parametrize(
    ("path", "arguments", "status", "message"),
    [
        ("/predict", {"json": {"samples": []}}, 422, "at least 1 item"),
        ("/predict", {"json": {"samples": [{"text": "one"}] * 13}}, 413, "at most 12 items"),
        ("/predict", {"json": {"samples": [{"text": 5}]}}, 422, "samples.0.text"),
        ("/predict", {"json": {"samples": [{"image_url": "secret"}]}}, 422, "image_url: Extra inputs"),
        ("/predict", {"content": "{", "headers": {"Content-Type": "application/json"}}, 422, "JSON"),
        ("/predict", {"json": {"samples": [{"text": "x" * 200_000}]}}, 413, "Too Large"),
        ("/predict", {"content": iter([b" " * 200_001])}, 413, "Too Large"),
        ("/predict?top_k=-1", {"json": {"samples": [{"text": "one"}]}}, 422, "top_k must be"),
        ("/predict?min_confidence=nan", {"json": {"samples": [{"text": "one"}]}}, 422, "min_confidence must be"),
        ("/predict?image_dir=x", {"json": {"samples": [{"text": "one"}]}}, 422, "image_dir: Extra inputs"),
        ("/predict/upload", {}, 422, "must have the field"),
        ("/predict/upload", {"data": {"text": "one"}, "files": {"file": IMAGE}}, 422, "and no other"),
        ("/predict/upload", {"data": {"image": "secret.png"}}, 422, "Expected UploadFile"),
        ("/predict/upload", {"data": {"text": ["one"] * 13}}, 413, "at most 12 items"),
        ("/predict/upload", {"data": {"text": ["a", "b"]}, "files": {"image": IMAGE}}, 422, "2 texts and 1 images"),
        ("/predict/upload", {"files": {"image": IMAGE + bytes(200_000)}}, 413, "Too Large"),
    ],
)
def test_invalid_request_is_refused_without_repeating_its_values(client, path, arguments, status, message):
    response = client.post(path, **arguments)
    assert (response.status_code, message in response.text) == (status, True), response.text
    assert "secret" not in response.text


def test_health_info_and_openapi_describe_the_server(client):
    assert client.get("/health").json() == {"status": "ok", "waiting_samples": 0}
    info = client.get("/info").json()
    assert (info["labels"], info["limits"]["max_pixels"]) == (["a", "b", "c"], 40_000)
    schema = client.get("/openapi.json").json()
    assert schema["paths"].keys() == {"/predict", "/predict/upload", "/health", "/info"}
    assert schema["components"]["schemas"]["Samples"]["properties"]["samples"]["maxItems"] == 12
    (row,) = client.post("/predict?top_k=0&min_confidence=1", json={"samples": [{"text": "a"}]}).json()["predictions"]
    assert schema["components"]["schemas"]["Prediction"]["properties"].keys() == row.keys()
    assert "/openapi.json" in client.get("/docs").text
