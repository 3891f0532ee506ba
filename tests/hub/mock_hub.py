"""A Hugging Face hub on loopback, with as much of the real one's behaviour as clients rely on."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

MODEL = "maker/tiny-model"
PAGE_ENTRIES = 5


def is_lfs(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf", ".bin", ".onnx"))


def git_digest(content: bytes, git_hash: str = "sha1") -> str:
    return hashlib.new(git_hash, b"blob %d\0" % len(content) + content).hexdigest()


def digest(name: str, content: bytes) -> str:
    """The name of the file's blob in a cache."""
    return hashlib.sha256(content).hexdigest() if is_lfs(name) else git_digest(content)


@dataclass
class Request:
    host: str
    path: str
    token: str | None
    offset: int


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    cut_at: int | None = None  # Sends this many bytes, waits for `pause`, and hangs up.
    pause: threading.Event | None = None


class MockHub:
    """Serves `files` as MODEL. LFS files are redirected to a second host, as on the real hub."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.requests: list[Request] = []
        self.gate_token: str | None = None
        self.expired_token: str | None = None
        self.honours_ranges = True
        self.git_hash = "sha1"
        # By the end of a path: changes to make to its next responses, one each.
        self.faults: dict[str, list[Callable[[Response], Response]]] = {}
        self._servers = [self._serve(address) for address in ("127.0.0.1", "127.0.0.2")]
        self.url, self.storage_url = (
            f"http://{server.server_address[0]!s}:{server.server_port}" for server in self._servers
        )

    @property
    def commit(self) -> str:
        return hashlib.new(self.git_hash, repr(sorted(self.files.items())).encode()).hexdigest()

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def _entry(self, name: str) -> dict[str, Any]:
        content = self.files[name]
        oid = git_digest(content, self.git_hash)
        entry = {"type": "file", "path": name, "size": len(content), "oid": oid}
        if is_lfs(name):
            entry["lfs"] = {"oid": digest(name, content), "size": len(content), "pointerSize": 134}
        return entry

    def _listing(self, path: str, query: dict[str, list[str]]) -> Response:
        entries = [
            self._entry(name) for name in self.files if "/" not in name or "recursive" in query
        ]
        folders = sorted({name.split("/")[0] for name in self.files if "/" in name})
        entries += [{"type": "directory", "path": name, "size": 0, "oid": "0"} for name in folders]
        start = int(query.get("cursor", ["0"])[0])
        end = start + PAGE_ENTRIES
        link = {"Link": f'<{self.url}{path}?recursive=true&cursor={end}>; rel="next"'}
        body = json.dumps(entries[start:end]).encode()
        return Response(body=body, headers=link if end < len(entries) else {})

    def _content(self, name: str, offset: int) -> Response:
        content = self.files[name]
        if offset == 0 or not self.honours_ranges:
            return Response(body=content)
        span = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        return Response(206, content[offset:], {"Content-Range": span})

    def _resolve(self, name: str, request: Request) -> Response:
        if self.gate_token not in (None, request.token):
            return Response(401, b"restricted", {"X-Error-Code": "GatedRepo"})
        content = self.files[name]
        if is_lfs(name):
            response = Response(302, b"moved", {"Location": f"{self.storage_url}/lfs/{name}"})
        else:
            response = self._content(name, request.offset)
        response.headers |= {
            "X-Repo-Commit": self.commit,
            "X-Linked-Etag": f'"{digest(name, content)}"',
            "X-Linked-Size": str(len(content)),
        }
        return response

    def _route(self, request: Request, query: str) -> Response:
        path = request.path
        if request.token and request.token == self.expired_token:
            return Response(401, b"Invalid credentials in Authorization header")
        if path.startswith("/lfs/"):
            return self._content(path.removeprefix("/lfs/"), request.offset)
        if path.startswith(f"/{MODEL}/resolve/"):
            return self._resolve(path.split("/", 5)[5], request)
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            return self._listing(path, parse_qs(query))
        if path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/main"):
            return Response(body=json.dumps({"id": MODEL, "sha": self.commit}).encode())
        return Response(401, b"Invalid username or password.", {"X-Error-Code": "RepoNotFound"})

    def _answer(self, handler: BaseHTTPRequestHandler) -> None:
        url = urlsplit(handler.path)
        request = Request(
            host=f"http://{handler.headers['Host']}",
            path=url.path,
            token=handler.headers.get("Authorization", "").removeprefix("Bearer ") or None,
            offset=int(handler.headers.get("Range", "0").removeprefix("bytes=").rstrip("-")),
        )
        self.requests.append(request)
        response = self._route(request, url.query)
        for ending, faults in self.faults.items():
            if request.path.endswith(ending) and faults:
                response = faults.pop(0)(response)
        handler.send_response(response.status)
        for name, value in {"Content-Length": str(len(response.body)), **response.headers}.items():
            handler.send_header(name, value)
        handler.end_headers()
        if handler.command == "GET":
            handler.wfile.write(response.body[: response.cut_at])
        if response.pause:
            response.pause.wait(timeout=60)

    def _serve(self, address: str) -> ThreadingHTTPServer:
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                answer(self)

            do_HEAD = do_GET

            def log_message(self, format: str, *args: Any) -> None:
                """Keeps the tests' output clean."""

        server = ThreadingHTTPServer((address, 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server
