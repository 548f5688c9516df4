"""`muap serve` on a run: its errors at start-up, and its shutdown."""

import json
import signal
import socket
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

import muap_fast
from muap_fast.cli.main import main
from tests.support.servers import TIMEOUT_SECONDS, create_client, encode_base64, serve_in_process, wait_until


def is_listening(address):
    with suppress(ConnectionError), socket.create_connection(address):
        return True
    return False


def test_sigterm_closes_the_port_and_finishes_the_request_in_flight(tiny_run):
    body = json.dumps({"samples": [{"text": "one two"}]}).encode()
    headers = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nExpect: 100-continue"
    with serve_in_process("-m", "muap_fast", "serve", tiny_run.folder, "--precision", "fp32") as (process, url):
        address = urlsplit(url).hostname, urlsplit(url).port
        with socket.create_connection(address, TIMEOUT_SECONDS) as connection, connection.makefile("rb") as reader:
            connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert b"100 Continue" in reader.readline()  # The application now waits for the body.
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(address))
            connection.sendall(body)
            response = reader.read()
        assert process.wait(TIMEOUT_SECONDS) == 0
    (expected,) = muap_fast.load(tiny_run, precision="fp32").predict(["one two"])
    assert json.loads(response.rpartition(b"\r\n\r\n")[2]) == {"predictions": [pytest.approx(expected, abs=1e-5)]}


@pytest.mark.gpu
def test_gpu_server_answers_a_batch_with_a_broken_image(tiny_run, tiny_data):
    images = [(tiny_data / f"test{index}.png").read_bytes() for index in range(9)]
    samples = [{"text": "one two", "image": encode_base64(image)} for image in [*images, images[0][:-100]]]
    arguments = "serve", tiny_run.folder, "--precision", "fp32", "--max-batch-size", 6
    with serve_in_process("-m", "muap_fast", *arguments) as (_, url), create_client(url) as client:
        *rows, error_row = client.post("/predict", json={"samples": samples}).json()["predictions"]
    expected = muap_fast.load(tiny_run, precision="fp32").predict(["one two"] * 9, images)
    assert rows == [pytest.approx(row, abs=1e-3) for row in expected]
    assert "broken image" in error_row["error"]


def read_error(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *map(str, arguments)])
    return capsys.readouterr().err


def test_port_conflict_is_reported_before_the_run_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "already in use" in read_error(capsys, "./missing", "--port", listener.getsockname()[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "--port: must be a whole number from 0 to 65535"),
        (["--max-queue-size", "0"], "--max-queue-size: must be a whole number from 1"),
        (["--host", ""], "--host: must not be empty"),
    ],
)
def test_invalid_flag_is_rejected(capsys, flags, message):
    assert message in read_error(capsys, "./missing", *flags)


def test_error_names_the_missing_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn: pip install 'muap-fast[serve]'" in read_error(capsys, "./missing")
