"""The scripts that turn `bench --json` lines into a scorecard, a table and a chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from commands import ROOT

PAGE = "# Speed\n\n<!-- table -->\nstale\n<!-- /table -->\n\nThe rest, née.\n"
DECODE = {
    "model": "qwen3-30b-a3b",
    "device": "NVIDIA H100 80GB HBM3",
    "arm": "default",
    "test": "decode",
    "tokens": 128,
    "depth": 0,
    "streams": 1,
    "tokens_per_s": 634,
    "bytes_per_token": 2_000_000_000,
    "format": "q4",
    "tier": "sm90",
}
PREFILL = DECODE | {"device": "NVIDIA H200", "test": "prefill", "tokens": 4096}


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
    faults = [{"arm": "A=0"}, {"tier": "sm80"}, {"format": "q8"}, {"gpu_shared": True}]
    ignored = [DECODE | {"tokens_per_s": 5} | fault for fault in [*faults, {"device": "A100"}]]
    lines = (DECODE | {"tokens_per_s": 1}, DECODE, PREFILL | {"tokens_per_s": 43424}, *ignored)
    assert report(*lines).returncode == 0
    page = (tmp_path / "page.md").read_text()
    assert "| qwen3-30b-a3b | decode | H100 | 634 | 2.00 | 800 (missed) | 40% |" in page
    assert "| qwen3-30b-a3b | prefill 4,096 | H200 | 43,424 | 4.00 | 42,000 |  |" in page
    assert "| gpt-oss-20b | decode, 8 streams |  | not measured |" in page
    assert page.startswith("# Speed\n") and page.endswith("née.\n") and "stale" not in page
    words = set(ElementTree.parse(tmp_path / "page.svg").getroot().itertext())
    assert {"634 (2.0×)", "317", "43,424 (4.0×)", "10,856"} <= words
    report(*lines)
    assert (tmp_path / "page.md").read_text() == page


def test_bad_input_is_named_and_changes_nothing(report, tmp_path):
    assert "results.jsonl:2" in report(DECODE, {"model": "x"}).stderr
    assert "none counts" in report().stderr
    assert (tmp_path / "page.md").read_text() == PAGE
    (tmp_path / "page.md").write_text("<!-- table -->")
    assert "<!-- /table -->" in report(DECODE).stderr


def test_the_scorecard_counts_targets_and_names_configs_that_exist(script):
    result = script("benchmarks/scorecard.py", [DECODE | {"tokens_per_s": 800}], "results.jsonl")
    assert result.returncode == 1
    assert result.stdout.startswith("ok    qwen3-30b-a3b") and "\n1 of " in result.stdout
    commands = script("benchmarks/scorecard.py", [], "--commands").stdout.splitlines()
    assert commands and all((ROOT / line.split()[3]).is_file() for line in commands)
