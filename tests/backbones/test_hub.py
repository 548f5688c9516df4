"""The hub's own client, against a hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file

COMMIT = "c" * 40
# Each line of input is a revision to load. One process, since the client reads its settings as it is imported.
PROGRAM = """
import sys
from huggingface_hub.utils import are_progress_bars_disabled
from muap_fast.backbones import hub
from muap_fast.backbones import pretrained
from muap_fast.backbones.families import BackboneFamily
download = hub.snapshot_download
def download_with_progress(*args, **kwargs):
    has_weights = any("model." in pattern for pattern in kwargs["allow_patterns"])
    assert are_progress_bars_disabled() != has_weights
    return download(*args, **kwargs)
hub.snapshot_download = download_with_progress
for line in sys.stdin:
    name, _, revision = line.strip().partition(" ")
    print(pretrained.read_pretrained(name, revision or None, BackboneFamily.registry).revision, flush=True)
"""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, path := self.path.partition("?")[0]))
        if self.server.is_down:
            return  # The connection closes with no answer.
        (files,) = (files for name, files in self.server.repositories.items() if f"/{name}" in path)
        body = files.get(path.rpartition("/")[2])
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "x", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_backbone, tmp_path):
    directory = shutil.copytree(tiny_backbone, tmp_path / "vilt")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    both_formats = {path.name: path.read_bytes() for path in directory.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        pickle_only = {name: content for name, content in both_formats.items() if name != "model.safetensors"}
        server.repositories, server.requests, server.is_down = (
            {"someone/both": both_formats, "someone/old": pickle_only},
            [],
            False,
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_weights_are_fetched_once_and_a_cached_backbone_needs_no_network(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, **pipes) as client:

        def record_requests(*arguments):
            hub.requests.clear()
            print(*arguments, file=client.stdin, flush=True)
            assert client.stdout.readline() == f"{COMMIT}\n"
            return list(hub.requests)

        for name, weights in [("someone/both", "model.safetensors"), ("someone/old", "pytorch_model.bin")]:
            fetched = [path.rpartition("/")[2] for verb, path in record_requests(name) if verb == "GET"]
            assert [file for file in fetched if "model." in file] == [weights]
        hub.is_down = True
        assert record_requests("someone/old", COMMIT) == []
        assert len(record_requests("someone/old")) == 1  # and no retry
