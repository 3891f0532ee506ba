#!/usr/bin/env python3
"""Times the rows of targets.csv with `moerun bench`, and holds the results against their targets.

    scorecard.py results.jsonl --run    times them on this machine's GPU, and adds to the file
    scorecard.py results.jsonl          only judges

A row's last result counts, of those from an H100 or H200 that no other process was using. Exits 1
if a row is missing or short of its target. The sm80 tier has a share of each target.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

Row = dict[str, str]

HERE = Path(__file__).resolve().parent
CARDS = ("H100", "H200")
SM80_SHARES = {"gguf": 0.75, "offload": 0.7}
SM80_SHARES_BY_TEST = {"decode": 0.75, "prefill": 0.6}


@dataclass(frozen=True)
class Score:
    """A measured row of targets.csv. Rates are tokens a second."""

    row: Row
    card: str
    tier: str
    rate: float

    @property
    def target(self) -> float:
        share = SM80_SHARES.get(self.row["topic"], SM80_SHARES_BY_TEST[test_of(self.row)])
        return float(self.row[f"target_{self.card}"]) * (share if self.tier == "sm80" else 1)


def name_of(row: Row) -> str:
    return f"{row['model']} {row['weights']} {row['flags']}"


def test_of(row: Row) -> str:
    return "decode" if "-p 0 " in row["flags"] else "prefill"


def read_targets() -> list[Row]:
    with (HERE / "targets.csv").open() as file:
        return list(csv.DictReader(file))


def read_scores(results: Path, rows: list[Row], tier: str = "sm90") -> list[Score | None]:
    """One for each row; None where no line counts."""
    places = {name_of(row): place for place, row in enumerate(rows)}
    scores: list[Score | None] = [None] * len(rows)
    for number, text in enumerate(results.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            place = places.get(line["row"])
            card = next((card for card in CARDS if card in line["device"]), None)
            if place is not None and card and line["tier"] == tier and not line["gpu_shared"]:
                scores[place] = Score(rows[place], card, tier, line["tokens_per_s"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{results}:{number} is not from --run: {error!r}") from error
    return scores


def model_flags(model: str, weights: str, folder: str) -> list[str | Path]:
    """Writes a GGUF file, of about 20 GB, if the weights name a recipe."""
    config = HERE.parent / "configs" / f"{model}.json"
    if weights == "synthetic":
        return ["--synthetic", config]
    file = Path(folder, f"{model}.gguf")
    writer = HERE / "synthetic_gguf.py"
    subprocess.run([sys.executable, writer, config, file, "--recipe", weights], check=True)
    return [file]


def time_row(bench: list[str | Path], row: Row, tiers: list[str], results: Path) -> None:
    """A second tier is another arm of the same run, since loading can take longer than timing.

    Prefill of a model that loads quickly is timed apart: `sm90` takes the card to its power limit,
    and the other arm would inherit the lowered clock.
    """
    is_resident = row["weights"] == "synthetic" and row["topic"] != "offload"
    if len(tiers) > 1 and is_resident and test_of(row) == "prefill":
        for tier in tiers:
            time_row(bench, row, [tier], results)
        return
    device = [] if "--device" in row["flags"] else ["--device", "cuda"]
    arm = ["--vs", f"MOERUN_KERNEL_TIER={tiers[1]}"] if len(tiers) > 1 else []
    done = subprocess.run(
        [*bench, *device, *row["flags"].split(), "--json", *arm],
        env=os.environ | {"MOERUN_KERNEL_TIER": tiers[0]},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        print(f"{name_of(row)}: {done.stderr.strip()}", file=sys.stderr)
    with results.open("a") as file:
        for line in done.stdout.splitlines():
            print(json.dumps({"row": name_of(row)} | json.loads(line)), file=file)


def time_rows(binary: str, rows: list[Row], tiers: list[str], results: Path) -> None:
    def source(row: Row) -> tuple[str, str]:
        return row["model"], row["weights"]

    for (model, weights), of_source in groupby(sorted(rows, key=source), source):
        with tempfile.TemporaryDirectory() as folder:
            bench = [binary, "bench", *model_flags(model, weights, folder)]
            for row in of_source:
                time_row(bench, row, tiers, results)


def judge(row: Row, tier: str, score: Score | None) -> bool:
    is_met = score is not None and score.rate >= score.target
    detail = "not measured"
    if score:
        detail = f"{score.rate:.0f} tok/s on an {score.card}, {score.rate / score.target:.0%}"
    print(f"{'ok   ' if is_met else 'SHORT'} {tier} {name_of(row)}: {detail}")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    rows = read_targets()
    parser.add_argument("results", type=Path)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--topic", nargs="+", choices=sorted({row["topic"] for row in rows}))
    parser.add_argument("--tier", nargs="+", choices=("sm90", "sm80"), default=["sm90"])
    parser.add_argument("--binary", default="build/moerun")
    args = parser.parse_args()
    rows = [row for row in rows if not args.topic or row["topic"] in args.topic]
    try:
        if args.run:
            args.results.touch()
            time_rows(args.binary, rows, args.tier, args.results)
        met = [
            judge(row, tier, score)
            for tier in args.tier
            for row, score in zip(rows, read_scores(args.results, rows, tier), strict=True)
        ]
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"scorecard.py: {error}")
    print(f"{sum(met)} of {len(met)} targets met")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
