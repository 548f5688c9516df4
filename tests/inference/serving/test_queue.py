"""Batching, overload and model failures, with a predictor that the test can block."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from muap_fast.data.extra_schema import NO_EXTRAS
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.inference.serving.settings import ServerSettings
from tests.support.servers import TIMEOUT_SECONDS, serve_in_thread, wait_until


class BlockingPredictor:
    """Records each call's texts, and then waits for `release`. A text is its own prediction."""

    decision_rule = DecisionRule(("a", "b"), multilabel=False)
    extra_schema = NO_EXTRAS

    def __init__(self):
        self.batches = []
        self.release = threading.Event()
        self.is_broken = False

    def predict(self, texts, images, **options):
        self.batches.append(texts)
        assert self.release.wait(TIMEOUT_SECONDS)
        if self.is_broken or "crash" in texts:
            raise RuntimeError("secret cause")
        if "invalid" in texts:
            raise ValueError(f"sample {texts.index('invalid')} is invalid")
        rows = self.decision_rule.with_options(**options).make_rows(texts, texts, np.ones((len(texts), 2), np.float32))
        return [row | {"prediction": text} for row, text in zip(rows, texts, strict=True)]


class BlockedServer:
    """A server whose model is busy with a first request."""

    def __init__(self, client, predictor, pool):
        self.client = client
        self.predictor = predictor
        self._pool = pool
        self.first_response = pool.submit(self.post_texts, "first")
        wait_until(lambda: predictor.batches)

    def post_texts(self, *texts, query=""):
        return self.client.post(f"/predict{query}", json={"samples": [{"text": text} for text in texts]})

    def count_waiting_samples(self):
        return self.client.get("/health").json()["waiting_samples"]

    def queue_texts(self, *texts, query=""):
        """Returns the future of the response, once the samples wait."""
        expected_count = self.count_waiting_samples() + len(texts)
        future = self._pool.submit(self.post_texts, *texts, query=query)
        wait_until(lambda: self.count_waiting_samples() == expected_count)
        return future

    def open_request(self, body, missing_byte_count=0):
        """Returns a connection on which `body` was sent."""
        connection = socket.create_connection((self.client.base_url.host, self.client.base_url.port), TIMEOUT_SECONDS)
        headers = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body) + missing_byte_count}"
        connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        return connection


@contextmanager
def start_blocked_server(**settings):
    predictor = BlockingPredictor()
    with serve_in_thread(predictor, ValueError, ServerSettings(**settings)) as client, ThreadPoolExecutor(8) as pool:
        try:
            yield BlockedServer(client, predictor, pool)
        finally:
            predictor.release.set()


def get_results(response):
    return [row.get("prediction") or row["error"] for row in response.json()["predictions"]]


def test_waiting_requests_share_batches_by_their_options():
    with start_blocked_server(max_batch_size=3) as server:
        futures = [
            server.queue_texts("a"),
            server.queue_texts("b", query="?top_k=1"),
            server.queue_texts("c", "d", "e"),
        ]
        server.predictor.release.set()
        assert [get_results(future.result()) for future in futures] == [["a"], ["b"], ["c", "d", "e"]]
        assert ["top1_label" in future.result().text for future in futures] == [False, True, False]
        assert server.predictor.batches == [["first"], ["a", "c", "d"], ["b"], ["e"]]


def test_failing_sample_does_not_fail_the_other_requests_of_its_batch(caplog):
    with start_blocked_server() as server:
        futures = [server.queue_texts(text) for text in ("a", "invalid", "b", "crash", "c")]
        server.predictor.release.set()
        responses = [future.result() for future in futures]
    assert server.predictor.batches[1] == ["a", "invalid", "b", "crash", "c"]
    assert [response.status_code for response in responses] == [200, 422, 200, 500, 200]
    assert [get_results(response)[0] for response in responses[:3]] == ["a", "sample is invalid", "b"]
    assert "secret cause" in caplog.text and "secret cause" not in responses[3].text


def test_health_fails_only_while_the_model_fails_on_a_valid_sample():
    with start_blocked_server() as server:
        server.predictor.release.set()
        server.first_response.result()
        assert server.post_texts("crash").status_code == 500
        assert server.client.get("/health").status_code == 200
        server.predictor.is_broken = True
        assert server.post_texts("a").status_code == 500
        assert server.client.get("/health").status_code == 503
        server.predictor.is_broken = False
        assert server.client.get("/health").status_code == 200


def test_full_queue_refuses_while_the_model_is_blocked():
    with start_blocked_server(max_queue_size=4) as server:
        future = server.queue_texts("a", "b", "c")
        response = server.post_texts("d", "e")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.post_texts(*"defgh").status_code == 413
        assert server.count_waiting_samples() == 3
        server.predictor.release.set()
        assert get_results(future.result()) == ["a", "b", "c"]
        assert get_results(server.post_texts("d", "e")) == ["d", "e"]


def test_request_past_the_limit_is_refused_before_its_body_arrives():
    with start_blocked_server(max_queue_size=1) as server, server.open_request("", 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 503")
    with start_blocked_server(max_request_bytes=50) as server, server.open_request("", 51) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_read_timeout_applies_to_the_body_and_not_to_the_wait_for_the_model():
    with start_blocked_server(read_timeout=1) as server:
        with server.open_request("{", 100) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        server.predictor.release.set()
        assert get_results(server.first_response.result()) == ["first"]


def test_samples_of_a_disconnected_client_are_not_computed():
    with start_blocked_server() as server:
        with server.open_request(json.dumps({"samples": [{"text": "abandoned"}]})):
            wait_until(lambda: server.count_waiting_samples() == 1)
        wait_until(lambda: server.count_waiting_samples() == 0)
        future = server.queue_texts("a")
        server.predictor.release.set()
        assert get_results(future.result()) == ["a"]
        assert server.predictor.batches == [["first"], ["a"]]
