#!/usr/bin/env python3
"""Measures `moerun serve` through HTTP on synthetic weights, and prints a JSON line for each test.

    benchmarks/serve_rates.py build/moerun configs/qwen3-30b-a3b.json --device cuda
    benchmarks/serve_rates.py build/moerun configs/qwen3-30b-a3b.json --layers 1 --streams 4

It starts the server itself, on a free loopback port, and passes it any flag not listed below.

decode       Tokens a second over all streams, for one stream and for --streams. The clock runs
             only while all of them decode. Compare it with
             `moerun bench --synthetic CONFIG -p 0 --depth 128 -n STEPS --streams S`.
one_deep     The same for --streams, of which one starts from a cached prompt of --prefix tokens.
batch        Tokens a second, in and out, when --streams requests come at once, each with a new
             prompt of --prompt tokens and a reply of a quarter of that.
first_token  Milliseconds from sending a chat request to its first token, when its system message
             of --prefix tokens is cached and its user message of 32 is new.

Each figure is the median of five runs after a warm-up.
"""

import argparse
import json
import random
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

DEPTH = 128
RUNS = 5
NEW_TOKENS = 32
TOKEN_EVENT = b'data: {"id"'

# When a stream's tokens arrived, by time.perf_counter.
Arrivals = list[float]


@contextmanager
def served(binary: Path, model: str, streams: int, flags: list[str]) -> Iterator[int]:
    """The port of a server, once it is ready. `model` is a MODEL, or --synthetic=CONFIG."""
    command: list[str | Path] = [binary.resolve(), "serve", model, "--port", "0"]
    command += ["--parallel", str(streams), "--log", "off", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout and server.stderr
            address = server.stdout.readline()
            for line in server.stderr:
                sys.stderr.write(line)
                if line.startswith("ready:"):
                    yield int(address.rpartition(":")[2])
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


def request(path: str, fields: dict[str, object]) -> bytes:
    body = json.dumps(fields | {"stream": True, "temperature": 0}).encode()
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def stream_all(port: int, requests: list[bytes]) -> tuple[float, list[Arrivals], bytes]:
    """Returns when they were sent, each one's arrivals, and the last one's whole answer.

    One thread only stores what comes, with its time, so that the client is never the bottleneck.
    """
    received: list[list[tuple[float, bytes]]] = [[] for _ in requests]
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        links = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in requests
        ]
        start = time.perf_counter()
        for index, link in enumerate(links):
            link.sendall(requests[index])
            selector.register(link, selectors.EVENT_READ, index)
        while selector.get_map():
            for key, _ in selector.select():
                if data := links[key.data].recv(1 << 16):
                    received[key.data].append((time.perf_counter(), data))
                else:
                    selector.unregister(key.fileobj)
    answers = [b"".join(data for _, data in pieces) for pieces in received]
    for answer in answers:
        if b"data: [DONE]" not in answer:
            sys.exit(f"a request failed: {answer[-500:].decode(errors='replace')}")
    arrivals = [
        [when for when, data in pieces for _ in range(data.count(TOKEN_EVENT))]
        for pieces in received
    ]
    return start, arrivals, answers[-1]


def completions(prompts: list[list[int]], tokens: int) -> list[bytes]:
    fields: dict[str, object] = {"max_tokens": tokens}
    return [request("/v1/completions", fields | {"prompt": prompt}) for prompt in prompts]


def batch_rate(port: int, prompts: list[list[int]]) -> float:
    tokens = len(prompts[0]) // 4
    start, arrivals, _ = stream_all(port, completions(prompts, tokens))
    return sum(len(prompt) + tokens for prompt in prompts) / (max(map(max, arrivals)) - start)


def decode_rate(port: int, prompts: list[list[int]], steps: int) -> float:
    """From the first token of the last stream to start, to the last of the first to end."""
    _, arrivals, _ = stream_all(port, completions(prompts, steps + 1))
    # A step's tokens reach the streams one after another, so each stream is timed by its own.
    first, last = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    shared = [[when for when in times if first <= when <= last] for times in arrivals]
    if min(len(set(times)) for times in shared) < 2:
        sys.exit("the streams hardly decoded together: try more --steps")
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in shared)


def letters(count: int) -> str:
    """Each is one token of a synthetic model."""
    return "".join(random.choices("abcdefghijklmnopqrstuvwxyz ", k=count))


def first_token(port: int, prefix: str) -> tuple[float, int]:
    """The wait in milliseconds, and the tokens that were cached."""
    messages = [
        {"role": "system", "content": prefix},
        {"role": "user", "content": letters(NEW_TOKENS)},
    ]
    fields = {"messages": messages, "max_tokens": 2, "stream_options": {"include_usage": True}}
    start, arrivals, answer = stream_all(port, [request("/v1/chat/completions", fields)])
    cached = answer.partition(b'"cached_tokens":')[2].partition(b"}")[0]
    return 1000 * (arrivals[0][0] - start), int(cached)


def report(fields: dict[str, object], name: str, values: list[float]) -> None:
    """The first value is a warm-up."""
    median = statistics.median(values[1:])
    spread = (max(values[1:]) - min(values[1:])) / median
    print(json.dumps(fields | {name: round(median, 1), "spread": round(spread, 3)}), flush=True)


def measure(port: int, options: argparse.Namespace) -> None:
    config = options.config
    shapes = json.loads(config.read_text())
    vocab_size = shapes.get("text_config", shapes)["vocab_size"]
    streams, steps, runs = options.streams, options.steps, range(RUNS + 1)

    def prompts(count: int, length: int = DEPTH) -> list[list[int]]:
        return [random.choices(range(vocab_size), k=length) for _ in range(count)]

    def report_rates(test: dict[str, object], rates: list[float]) -> None:
        report({"model": config.stem} | test, "tokens_per_s", rates)

    for count in (1, streams):
        rates = [decode_rate(port, prompts(count), steps) for _ in runs]
        report_rates({"test": "decode", "tokens": steps, "depth": DEPTH, "streams": count}, rates)
    deep = prompts(1, options.prefix)
    stream_all(port, completions(deep, 1))
    rates = [decode_rate(port, deep + prompts(streams - 1), steps) for _ in runs]
    report_rates({"test": "one_deep", "depth": options.prefix, "streams": streams}, rates)
    rates = [batch_rate(port, prompts(streams, options.prompt)) for _ in runs]
    report_rates({"test": "batch", "prompt": options.prompt, "streams": streams}, rates)
    prefix = letters(options.prefix)
    waits = [first_token(port, prefix) for _ in runs]
    test = {"test": "first_token", "cached_tokens": min(cached for _, cached in waits[1:])}
    report({"model": config.stem} | test, "milliseconds", [wait for wait, _ in waits])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("config", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--streams", type=int, default=32, help="default: 32")
    parser.add_argument("--steps", type=int, default=64, help="to decode; default: 64")
    parser.add_argument("--prefix", type=int, default=16000, help="in tokens; default: 16000")
    parser.add_argument("--prompt", type=int, default=1024, help="in tokens; default: 1024")
    options, further = parser.parse_known_args()
    flags = ["--device", options.device, *further]
    with served(options.binary, f"--synthetic={options.config}", options.streams, flags) as port:
        measure(port, options)


if __name__ == "__main__":
    main()
