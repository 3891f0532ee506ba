#!/usr/bin/env python3
"""Holds `moerun bench --json` lines against llama.cpp's rates and our targets in targets.csv.

    scorecard.py results.jsonl [--test decode|prefill]
    scorecard.py --commands > all.sh        the bench commands that cover every row

The last line for a row counts, of those from the default arm in the target's format, on an H100 or
H200 that no other process was using. Exits 1 if a row is missing or short of its target.
"""

import argparse
import csv
import json
import sys
from dataclasses import dataclass
from pathlib import Path

Row = dict[str, str]

KEY = ("model", "test", "tokens", "depth", "streams")
CARDS = ("H100", "H200")


@dataclass(frozen=True)
class Score:
    """A measured row of targets.csv. Rates are tokens a second."""

    row: Row
    card: str
    rate: float
    bytes_per_token: int

    @property
    def peer(self) -> float:
        return float(self.row[f"llama_cpp_{self.card}"])

    @property
    def target(self) -> float:
        return float(self.row[f"target_{self.card}"])


def read_targets() -> list[Row]:
    with Path(__file__).with_name("targets.csv").open() as file:
        return list(csv.DictReader(file))


def read_scores(results: Path, rows: list[Row], tier: str = "sm90") -> list[Score | None]:
    """One for each row; None where no line counts."""
    places = {tuple(row[key] for key in KEY): place for place, row in enumerate(rows)}
    scores: list[Score | None] = [None] * len(rows)
    for number, text in enumerate(results.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not text.startswith("{"):
            continue
        try:
            line = json.loads(text)
            place = places.get(tuple(str(line[key]) for key in KEY))
            card = next((card for card in CARDS if card in line["device"]), None)
            wanted = ("default", tier, "mxfp4" if line["model"].startswith("gpt-oss") else "q4")
            counts = (line["arm"], line["tier"], line["format"]) == wanted
            if place is not None and card and counts and not line.get("gpu_shared"):
                rate = line["tokens_per_s"]
                scores[place] = Score(rows[place], card, rate, line["bytes_per_token"])
        except (KeyError, ValueError) as error:
            raise ValueError(f"{results}:{number} is not from bench --json: {error!r}") from error
    return scores


def command(row: Row, binary: str, configs: str) -> str:
    work = f"-p {row['tokens']} -n 0" if row["test"] == "prefill" else f"-p 0 -n {row['tokens']}"
    return (
        f"{binary} bench --synthetic {configs}/{row['model']}.json --device cuda {work}"
        f" --depth {row['depth']} --streams {row['streams']} --json"
    )


def judge(score: Score | None) -> tuple[bool, str]:
    if score is None:
        return False, "not measured"
    return score.rate >= score.target, (
        f"{score.card} {score.rate:7.0f} tok/s  {score.rate / score.peer:4.2f} x llama.cpp"
        f"  {score.rate / score.target:4.0%} of target"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="?", type=Path)
    parser.add_argument("--test", choices=("decode", "prefill"))
    parser.add_argument("--tier", default="sm90", help="the tier whose lines count")
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--binary", default="build/moerun")
    parser.add_argument("--configs", default="configs")
    args = parser.parse_args()
    rows = [row for row in read_targets() if args.test in (None, row["test"])]
    if args.commands:
        print(*(command(row, args.binary, args.configs) for row in rows), sep="\n")
        return 0
    if not args.results:
        parser.error("give a results file, or --commands")
    try:
        scores = read_scores(args.results, rows, args.tier)
    except (OSError, ValueError) as error:
        sys.exit(f"scorecard.py: {error}")
    met = 0
    for row, score in zip(rows, scores, strict=True):
        passed, detail = judge(score)
        met += passed
        name = "{model:22} {test:7} {tokens:>4} depth {depth:>5} x{streams:2}".format_map(row)
        print(f"{'ok   ' if passed else 'SHORT'} {name} {detail}")
    print(f"{met} of {len(rows)} targets met")
    return 0 if met == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
