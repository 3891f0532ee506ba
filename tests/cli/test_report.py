"""The scripts that time the targets, and turn the results into a scorecard, tables and a chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from commands import ROOT

PAGE = "# Speed\n\n<!-- table models -->\nstale\n<!-- /table -->\n\nThe rest, née.\n"
DECODE = {
    "row": "qwen3-30b-a3b synthetic -p 0 -n 128",
    "device": "NVIDIA H100 80GB HBM3",
    "tokens_per_s": 634,
    "tier": "sm90",
    "gpu_shared": False,
}
PREFILL = DECODE | {"row": "qwen3-30b-a3b synthetic -p 4096 -n 0", "device": "NVIDIA H200"}
FAKE_BENCH = """#!/bin/sh
test -f "$3" || exit 1
for last; do :; done
for tier in $MOERUN_KERNEL_TIER ${last#MOERUN_KERNEL_TIER=}; do
  echo '{"device": "H200", "tokens_per_s": 1e6, "tier": "'$tier'", "gpu_shared": false}'
done
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)

    def script(name, lines, *flags):
        (tmp_path / "results.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
        command = [sys.executable, ROOT / name, *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return script


@pytest.fixture
def report(script):
    flags = ("--results", "results.jsonl", "--page", "page.md")
    return lambda *lines: script("tools/report.py", lines, *flags)


def test_the_table_and_chart_follow_the_last_line_that_counts(report, tmp_path):
    faults = [{"tier": "portable"}, {"gpu_shared": True}, {"device": "A100"}]
    ignored = [DECODE | {"tokens_per_s": 5} | fault for fault in faults]
    in_sm80 = PREFILL | {"tier": "sm80", "tokens_per_s": 37200}
    lines = (DECODE | {"tokens_per_s": 1}, DECODE, PREFILL | {"tokens_per_s": 62000}, in_sm80)
    assert report(*lines, *ignored).returncode == 0
    page = (tmp_path / "page.md").read_text()
    assert "| `-p 0 -n 128` | H100 | 634 (short) | 317 | 230 | 1,000 |  |" in page
    assert "| `-p 4096 -n 0` | H200 | 62,000 | 10,856 | 39,361 (H100) | 62,000 | 37,200 |" in page
    assert "| gpt-oss-20b | `-p 512 -n 0` |  | not measured |" in page
    assert page.startswith("# Speed\n") and page.endswith("née.\n") and "stale" not in page
    words = set(ElementTree.parse(tmp_path / "page.svg").getroot().itertext())
    assert {"634", "317", "230", "62,000", "10,856", "39,361 (H100)"} <= words
    assert any("other machines" in line for line in words)
    report(*lines)
    assert (tmp_path / "page.md").read_text() == page


def test_bad_input_is_named_and_changes_nothing(report, tmp_path):
    assert "results.jsonl:2" in report(DECODE, {"model": "x"}).stderr
    assert "none counts" in report().stderr
    assert (tmp_path / "page.md").read_text() == PAGE
    (tmp_path / "page.md").write_text("<!-- table models -->")
    assert "<!-- /table -->" in report(DECODE).stderr
    (tmp_path / "page.md").write_text("<!-- table other --><!-- /table -->")
    assert "the topic other" in report(DECODE).stderr


def test_the_scorecard_counts_targets(script):
    result = script("benchmarks/scorecard.py", [DECODE | {"tokens_per_s": 1000}], "results.jsonl")
    assert result.returncode == 1
    assert result.stdout.startswith("ok    sm90 qwen3-30b-a3b") and "\n1 of " in result.stdout


def test_the_scorecard_times_each_row_in_each_tier_on_configs_that_exist(script, tmp_path):
    bench = tmp_path / "moerun"
    bench.write_text(FAKE_BENCH)
    bench.chmod(0o755)
    flags = ["--run", "--binary", bench, "--tier", "sm90", "sm80", "--topic", "models", "families"]
    result = script("benchmarks/scorecard.py", [], "results.jsonl", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok    sm80 gemma-4-26b-a4b" in result.stdout
