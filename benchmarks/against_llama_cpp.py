#!/usr/bin/env python3
"""Times moerun and llama.cpp in turns on the CPU, and prints the ratios of their rates.

    against_llama_cpp.py PATH/llama-bench MODEL.gguf

Both run the same files. A rate is the median, over the rounds, of each program's own
median. The last column is what moerun reads, as a share of --bandwidth if that is given.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = ("prefill", "decode")


@dataclass(frozen=True)
class Rate:
    tokens_per_s: float
    bytes_per_token: int = 0


def json_lines(command: list[object]) -> list[dict[str, Any]]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(f"{words[0]} ended with {result.returncode}: {result.stderr.strip()[-500:]}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def workload(args: argparse.Namespace) -> list[object]:
    return ["-p", args.prompt, "-n", args.tokens, "--threads", args.threads]


def time_moerun(args: argparse.Namespace, gguf: Path) -> dict[str, Rate]:
    command = [args.moerun, "bench", gguf, "--device", "cpu", "--json"]
    return {
        line["test"]: Rate(line["tokens_per_s"], line["bytes_per_token"])
        for line in json_lines(command + workload(args))
    }


def time_llama_cpp(args: argparse.Namespace, gguf: Path) -> dict[str, Rate]:
    # With the file mapped, its pages and their repacked copy would both take memory.
    command = [args.llama_bench, "-m", gguf, "-ngl", 0, "-lm", "none", "-r", 3, "-o", "jsonl"]
    return {
        "decode" if line["n_gen"] else "prefill": Rate(statistics.median(line["samples_ts"]))
        for line in json_lines(command + workload(args))
    }


def compare(args: argparse.Namespace, gguf: Path) -> None:
    rounds = [(time_moerun(args, gguf), time_llama_cpp(args, gguf)) for _ in range(args.rounds)]
    for test in filter(rounds[0][0].__contains__, TESTS):
        ours = statistics.median(rates[test].tokens_per_s for rates, _ in rounds)
        theirs = statistics.median(rates[test].tokens_per_s for _, rates in rounds)
        ratios = [mine[test].tokens_per_s / peer[test].tokens_per_s for mine, peer in rounds]
        read = ours * rounds[0][0][test].bytes_per_token / 1e9
        share = f" ({read / args.bandwidth:.0%})" if args.bandwidth else ""
        print(
            f"{gguf.stem:20}{test:8}{ours:9.1f}{theirs:11.1f}{ours / theirs:7.2f}"
            f"{min(ratios):7.2f} to {max(ratios):4.2f}{read:7.1f}{share}",
            flush=True,
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_bench")
    parser.add_argument("ggufs", nargs="+", type=Path)
    parser.add_argument("--moerun", default=ROOT / "build/moerun")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--prompt", type=int, default=512, help="tokens of prefill; 0 for none")
    parser.add_argument("--tokens", type=int, default=32, help="steps of decode; 0 for none")
    parser.add_argument("--bandwidth", type=float, help="the machine's reads, in GB/s")
    args = parser.parse_args()
    print(f"{'model':20}{'test':8}{'moerun':>9}{'llama.cpp':>11}{'ratio':>7}", end="")
    print(f"{'by round':>15}{'GB/s':>7}", flush=True)
    try:
        for gguf in args.ggufs:
            compare(args, gguf)
    except (OSError, ValueError) as error:
        sys.exit(f"against_llama_cpp.py: {error}")


if __name__ == "__main__":
    main()
