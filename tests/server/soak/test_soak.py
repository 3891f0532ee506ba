"""Thousands of good, dropped and bad requests must leave a server as they found it."""

import json
import random
import socket
import struct
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import APIS, read_until, request_bytes, user, wait_until

HYBRID = Path(__file__).parents[2] / "oracle/cases/qwen3_5_moe-mlx"
CONTEXT = 512
CLIENTS = 24  # More than run at once.
MOST_STALLED = 20  # After a round, older ones are closed.
# As many rounds again come first, in which the caches fill and the allocator's arenas settle.
ROUNDS, ROUND = 5, 1000
MOST_GROWTH_MIB = 2  # A leak of 420 bytes a request exceeds it.


def read_some(connection, size):
    """That many bytes of a stream, unless the model ends it first."""
    received = b""
    while len(received) < size and not received.endswith(b"\r\n0\r\n\r\n"):
        more = connection.recv(size)
        assert more, received
        received += more


class Visit:
    """One request, drawn from its number. Each kind is a method, which checks its answer."""

    def __init__(self, server, number):
        self.server = server
        self.random = random.Random(number)
        self.path = self.random.choice(APIS)

    def text(self):
        shared = f"Topic {self.random.randrange(8)}. " * 10
        return shared + self.random.randbytes(self.random.randrange(40)).hex()

    def request(self, cue, tokens, **fields):
        text = self.text() + cue
        fields |= {"messages": user(text), "prompt": text, "input": text}
        fields |= {"max_tokens": tokens, "max_output_tokens": tokens, "temperature": 0.7}
        return {"stream": self.random.random() < 0.6} | fields

    def whole(self):
        request = self.request(self.random.choice("hrcbe"), 8)
        if self.path == "/v1/completions":
            request |= self.random.choice([{}, {"n": 3}, {"echo": True, "logprobs": 2}])
        answer = self.server.post(self.path, request)
        assert answer.status == 200, answer.text
        last = answer.events[-1] if request["stream"] else answer.json
        assert not last.get("error") and last.get("type") != "response.failed"

    def dropped(self):
        """While it is sent, while it waits, or after some tokens; by a close or a reset."""
        request = self.request("e", CONTEXT)
        sent = request_bytes(self.path, request)
        with self.server.connect() as connection:
            if self.random.random() < 0.15:
                connection.sendall(sent[: self.random.randrange(1, len(sent))])
            else:
                connection.sendall(sent)
                if request["stream"] and self.random.random() < 0.7:
                    read_some(connection, self.random.randrange(3000))
                else:
                    time.sleep(self.random.uniform(0, 0.05))
            if self.random.random() < 0.5:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def malformed(self):
        good = json.dumps(self.request("h", 1)).encode()
        wrong = json.dumps(self.request("h", 1) | {"temperature": "hot"}).encode()
        body = self.random.choice([good[: len(good) // 2], wrong, b"[" * 5000, b"\xff\xfe"])
        assert self.server.ask("POST", self.path, body).status == 400

    def not_http(self):
        with self.server.connect() as connection:
            connection.sendall(b"\x16" + self.random.randbytes(200) + b"\r\n\r\n")
            read_until(connection, b"HTTP/1.1 400")

    def oversized(self):
        status, sent = self.random.choice(
            [
                (413, b"POST %s HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n" % self.path.encode()),
                (431, b"GET /health HTTP/1.1\r\nCookie: " + b"x" * 50_000),
                (400, request_bytes(self.path, self.request("h" * 20_000, 1, stream=False))),
            ]
        )
        with self.server.connect() as connection:
            connection.sendall(sent)
            read_until(connection, b"HTTP/1.1 %d" % status)

    def stalled(self):
        """Stops in the header or the body, and returns the connection open."""
        sent = request_bytes(self.path, self.request("h", 1))
        connection = self.server.connect()
        connection.sendall(sent[: self.random.choice([10, -10])])
        return connection


KINDS = {
    Visit.whole: 48,
    Visit.dropped: 34,
    Visit.malformed: 8,
    Visit.not_http: 2,
    Visit.oversized: 5,
    Visit.stalled: 3,
}


def open_files(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def fill_remembered_messages(server):
    """The tokenizer keeps 8 MiB of them, which these replace twice over."""

    def count(number):
        visit = Visit(server, -number)
        messages = [message for _ in range(20) for message in user(visit.text())]
        assert server.post("/v1/messages/count_tokens", {"messages": messages}).status == 200

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(count, range(1200)))


def send(server, numbers, counts, stalled):
    """Returns once the server has only stalled connections left."""
    kinds = random.Random(numbers.start).choices(list(KINDS), KINDS.values(), k=len(numbers))
    counts.update(kind.__name__ for kind in kinds)
    with ThreadPoolExecutor(CLIENTS) as pool:
        results = pool.map(lambda kind, number: kind(Visit(server, number)), kinds, numbers)
        stalled += [connection for connection in results if connection]
    while len(stalled) > MOST_STALLED:
        stalled.pop(0).close()
    server.wait_for(requests_open=0, sequences_running=0, sequences_waiting=0, cache_pages_used=0)


def let_time_out(server, stalled, idle_files):
    for connection in stalled:
        with connection:
            read_until(connection, b"HTTP/1.1 408")
    wait_until(lambda: open_files(server) == idle_files)


@pytest.mark.parametrize("model", ["scripted", "hybrid"])
def test_memory_and_files_stay_flat(start, scripted, model):
    folder = HYBRID if model == "hybrid" else scripted
    with start(folder, "--context", CONTEXT, "--parallel", 8) as server:
        idle_files = open_files(server)
        fill_remembered_messages(server)
        resident, counts, stalled = [], Counter(), []
        for first in range(0, 2 * ROUNDS * ROUND, ROUND):
            send(server, range(first, first + ROUND), counts, stalled)
            resident.append(server.memory_mib("VmRSS"))
        let_time_out(server, stalled, idle_files)
        answers = {name: n for name, n in server.metrics().items() if "status=" in name}
        print(f"\n{model}: {dict(counts)}\n{answers}\nopen files: {idle_files}")
        print("resident MiB:", *(f"{size:.1f}" for size in resident))
        assert not [name for name in answers if 'status="5' in name]
        assert max(resident[ROUNDS:]) - max(resident[:ROUNDS]) < MOST_GROWTH_MIB
