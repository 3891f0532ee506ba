#!/usr/bin/env python3
"""Times a real model with `--draft auto` and with `off`: as it copies a file, and on prose.

benchmarks/draft_rates.py build/moerun MODEL [--rounds N] [FLAGS OF generate]
"""

import argparse
import re
import statistics
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/engine/sequence_cache.cpp"
LINES = 100
MODES = ("off", "auto")


def prompts() -> dict[str, tuple[str, int]]:
    """Each with its longest reply."""
    code = "\n".join(SOURCE.read_text().splitlines()[:LINES])
    copy = f"```cpp\n{code}\n```\nRepeat this whole file, with SequenceCache renamed to SlotCache."
    return {
        "copy": (copy, 1500),
        "prose": ("Write an essay on how rivers have shaped the growth of cities.", 400),
    }


def decode(command: list[str]) -> tuple[float, str]:
    """The rate, and the command's own line about the reply."""
    line = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = re.search(r"decode: [^;]* ([\d.]+) tok/s.*", line)
    if found is None:
        raise SystemExit(f"no rate in: {line}")
    return float(found[1]), found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moerun")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    for name, (prompt, tokens) in prompts().items():
        command = [arguments.moerun, "generate", arguments.model, "-p", prompt, "-n", str(tokens)]
        command += ["--temperature", "0", *flags, "--draft"]
        rates: dict[str, list[float]] = {mode: [] for mode in MODES}
        for _ in range(arguments.rounds):
            for mode in MODES:
                rate, line = decode([*command, mode])
                rates[mode].append(rate)
                print(f"{name}, {mode}: {line}", flush=True)
        off, auto = (statistics.median(rates[mode]) for mode in MODES)
        print(f"{name}: {auto:.1f} against {off:.1f} tok/s, {auto / off:.3f} times")


if __name__ == "__main__":
    main()
