#!/usr/bin/env python3
"""Times a real model with `--draft auto` and with `off`: as it copies a file, and on prose.

    benchmarks/draft_rates.py build/moerun granite-3.1-1b-a400m-instruct-Q4_K_M.gguf --device cpu

It starts a server for each mode, and passes them any flag not listed below. They take turns at one
greedy request, in alternating order, and the gain is the median of the rounds' own ratios, so that
a machine whose speed drifts favours neither. Other work only slows a round, so `of_best` compares
each mode's fastest: if the two disagree, the machine was busy. It fails if a server's replies
differ between rounds.
"""

import argparse
import json
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from serve_rates import request, served, stream_all

SOURCE = Path(__file__).parents[1] / "src/engine/sequence_cache.cpp"
LINES = 100
MODES = ("off", "auto")
LEAST_ROUNDS = 3


class Reply(NamedTuple):
    text: str
    tokens: int
    drafts: dict[str, int]


def prompts() -> dict[str, tuple[str, int]]:
    """Each with its longest reply."""
    code = "\n".join(SOURCE.read_text().splitlines()[:LINES])
    copy = f"```cpp\n{code}\n```\nRepeat this whole file, with SequenceCache renamed to SlotCache."
    return {
        "copy": (copy, 1500),
        "prose": ("Write an essay on how rivers have shaped the growth of cities.", 400),
    }


def decode(port: int, prompt: str, tokens: int) -> tuple[float, Reply]:
    """The tokens a second after the first piece of text, and the reply."""
    fields: dict[str, object] = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "stream_options": {"include_usage": True},
    }
    _, (arrivals,), answer = stream_all(port, [request("/v1/chat/completions", fields)])
    events = [json.loads(line[6:]) for line in answer.splitlines() if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    usage = events[-1]["usage"]
    reply = Reply(
        "".join(delta.get("content") or "" for delta in deltas),
        usage["completion_tokens"],
        usage.get("completion_tokens_details", {}),
    )
    return (reply.tokens - 1) / (arrivals[-1] - arrivals[0]), reply


def compare(ports: dict[str, int], prompt: str, tokens: int, seconds: float) -> dict[str, object]:
    for port in ports.values():
        decode(port, prompt, 8)  # Warms it up, and caches the prompt.
    rates: dict[str, list[float]] = {mode: [] for mode in MODES}
    replies: dict[str, Reply] = {}
    start, rounds = time.perf_counter(), 0
    while rounds < LEAST_ROUNDS or (time.perf_counter() - start) * (1 + 1 / rounds) < seconds:
        for mode in MODES if rounds % 2 == 0 else reversed(MODES):
            rate, reply = decode(ports[mode], prompt, tokens)
            if replies.setdefault(mode, reply) != reply:
                sys.exit(f"with --draft {mode}, a repeated request got another reply")
            rates[mode].append(rate)
        rounds += 1
    gains = [auto / off for auto, off in zip(rates["auto"], rates["off"], strict=True)]
    return {
        "gain": round(statistics.median(gains), 3),
        "of_best": round(max(rates["auto"]) / max(rates["off"]), 3),
        "range": [round(min(gains), 3), round(max(gains), 3)],
        "rounds": rounds,
        "tokens_per_s": {mode: round(statistics.median(rates[mode]), 1) for mode in MODES},
        "tokens": {mode: replies[mode].tokens for mode in MODES},
        **replies["auto"].drafts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("model")
    parser.add_argument(
        "--seconds", type=float, default=60, help="for each test, or three rounds; default: 60"
    )
    options, further = parser.parse_known_args()
    with ExitStack() as stack:
        ports = {}
        for mode in MODES:
            flags = ["--context", "4096", "--draft", mode, *further]
            ports[mode] = stack.enter_context(served(options.binary, options.model, 1, flags))
        for name, (prompt, tokens) in prompts().items():
            result = compare(ports, prompt, tokens, options.seconds)
            print(json.dumps({"test": name} | result), flush=True)


if __name__ == "__main__":
    main()
