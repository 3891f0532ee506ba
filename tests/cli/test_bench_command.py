"""`bench`: what it reports besides the rates."""

import json
import os
import re

import pytest
from commands import (
    CASE,
    CPU,
    REFERENCE,
    ROOT,
)


@pytest.fixture
def bench(run):
    def bench(*flags, case=CASE.name):
        lines = run("bench", CASE.with_name(case), *CPU, "--json", *flags).stdout.splitlines()
        return [json.loads(line) for line in lines]

    return bench


def test_a_prompt_of_several_steps_reports_the_path_of_a_whole_one(bench):
    lines = bench("-p", 513, "-n", 0, "--vs", "MOERUN_GROUPED_MOE=0")
    assert [line["moe_path"] for line in lines] == ["grouped", "gather"]


def test_json_has_a_line_for_each_test_and_arm(bench):
    lines = bench("-p", "64,96", "-n", 4, "--vs", "MOERUN_FUSED_MOE=0")
    assert [(x["test"], x["tokens"], x["arm"], x["moe_path"]) for x in lines] == [
        ("prefill", 64, "default", "grouped"),
        ("prefill", 64, "MOERUN_FUSED_MOE=0", "grouped"),
        ("prefill", 96, "default", "grouped"),
        ("prefill", 96, "MOERUN_FUSED_MOE=0", "grouped"),
        ("decode", 4, "default", "fused"),
        ("decode", 4, "MOERUN_FUSED_MOE=0", "gather"),
    ]
    top_k = json.loads((CASE / "config.json").read_text())["num_experts_per_tok"]
    same = {"model": CASE.name, "depth": 0, "streams": 1, "format": "q4"}
    assert lines[-1].items() >= (same | {"experts_per_step": top_k}).items()
    for line in lines:
        assert min(line["tokens_per_s"], line["bytes_per_token"], line["peak_memory_bytes"]) > 0
        assert line["device"] and line["spread"] >= 0 and line["runs"] >= 3
        assert line["gpu_shared"] is False and ("tie" in line) == (line["arm"] != "default")


def test_arms_that_took_the_same_path_get_a_note(run):
    flags = ("-p", 64, "-n", 2, "--vs", "MOERUN_FUSED_MOE=0")
    notes = re.findall(r"note: .* this (\w+) test", run("bench", CASE, *CPU, *flags).stderr)
    assert notes == ["prefill"]


def test_an_arm_reports_its_own_tier(bench):
    assert bench("-p", 8, "-n", 0, "--vs", "MOERUN_KERNEL_TIER=portable")[1]["tier"] == "portable"


def test_bytes_include_keys_and_values(bench):
    config = json.loads((CASE / "config.json").read_text())
    values = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * config["head_dim"]
    (shallow,), (deep,) = (bench("-p", 0, "-n", 2, "--depth", depth) for depth in (10, 110))
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 100 * 2 * values
    flags = ("--cache-type", "q8", "-p", 0, "-n", 2, "--depth")
    (shallow,), (deep,) = (bench(*flags, depth) for depth in (10, 110))
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 100 * values * 34 // 32


def test_bytes_start_again_with_each_segment(bench):
    # Three layers have segments of 32, and one sees all. A position is two heads of 64.
    flags = ("-p", 0, "-n", 2, "--depth")
    (first,), (third,) = (bench(*flags, depth, case="llama4-mlx") for depth in (10, 74))
    assert third["bytes_per_token"] - first["bytes_per_token"] == 64 * 2 * 2 * 128


def test_bytes_include_recurrent_state_read_and_written(run, write):
    config = json.loads((CASE.with_name("lfm2_moe-mlx") / "config.json").read_text())

    def bytes_with(taps):
        model = ("--synthetic", write("c.json", json.dumps(config | {"conv_L_cache": taps})))
        line = run("bench", *model, *REFERENCE, "-p", 0, "-n", 2, "--json").stdout
        return json.loads(line)["bytes_per_token"]

    floats = config["layer_types"].count("conv") * config["hidden_size"]
    assert bytes_with(4) - bytes_with(3) == 2 * 4 * floats


def test_streams_get_different_tokens_and_share_weights(bench):
    (one,) = bench("-p", 0, "-n", 4)
    (many,) = bench("-p", 0, "-n", 4, "--streams", 8, "--temperature", 0.7, "--top-k", 20)
    assert many["experts_per_step"] > one["experts_per_step"]
    assert many["bytes_per_token"] < one["bytes_per_token"] / 2


def test_the_table_and_the_context(run):
    flags = ("bench", CASE, *REFERENCE, "-p", 16, "-n", 2)
    assert re.fullmatch(
        r"test .*tok/s.*\nprefill +16 .*\ndecode +2 .*\n", run(*flags, "--context", 16).stdout
    )
    assert "context" in run(*flags, "--context", 15, status=1).stderr


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="a sanitizer adds memory of its own")
def test_a_cpu_needs_little_more_memory_than_the_packed_weights(run):
    model = ("--synthetic", ROOT / "configs/lfm2-8b-a1b.json", "--layers", 4)
    done = run("bench", *model, *CPU, "-p", 0, "-n", 1, "--json")
    weights = float(re.search(r"q4, ([\d.]+) MB", done.stderr)[1]) * 1e6
    assert weights < json.loads(done.stdout)["peak_memory_bytes"] < 1.15 * weights


def test_drafts_are_off_unless_asked_for_and_simulated_ones_say_so(run, bench):
    assert "tokens_per_round" not in bench("-p", 0, "-n", 2)[0]
    config = CASE.with_name("qwen3_5_moe-hf") / "config.json"
    flags = ("bench", "--synthetic", config, *CPU, "-p", 0, "-n", 40, "--draft")
    for drafter in ("ngram", "mtp"):
        never, always = (
            json.loads(run(*flags, drafter, "--accept", chance, "--json").stdout)
            for chance in (0, 1)
        )
        assert (never["tokens_per_round"], never["simulated_acceptance"]) == (1, 0)
        assert always["tokens_per_round"] > 2
        assert never["drafts_per_round"] > 0.9
        assert always["drafts_per_round"] == pytest.approx(always["tokens_per_round"] - 1, abs=2e-3)
    assert "with simulated acceptance" in run(*flags, "auto", "--accept", 0.5).stdout
