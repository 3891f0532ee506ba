"""`inspect`, mostly at the shapes of real models."""

import re
import shutil

import pytest
from commands import CPU, FLOAT_CASE, REFERENCE, ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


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


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a driver")
def test_a_missing_driver_is_not_called_an_old_one(run):
    said = run("inspect", FLOAT_CASE, "--device", "cuda", status=1).stderr
    assert re.search("has no driver for one|was built without CUDA|has no cuda backend", said)


def test_kernels_that_do_not_load_are_refused_with_cuda_s_reason(run, gpu):
    no_code = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    said = run("inspect", FLOAT_CASE, "--device", "cuda", status=1, env=no_code).stderr
    assert re.search(r"do not load on .* \(.*(PTX|kernel image).*\): .*ARCHITECTURES=\d+", said)


def test_a_q8_cache_takes_just_over_half(run):
    flags = ("--synthetic", ROOT / "configs/qwen3-30b-a3b.json", *CPU, "--context", "32k")
    assert "3.22 GB of cache" in run("inspect", *flags).stdout
    assert "1.71 GB of cache" in run("inspect", *flags, "--cache-type", "q8").stdout


def test_plans_for_cards_that_the_machine_lacks(run):
    def inspect(*flags):
        config = ROOT / "configs/qwen3-30b-a3b.json"
        return run("inspect", "--synthetic", config, *flags, env=NO_GPU).stdout

    text = inspect("--gpu-memory", "12GB", "--context", "16k")
    assert re.search(r"device +cuda: a card of 12.00 GB", text)
    assert re.search(
        r"serve +.* a context of 16384, and at least \d\d% of .* GB of experts and up to", text
    )
    text = inspect("--gpu-memory", "16GB", "--device", "cuda:0,cuda:1", "--cache-type", "q8")
    assert re.search(r"all 16.31 GB of experts on the cards", text)
    assert re.search(r"in q8\n +card 0 +layers 0-23 .*\n +card 1 +layers 24-47 ", text)
    assert "so it does not fit" in inspect("--gpu-memory", "1GB")


def test_auto_takes_an_mtp_head_only_where_it_gains(run):
    def has_head(*flags):
        config = ROOT / "configs/qwen3.5-35b-a3b.json"
        return "MTP head" in run("inspect", "--synthetic", config, *flags, env=NO_GPU).stdout

    assert has_head("--gpu-memory", "32GB")
    assert not has_head("--gpu-memory", "32GB", "--draft", "ngram")
    assert not has_head("--gpu-memory", "10GB")
    assert has_head("--gpu-memory", "10GB", "--draft", "mtp")
