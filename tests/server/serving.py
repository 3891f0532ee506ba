"""Starts a server on a free port of the loopback interface, and talks plain HTTP to it."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, Self

PATIENCE = 120  # Seconds. Only a failing test waits that long.

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
APIS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def saying(cue: str, **fields: object) -> dict[str, object]:
    """A request that every API takes."""
    return {"messages": user(cue), "prompt": cue, "input": cue} | fields


def request_bytes(path: str, body: object) -> bytes:
    text = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n".encode() + text


def read_until(connection: socket.socket, wanted: bytes) -> bytes:
    received = b""
    while wanted not in received:
        more = connection.recv(1 << 16)
        assert more, f"{wanted!r} never came: {received[-300:]!r}"
        received += more
    return received


@dataclass
class Answer:
    status: int
    headers: Message
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def events(self) -> list[Any]:
        lines = [line for line in self.text.split("\n") if line.startswith("data: {")]
        return [json.loads(line.removeprefix("data: ")) for line in lines]


class Client:
    """Of whatever listens on that port."""

    def __init__(self, port: int) -> None:
        self.port = port

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def begin(self, path: str, body: object) -> socket.socket:
        """Sends a request, and leaves the answer unread."""
        connection = self.connect()
        connection.sendall(request_bytes(path, body))
        return connection

    def ask(self, method: str, path: str, body: bytes | None = None, **headers: str) -> Answer:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)
        try:
            names = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body, names)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path: str, **headers: str) -> Answer:
        return self.ask("GET", path, None, **headers)

    def post(self, path: str, body: object, **headers: str) -> Answer:
        return self.ask("POST", path, json.dumps(body).encode(), **headers)

    def metrics(self) -> dict[str, float]:
        rows = [line.split() for line in self.get("/metrics").text.splitlines() if line[0] != "#"]
        return {name.removeprefix("moerun_"): float(value) for name, value in rows}

    def wait_for(self, **wanted: int) -> None:
        """Until the metrics have these values."""
        wait_until(lambda: wanted.items() <= self.metrics().items())


class Server(Client):
    """Leaving it as a context sends SIGTERM, and requires a clean exit within five seconds."""

    def __init__(self, program: Path, *arguments: object, waits: bool = True) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [str(word) for word in (program, "serve", *arguments, "--port", 0)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        assert self.process.stdout
        line = self.process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), self.log
        self.url = line.split()[-1]
        super().__init__(int(self.url.rpartition(":")[2]))
        if waits:
            wait_until(lambda: "ready:" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, self._log:
            self.process.terminate()
            try:
                assert self.process.wait(5) == 0, self.log
            finally:
                self.process.kill()

    @property
    def log(self) -> str:
        # The server writes at this file's offset, so reading must not move it.
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode()

    def cpu_seconds(self) -> float:
        """To the kernel's tick, which is usually 10 ms."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory_mib(self, name: str) -> float:
        """VmRSS is the resident set, and VmHWM its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{name}:")[2].split()[0]) / 1024

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def grew_less(self, before_mib: float, most_mib: float) -> bool:
        """Of the peak. A sanitizer multiplies all memory, so under one this checks nothing."""
        is_sanitized = "san.so" in Path(f"/proc/{self.process.pid}/maps").read_text()
        return is_sanitized or self.memory_mib("VmHWM") - before_mib < most_mib
