"""The Codex command-line program, with the set-up of docs/agents.md and nothing to call home."""

import json
import os
import subprocess

import pytest
from codex_cli_bin import bundled_codex_path
from scripted_model import HELLO
from serving import Server

CONFIG = """\
model = "local"
model_provider = "moerun"
model_context_window = 65536
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false

[model_providers.moerun]
name = "moerun"
base_url = "{url}/v1"
wire_api = "responses"
"""


@pytest.fixture
def codex(tmp_path):
    """Runs one turn, and returns its events."""
    (tmp_path / ".codex").mkdir()
    (tmp_path / "cue.txt").write_text("h")

    def turn(server, prompt):
        (tmp_path / ".codex/config.toml").write_text(CONFIG.format(url=server.url))
        flags = ["--json", "--strict-config", "--skip-git-repo-check", "--sandbox", "read-only"]
        result = subprocess.run(
            [bundled_codex_path(), "exec", *flags, prompt],
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "PATH": os.defpath},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=1800,
        )
        print(result.stdout.decode())
        return [json.loads(line) for line in result.stdout.splitlines()]

    return turn


def items(events, kind):
    done = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item for item in done if item["type"] == kind]


def test_a_real_model_completes_a_turn(codex, moerun, granite_4):
    with Server(moerun, granite_4, "--quantize", "q8", "-n", 100) as server:
        events = codex(server, "What is the capital of France? Use no tool.")
    assert events[-1]["type"] == "turn.completed"
    assert "Paris" in items(events, "agent_message")[-1]["text"]


def test_a_command_runs_and_its_output_comes_back(codex, start, scripted):
    with start(scripted, "--context", 65536) as server:
        events = codex(server, "x")
    assert [item["aggregated_output"] for item in items(events, "command_execution")] == ["h"]
    assert items(events, "agent_message")[-1]["text"] == HELLO
    usage = events[-1]["usage"]
    assert usage["cached_input_tokens"] > 0.45 * usage["input_tokens"]  # Of two requests.


def test_an_overflow_is_recognised(codex, server):
    last = codex(server, "h")[-1]
    assert last["type"] == "turn.failed" and "context window" in last["error"]["message"]
