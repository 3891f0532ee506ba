#!/usr/bin/env python3
"""Rewrites the table of docs/performance.md, and the chart beside it, from `bench --json` lines."""

import argparse
import sys
from html import escape
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))

from scorecard import Row, Score, read_scores, read_targets

ROOT = Path(__file__).resolve().parents[1]
OPENING, CLOSING = "<!-- table -->", "<!-- /table -->"

# Bytes a second that a kernel which does nothing but read reaches.
BANDWIDTH = {"H100": 3150e9, "H200": 4520e9}

# The chart's panels, by the test that each shows.
PANELS = {"decode": "Decode, one stream", "prefill 4,096": "Prefill, 4,096 tokens"}

# In pixels.
MARGIN, NAME_WIDTH, BAR_ROOM, LABEL_ROOM = 16, 164, 220, 110
TOP, BAR, ROW = 76, 13, 38
OURS, PEER, INK, FAINT = "#1f6feb", "#afb8c1", "#1f2328", "#59636e"


def label_of(row: Row) -> str:
    if row["test"] == "prefill":
        return f"prefill {int(row['tokens']):,}"
    if row["streams"] != "1":
        return f"decode, {row['streams']} streams"
    return "decode" if row["depth"] == "0" else f"decode at depth {int(row['depth']):,}"


def table_line(row: Row, score: Score | None) -> str:
    figures = ["", "not measured", "", "", ""]
    if score:
        share = score.rate * score.bytes_per_token / BANDWIDTH[score.card]
        figures = [
            score.card,
            f"{score.rate:,.0f}",
            f"{score.rate / score.peer:.2f}",
            f"{score.target:,.0f}" + ("" if score.rate >= score.target else " (missed)"),
            f"{share:.0%}" if row["test"] == "decode" else "",
        ]
    return f"| {' | '.join([row['model'], label_of(row), *figures])} |"


def table(rows: list[Row], scores: list[Score | None]) -> str:
    header = [
        "| Model | Test | Card | tok/s | Times llama.cpp | Target | Share of bandwidth |",
        "|---|---|---|--:|--:|--:|--:|",
    ]
    return "\n".join([*header, *map(table_line, rows, scores)])


def text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'


def panel(left: int, title: str, scores: list[Score], models: list[str]) -> list[str]:
    cards = " and ".join(sorted({score.card for score in scores}))
    parts = [text(left, TOP - 14, f"{title} ({cards})", style='font-weight="bold"')]
    scale = BAR_ROOM / max(max(score.rate, score.peer) for score in scores)
    for score in scores:
        y = TOP + ROW * models.index(score.row["model"])
        ours = f"{score.rate:,.0f} ({score.rate / score.peer:.1f}×)"
        parts += [
            bar(left, y, score.rate * scale, OURS),
            text(left + score.rate * scale + 5, y + BAR - 2, ours),
            bar(left, y + BAR + 1, score.peer * scale, PEER),
            text(left + score.peer * scale + 5, y + 2 * BAR - 1, f"{score.peer:,.0f}", FAINT),
        ]
    return parts


def chart(scores: list[Score]) -> str:
    shown = [score for score in scores if label_of(score.row) in PANELS]
    if not shown:
        raise ValueError(f"the chart needs a result of {' or '.join(PANELS)}, and none counts")
    models = list(dict.fromkeys(score.row["model"] for score in shown))
    left = MARGIN + NAME_WIDTH
    parts = [
        bar(left, MARGIN, BAR, OURS),
        text(left + BAR + 5, MARGIN + BAR - 2, "moerun"),
        bar(left + 80, MARGIN, BAR, PEER),
        text(left + 80 + BAR + 5, MARGIN + BAR - 2, "llama.cpp"),
        text(MARGIN, MARGIN + BAR - 2, "Tokens a second", style='font-weight="bold"'),
    ]
    for place, model in enumerate(models):
        parts.append(text(left - 10, TOP + ROW * place + BAR + 4, model, style='text-anchor="end"'))
    for test, title in PANELS.items():
        if of_test := [score for score in shown if label_of(score.row) == test]:
            parts += panel(left, title, of_test, models)
            left += BAR_ROOM + LABEL_ROOM
    height = TOP + ROW * len(models) + MARGIN // 2
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{height}"'
        f' viewBox="0 0 {left} {height}" font-family="sans-serif" font-size="12">'
    )
    backdrop = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, backdrop, *parts, "</svg>\n"])


def write_report(results: Path, page: Path) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(OPENING)
    _, closing, after = rest.partition(CLOSING)
    if not closing:
        raise ValueError(f"{page} needs {OPENING} and then {CLOSING}")
    rows = read_targets()
    scores = read_scores(results, rows)
    picture = chart([score for score in scores if score])
    page.with_suffix(".svg").write_text(picture, encoding="utf-8")
    page.write_text(f"{before}{OPENING}\n\n{table(rows, scores)}\n\n{CLOSING}{after}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results.jsonl")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    args = parser.parse_args()
    try:
        write_report(args.results, args.page)
    except (OSError, ValueError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()
