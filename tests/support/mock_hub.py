"""A mock of the Hugging Face Hub's upload API on the loopback address. It takes every file inline, without LFS."""

import json
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import urlsplit

TOKEN = "hf_mock"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _route_request(self, path, body):
        """Returns the status and the content of the response."""
        hub = self.server
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            status = 409 if repo_id in hub.repositories else 200
            hub.repositories.setdefault(repo_id, {"private": request.get("visibility") == "private", "files": {}})
            return status, {"url": f"{hub.endpoint}/{repo_id}"}
        owner, name, *action = path.removeprefix("/api/models/").split("/")
        repository = hub.repositories[f"{owner}/{name}"]
        if action == ["preupload", "main"]:
            files = json.loads(body)["files"]
            return 200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
        if action == ["commit", "main"]:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repository["files"][line["value"]["path"]] = b64decode(line["value"]["content"])
            return 200, {"commitUrl": f"{hub.endpoint}/{owner}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"id": f"{owner}/{name}", "private": repository["private"]}

    def do_POST(self):
        path = urlsplit(self.path).path
        self.server.request_paths.append(path)
        status, content = self._route_request(path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        encoded = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_GET = do_POST


@contextmanager
def serve_mock_hub(monkeypatch):
    """Points the hub's client at the mock. Yields its server, which has `repositories` and `request_paths`."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.endpoint = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories = {}
        hub.request_paths = []
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
