#!/usr/bin/env python3
"""Measures what a schema and log-probabilities cost `moerun serve`, through HTTP.

    benchmarks/constrained_rates.py build/moerun configs/qwen3-30b-a3b.json tokenizer.json

The weights are synthetic, and the vocabulary is that of the tokenizer, which may be packed with xz.
It starts the server itself, passes it any flag not listed below, and prints a JSON line a test.

free      Tokens a second over all streams, each timed from its first token to its last.
records   The same under a schema of records, with keys, numbers, lists and bounded strings.
text      The same within one long string.
logprobs  The same with 5 log-probabilities for each token.
score     Tokens a second of a prompt with its log-probabilities, from request to whole answer.

Each figure is the median of --runs after a warm-up, and `share` is its ratio to `free`.
"""

import argparse
import json
import lzma
import random
import shutil
import statistics
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from serve_rates import served, stream_all

PROMPT_TOKENS = 16
RECORD = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
    "score": {"type": ["number", "null"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
}
# Neither lets a reply end before its limit.
RECORDS = {"items": {"properties": RECORD, "required": list(RECORD)}, "minItems": 100}
TEXT = {"items": {"type": "string"}, "minItems": 100}
TESTS: dict[str, dict[str, object]] = {
    "free": {},
    "records": {"structured_outputs": {"json": RECORDS}},
    "text": {"structured_outputs": {"json": TEXT}},
    "logprobs": {"logprobs": 5},
}


def random_prompt(length: int) -> list[int]:
    return random.choices(range(30_000), k=length)


def decode_rate(port: int, streams: int, steps: int, test: dict[str, object]) -> float:
    fields = test | {"max_tokens": steps + 1, "temperature": 1, "top_k": 40, "stream": True}
    fields |= {"stream_options": {"include_usage": True}}
    requests = []
    for _ in range(streams):
        body = json.dumps(fields | {"prompt": random_prompt(PROMPT_TOKENS)})
        head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
        requests.append(f"{head}\r\n\r\n{body}".encode())
    _, arrivals, answer = stream_all(port, requests)
    if f'"completion_tokens":{steps + 1},'.encode() not in answer:
        sys.exit(f"a reply ended early: {answer[-500:].decode(errors='replace')}")
    return sum(steps / (times[-1] - times[0]) for times in arrivals)


def score_rate(port: int, tokens: int) -> float:
    fields = {"prompt": random_prompt(tokens), "echo": True, "logprobs": 1, "max_tokens": 0}
    connection = HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(fields))
    answer = connection.getresponse().read()
    seconds = time.perf_counter() - start
    connection.close()
    assert len(json.loads(answer)["choices"][0]["logprobs"]["token_logprobs"]) == tokens
    return tokens / seconds


def report(fields: dict[str, object], rates: list[float], free: float | None = None) -> float:
    """The first rate is a warm-up."""
    median = statistics.median(rates[1:])
    spread = (max(rates[1:]) - min(rates[1:])) / median
    fields = fields | {"tokens_per_s": round(median, 1), "spread": round(spread, 3)}
    print(json.dumps(fields | ({"share": round(median / free, 3)} if free else {})), flush=True)
    return median


def measure(port: int, options: argparse.Namespace) -> None:
    model: dict[str, object] = {"model": options.config.stem}
    runs = range(options.runs + 1)
    for streams in (1, options.streams):
        free = None
        for name, test in TESTS.items():
            rates = [decode_rate(port, streams, options.steps, test) for _ in runs]
            median = report(model | {"test": name, "streams": streams}, rates, free)
            free = free or median
    rates = [score_rate(port, options.scored) for _ in runs]
    report(model | {"test": "score", "tokens": options.scored}, rates)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("config", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--streams", type=int, default=32, help="default: 32")
    parser.add_argument("--steps", type=int, default=160, help="to decode; default: 160")
    parser.add_argument("--scored", type=int, default=4096, help="tokens; default: 4096")
    parser.add_argument("--runs", type=int, default=3, help="default: 3")
    options, further = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(shutil.copy(options.config, folder))
        text = options.tokenizer.read_bytes()
        text = lzma.decompress(text) if options.tokenizer.suffix == ".xz" else text
        config.with_suffix(".tokenizer.json").write_bytes(text)
        with served(options.binary, f"--synthetic={config}", options.streams, further) as port:
            measure(port, options)


if __name__ == "__main__":
    main()
