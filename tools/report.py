#!/usr/bin/env python3
"""Rewrites the docs' tables of rates, and the chart beside the first page, from the scorecard.

A page has each topic's table between <!-- table TOPIC --> and <!-- /table -->.
"""

import argparse
import re
import sys
from html import escape
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))

from scorecard import Row, Score, read_scores, read_targets

ROOT = Path(__file__).resolve().parents[1]
TABLE = re.compile(r"(<!-- table (\w+) -->).*?(<!-- /table -->)", re.DOTALL)
PAGES = [ROOT / page for page in ("docs/performance.md", "docs/memory.md", "benchmarks/README.md")]
PEERS = {"llama.cpp": "llama_cpp", "vLLM": "vllm"}
PEERS_NOTE = "The peers ran on other machines, with the same card unless another is named."

# The chart's panels, by the flags of the rows that each shows.
PANELS = {"-p 0 -n 128": "Decode, one stream", "-p 4096 -n 0": "Prefill, 4,096 tokens"}

# In pixels.
MARGIN, NAME_WIDTH, BAR_ROOM, LABEL_ROOM, KEY_WIDTH = 16, 164, 220, 110, 90
TOP, BAR, ROW = 76, 13, 52
INK, FAINT = "#1f2328", "#59636e"
COLOURS = {"moerun": "#1f6feb", "llama.cpp": "#afb8c1", "vLLM": "#d4a72c"}


def peer_rate(row: Row, peer: str, card: str) -> tuple[float, str] | None:
    """The rate and its text, which names the card if the peer ran only on another."""
    for own in (card, "H100"):
        if rate := row.get(f"{PEERS[peer]}_{own}"):
            return float(rate), f"{float(rate):,.0f}" + ("" if own == card else f" ({own})")
    return None


def cells_of(row: Row, score: Score | None, in_sm80: Score | None) -> dict[str, str]:
    def rate_of(own: Score | None) -> str:
        return f"{own.rate:,.0f}" + ("" if own.rate >= own.target else " (short)") if own else ""

    weights = "" if row["weights"] == "synthetic" else f", {row['weights']}"
    cells = {"Model": row["model"] + weights, "Flags": f"`{row['flags']}`"}
    if not score:
        return cells | {"tok/s": "not measured"}
    cells |= {"Card": score.card, "tok/s": rate_of(score), "Target": f"{score.target:,.0f}"}
    cells["In `sm80`"] = rate_of(in_sm80)
    for peer in PEERS:
        cells[peer] = (peer_rate(row, peer, score.card) or (0, ""))[1]
    return cells


def table(lines: list[dict[str, str]]) -> str:
    words = ["Model", "Flags", "Card"]
    columns = [*words, "tok/s", *PEERS, "Target", "In `sm80`"]
    columns = [name for name in columns if any(line.get(name) for line in lines)]
    rows = [columns, ["---" if name in words else "--:" for name in columns]]
    rows += [[line.get(name, "") for name in columns] for line in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, name: str, label: str) -> list[str]:
    size = f'width="{length:.1f}" height="{BAR}"'
    return [
        f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{COLOURS[name]}"/>',
        text(x + length + 5, y + BAR - 2, label, FAINT if name in PEERS else INK),
    ]


def bars_of(score: Score) -> dict[str, tuple[float, str]]:
    peers = {peer: peer_rate(score.row, peer, score.card) for peer in PEERS}
    measured = {peer: rate for peer, rate in peers.items() if rate}
    return {"moerun": (score.rate, f"{score.rate:,.0f}")} | measured


def panel(left: int, title: str, scores: list[Score], models: list[str]) -> list[str]:
    cards = " and ".join(sorted({score.card for score in scores}))
    parts = [text(left, TOP - 14, f"{title} ({cards})", style='font-weight="bold"')]
    scale = BAR_ROOM / max(rate for score in scores for rate, _ in bars_of(score).values())
    for score in scores:
        y = TOP + ROW * models.index(score.row["model"])
        for place, (name, (rate, label)) in enumerate(bars_of(score).items()):
            parts += bar(left, y + place * (BAR + 1), rate * scale, name, label)
    return parts


def chart(scores: list[Score]) -> str:
    shown = [s for s in scores if s.row["topic"] == "models" and s.row["flags"] in PANELS]
    if not shown:
        raise ValueError(f"the chart needs a result of {' or '.join(PANELS)}, and none counts")
    models = list(dict.fromkeys(score.row["model"] for score in shown))
    left = MARGIN + NAME_WIDTH
    parts = [text(MARGIN, MARGIN + BAR - 2, "Tokens a second", style='font-weight="bold"')]
    for place, name in enumerate(COLOURS):
        parts += bar(left + place * KEY_WIDTH, MARGIN, BAR, name, name)
    for place, model in enumerate(models):
        parts.append(text(left - 10, TOP + ROW * place + BAR + 4, model, style='text-anchor="end"'))
    for flags, title in PANELS.items():
        if of_test := [score for score in shown if score.row["flags"] == flags]:
            parts += panel(left, title, of_test, models)
            left += BAR_ROOM + LABEL_ROOM
    height = TOP + ROW * len(models) + MARGIN + BAR
    parts.append(text(MARGIN, height - MARGIN, PEERS_NOTE, FAINT))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{height}"'
        f' viewBox="0 0 {left} {height}" font-family="sans-serif" font-size="12">'
    )
    backdrop = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, backdrop, *parts, "</svg>\n"])


def rewritten(page: Path, lines: list[tuple[Row, Score | None, Score | None]]) -> str:
    def table_of(match: re.Match[str]) -> str:
        of_topic = [cells_of(*line) for line in lines if line[0]["topic"] == match[2]]
        if not of_topic:
            raise ValueError(f"{page} asks for the topic {match[2]}, which no target has")
        return f"{match[1]}\n\n{table(of_topic)}\n\n{match[3]}"

    after, tables = TABLE.subn(table_of, page.read_text(encoding="utf-8"))
    if tables == 0:
        raise ValueError(f"{page} needs <!-- table TOPIC --> and then <!-- /table -->")
    return after


def write_report(results: Path, pages: list[Path]) -> None:
    rows = read_targets()
    scores = read_scores(results, rows)
    lines = list(zip(rows, scores, read_scores(results, rows, "sm80"), strict=True))
    texts = {page: rewritten(page, lines) for page in pages}
    texts[pages[0].with_suffix(".svg")] = chart([score for score in scores if score])
    for file, content in texts.items():
        file.write_text(content, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results.jsonl")
    parser.add_argument("--page", type=Path, nargs="+", default=PAGES)
    args = parser.parse_args()
    try:
        write_report(args.results, args.page)
    except (OSError, ValueError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()
