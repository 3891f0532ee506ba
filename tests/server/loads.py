"""Requests within the limits that could exhaust a server, and what must come of each.

Each takes a server of the scripted model with a context of CONTEXT, and a scale of up to 1.
"""

import json
import resource
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from scripted_model import token_ids
from serving import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    Server,
    read_until,
    request_bytes,
    saying,
    user,
    wait_until,
)

CONTEXT = 4096
BUDGET_MIB = 256


def assert_serves(server: Server) -> None:
    assert server.get("/health").status == 200
    assert server.post(CHAT, saying("h")).status == 200


def await_idle(server: Server) -> None:
    """Until nothing is held but the header that asks."""
    server.wait_for(requests_open=0, sequences_running=0, sequences_waiting=0)
    wait_until(lambda: server.metrics()["request_memory_used_bytes"] < 4096)


def hang_ups(server: Server, scale: float) -> None:
    """Each has 4 MB, and would take most of the budget to read."""
    request = {"messages": user("w" * 3_400_000), "unread": "w" * 600_000}
    sent = request_bytes("/v1/messages/count_tokens", request)

    def post(_: int) -> None:
        with server.connect() as connection, suppress(ConnectionError):
            connection.sendall(sent)

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(post, range(int(200 * scale))))
    assert_serves(server)


def many_stops(server: Server, scale: float) -> None:
    stops = [f"{number}".ljust(1024, "x") for number in range(64)]
    count = int(43 * scale)
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(
                server.begin(COMPLETIONS, {"prompt": ["e"] * 64, "n": 16, "stop": stops})
            )
        server.wait_for(requests_open=count)
        wait_until(lambda: server.metrics()["sequences_waiting"] > (count - 1) * 1024)


def many_scores(server: Server, scale: float) -> None:
    tokens = int(4000 * scale)
    request = saying("e", n=16, logprobs=True, top_logprobs=20, max_tokens=tokens)
    before = server.memory_mib("VmHWM")
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(server.post, CHAT, request)
        while not asked.done():
            assert server.get("/health").status == 200
            time.sleep(0.05)
    answer = asked.result()
    assert answer.status == 200 and answer.text.count('"top_logprobs"') == 16 * tokens
    assert server.grew_less(before, 3 * len(answer.text) / 2**20)


def unread_answers(server: Server, scale: float) -> None:
    longest, token = max(token_ids().items(), key=lambda item: len(item[0]))
    request = {"tokens": [token] * (25_000_000 // len(longest))}
    with ExitStack() as stack:
        statuses = set()
        for _ in range(max(int(30 * scale), 10)):
            connection = stack.enter_context(server.begin("/detokenize", request))
            statuses.add(connection.recv(12, socket.MSG_WAITALL)[-3:])
        assert statuses == {b"200", b"429"}
        assert_serves(server)


def long_prompts(server: Server, scale: float) -> None:
    text = "w" * int(30_000_000 * scale)
    for path, request in [(COMPLETIONS, {"prompt": text}), (CHAT, {"messages": user(text)})]:
        error = server.post(path, request).json["error"]
        assert error["code"] == "context_length_exceeded"
        assert int(error["message"].split()[4]) >= len(text)
    assert server.post("/tokenize", {"prompt": text}).status == 413


def announced_bodies(server: Server, _: float) -> None:
    head = f"POST {CHAT} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {32 << 20}\r\n\r\n{{"
    before = server.memory_mib("VmSize")
    with ExitStack() as stack:
        for _ in range(109):
            connection = stack.enter_context(server.connect())
            connection.sendall(head.encode())
            read_until(connection, b"100 Continue")
        # What `ulimit -v` limits. They announce 3,488 MiB, and a thread may map a heap of 64.
        assert server.memory_mib("VmSize") - before < 512
        assert_serves(server)


def many_choices(server: Server, _: float) -> None:
    with server.begin(COMPLETIONS, {"prompt": ["e"] * 64, "n": 16}):
        server.wait_for(sequences_running=16)
        assert_serves(server)
        assert server.metrics()["sequences_waiting"] > 900


def silent_connections(server: Server, _: float) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(1000)]
        with server.connect() as late:
            late.settimeout(30)  # A silent one would be closed anyway after 120 s.
            late.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            read_until(late, b"HTTP/1.1 200")
        assert connections[0].recv(1) == b""


def pipelined_hang_up(server: Server, _: float) -> None:
    before = server.metrics()["generated_tokens_total"]
    with server.begin(COMPLETIONS, {"prompt": ["e"] * 64, "n": 16}) as connection:
        connection.sendall(request_bytes(CHAT, saying("h" * 100_000)))
        server.wait_for(sequences_running=16)
    await_idle(server)
    assert server.metrics()["generated_tokens_total"] - before < 1024 * CONTEXT / 10


def many_tools(server: Server, _: float) -> None:
    tools = [{"type": "function", "name": f"f{n}", "description": "d" * 90_000} for n in range(100)]
    for choice, ending in [("none", "response.completed"), ("auto", "response.failed")]:
        request = {"input": "h", "tools": tools, "tool_choice": choice, "stream": True}
        last = server.post(RESPONSES, request).events[-1]
        assert last["type"] == ending and last["response"]["tools"] == tools


def costliest_shapes(server: Server, scale: float) -> None:
    """Each shape at rising sizes, until the budget refuses it."""
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 1000})}}
    shapes: list[tuple[str, Callable[[int], object]]] = [
        ("/tokenize", lambda size: {"prompt": "w" * 35 * size}),
        ("/v1/messages/count_tokens", lambda size: {"messages": user("w" * 35 * size)}),
        ("/v1/messages/count_tokens", lambda size: {"messages": user("h") * size}),
        (
            CHAT,
            lambda size: {"messages": [{"role": "assistant", "tool_calls": [call]}] * (size // 50)},
        ),
        (CHAT, lambda size: saying("h", tools=[{"function": {"name": "f"}}] * size)),
        (CHAT, lambda size: saying("h", unread=[{}] * 10 * size)),
        (RESPONSES, lambda size: {"input": [0] * 4 * size}),
    ]
    for path, make in shapes:
        for size in range(20_000, int(200_000 * scale), 20_000):
            status = server.post(path, make(size)).status
            assert status in (200, 400, 413)
            if status == 413:
                break


LOADS = [
    hang_ups,
    many_stops,
    many_scores,
    unread_answers,
    long_prompts,
    announced_bodies,
    many_choices,
    silent_connections,
    pipelined_hang_up,
    many_tools,
    costliest_shapes,
]
