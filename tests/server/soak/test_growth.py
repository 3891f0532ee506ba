"""A request of ten times the usual size costs the server about ten times the time and memory."""

import time
from contextlib import ExitStack

import pytest
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, read_until, user

MOST_GROWTH = 20  # What grew with the square of the size would give 100.
NOISE_MIB = 1
LEAST_SECONDS = 0.5
ROUNDS = 3  # The sizes take turns and the fastest round counts, since a machine's speed drifts.
CONTEXT = 1024


def text(number, length=400):
    """New in each request, since the tokenizer remembers messages."""
    return f"{time.monotonic_ns()} {number} ".ljust(length, "w")


def turns(count):
    roles = ["user", "assistant"]
    return [{"role": roles[number % 2], "content": text(number)} for number in range(count + 1)]


def tool(number):
    fields = {
        f"field{index}": {"type": "string", "description": text(index, 60)} for index in range(5)
    }
    schema = {"type": "object", "properties": fields}
    return {"name": f"tool{number}", "description": text(number), "input_schema": schema}


def overflows(path, make):
    """The request is read, and then refused for its length."""

    def send(server, size):
        assert "prompt is too long" in server.post(path, make(size)).text

    return send


def counted(make):
    """The prompt is read, rendered and tokenized, so the model does not count."""

    def send(server, size):
        assert server.post(f"{MESSAGES}/count_tokens", make(size)).json["input_tokens"] > size

    return send


def stops(server, size):
    never = [f"tick tock {text(number, 90)}" for number in range(size)]
    request = {"prompt": "e", "max_tokens": 200, "stop": never}
    assert server.post(COMPLETIONS, request).json["usage"]["completion_tokens"] == 200


def queue(server, size):
    def ask(number):
        return server.begin(COMPLETIONS, {"prompt": "same " * 60 + text(number, 40) + "h"})

    with ExitStack() as stack:
        for connection in [stack.enter_context(ask(number)) for number in range(size)]:
            read_until(connection, b"HTTP/1.1 200")


def thoughts(count):
    item = {"type": "reasoning", "content": [{"text": text(number)} for number in range(count)]}
    return {"input": [*user("a"), item, *user("b")]}


CASES = {
    "messages, chat": (500, overflows(CHAT, lambda n: {"messages": turns(n)})),
    "messages, Messages": (500, counted(lambda n: {"messages": turns(n)})),
    "messages, Responses": (500, overflows(RESPONSES, lambda n: {"input": turns(n)})),
    "parts of reasoning": (500, overflows(RESPONSES, thoughts)),
    "tools": (100, counted(lambda n: {"messages": user("h"), "tools": list(map(tool, range(n)))})),
    "bytes of a message": (300_000, counted(lambda n: {"messages": user(text(0, n))})),
    "token ids": (100_000, overflows(COMPLETIONS, lambda n: {"prompt": [1] * n})),
    "stop strings": (6, stops),
    "queued requests": (50, queue),
}


def cost(server, send, size):
    """The mean CPU time in milliseconds, and what the first request adds to the peak memory."""
    assert server.post(CHAT, {"messages": user("h")}).status == 200
    start, idle_mib = server.cpu_seconds(), server.memory_mib("VmHWM")
    send(server, size)
    mib, count = server.memory_mib("VmHWM") - idle_mib, 1
    while server.cpu_seconds() - start < LEAST_SECONDS:
        send(server, size)
        count += 1
    return (server.cpu_seconds() - start) / count * 1000, mib


@pytest.mark.parametrize("name", CASES)
def test_time_and_memory_grow_with_the_size(start, scripted, name):
    usual, send = CASES[name]
    costs = []
    for size in (usual, 10 * usual) * ROUNDS:
        with start(scripted, "--context", CONTEXT, "--parallel", 4, "--queue", 512) as server:
            costs.append(cost(server, send, size))
    (ms, mib), (more_ms, more_mib) = min(costs[::2]), min(costs[1::2])
    print(
        f"\n{usual} {name}: {ms:.1f} ms, {mib:.1f} MiB; x10: {more_ms:.1f} ms, {more_mib:.1f} MiB"
    )
    assert more_ms < MOST_GROWTH * ms
    assert more_mib < MOST_GROWTH * max(mib, NOISE_MIB)
