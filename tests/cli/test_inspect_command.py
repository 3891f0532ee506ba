"""`inspect`, mostly at the shapes of real models."""

import re

import pytest
from commands import CPU, FLOAT_CASE, REFERENCE, ROOT


def test_shows_shapes_formats_memory_and_kernels(run):
    flags = ("--synthetic", ROOT / "configs/gpt-oss-120b.json", *CPU, "--context", 4096)
    text = run("inspect", *flags).stdout
    assert re.search(r"gate +128 x 2880 x 2880 +mxfp4", text)
    assert re.search(r"context +4096;", text)
    assert re.search(r"memory +6\d\.\d+ GB", text)
    assert re.search(r"1 token: +fused .*\n.*\n +512 tokens: +grouped ", text)
    text = run("inspect", *flags, "--layers", 2, env={"MOERUN_FUSED_MOE": "0"}).stdout
    assert "layers 0-1: 128 experts" in text
    assert re.search(r"1 token: +gather +MOERUN_FUSED_MOE=0", text)


@pytest.mark.parametrize(
    ("config", "facts"),
    [
        ("granite-4.0-h-tiny", ["Mamba-2, 48 heads", "no RoPE", "shared expert of width 1024"]),
        ("qwen3.5-35b-a3b", ["gated delta rule", "a gated output", "its weight  1 x 2048"]),
        ("lfm2-8b-a1b", ["short convolution", "normalized sigmoids, chosen with a bias"]),
        ("phi-3.5-moe", ["LayerNorm", "sparsemixer"]),
        ("llama-4-scout-17b-16e", ["segments of 8192", "a sigmoid on the input"]),
    ],
)
def test_shows_what_sets_a_family_apart(run, config, facts):
    text = run("inspect", "--synthetic", ROOT / f"configs/{config}.json", *REFERENCE).stdout
    assert [fact for fact in facts if fact not in text] == []


def test_shows_the_format_after_quantizing(run):
    assert "q8" not in run("inspect", FLOAT_CASE, *CPU).stdout
    assert re.search("query .* q8", run("inspect", FLOAT_CASE, *CPU, "--quantize", "q8").stdout)
