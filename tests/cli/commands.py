"""What the commands' tests share: the oracle's tiny checkpoints, and readers of the output."""

import json
import re
from pathlib import Path
from subprocess import CompletedProcess

ROOT = Path(__file__).resolve().parents[2]
CASE = ROOT / "tests/oracle/cases/qwen3_moe-mlx"
FLOAT_CASE = CASE.with_name("qwen3_moe-hf")
REFERENCE = ("--device", "reference")
CPU = ("--device", "cpu", "--threads", "1")
RATES = re.compile(r"prefill: (\d+) tokens?, [\d.]+ tok/s; decode: (\d+) tokens?, [\d.]+ tok/s\n$")


def edit_json(path: Path, **fields: object) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def as_windows_saves(text: str) -> str:
    return "\ufeff" + text.replace("\n", "\r\n")


def rows_of(trace: str) -> list[list[str]]:
    return [line.split("\t") for line in trace.splitlines() if not line.startswith("#")]


def token_counts(result: CompletedProcess[str]) -> tuple[int, ...]:
    """Of the prefill and the decode."""
    rates = RATES.search(result.stderr)
    assert rates, result.stderr
    return tuple(map(int, rates.groups()))
