"""What the commands say of a model that is damaged, or does not fit."""

import json
import os
import re

import numpy as np
import pytest
import scripted_model
from commands import (
    CPU,
    REFERENCE,
    ROOT,
    edit_json,
    rows_of,
)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("models") / "damaged", is_damaged=True)


@pytest.fixture
def error(run, model):
    return lambda: run("generate", model, *REFERENCE, "-p", "Hi", "-n", 2, status=1).stderr


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(model, error, name):
    (model / name).unlink()
    assert name in error()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_cut_file_is_named(model, error, name):
    os.truncate(model / name, (model / name).stat().st_size // 2)
    assert name in error()


def test_a_config_that_contradicts_the_weights_names_the_tensor(model, error):
    edit_json(model / "config.json", vocab_size=300)
    assert re.search("embed_tokens|lm_head", error())


def test_a_tokenizer_of_another_model_is_named(model, error):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["H"] = 300
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "tokenizer.json" in error()


@pytest.mark.parametrize("device", [REFERENCE, CPU])
@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("generate -p #h", ""),
        ("generate -p e --temperature 1 --top-k 1", "tick tock \n"),
        ("chat", f"{scripted_model.HELLO}\n"),
        ("bench -p 2000 -n 0 --json", ""),
        ("bench -p 0 -n 2 --depth 2000 --json", ""),
    ],
)
def test_logits_that_are_not_finite_are_never_sampled(run, damaged, device, line, shown):
    result = run(*line.split(), damaged, *device, status=1, typed=b"h\n#h\nh\n")
    assert result.stdout == shown
    assert "moerun: the logits are not finite" in result.stderr


def test_a_trace_keeps_the_rows_that_are_finite(run, write, damaged, tmp_path):
    flags = ("--text", write("text", "abc\nab#de\nabc"), "--batch", 2, "--logits", "out.npy")
    result = run("trace", damaged, *CPU, *flags, status=1)
    assert "not finite, first in chunk 1 at position 2" in result.stderr
    assert [row[:2] for row in rows_of(result.stdout)] == [[c, p] for c in "012" for p in "01"]
    finite = np.isfinite(np.load(tmp_path / "out.npy")).all(axis=1)
    assert finite.tolist() == [True] * 5 + [False] * 3 + [True] * 3


def test_a_model_that_does_not_fit_is_refused(run):
    config = ROOT / "configs/mixtral-8x7b.json"
    flags = ("--synthetic", config, *CPU, "--streams", 4096, "--depth", 30000)
    message = run("bench", *flags, status=1).stderr
    assert re.search(r"needs [\d.]+ GB.* free\. Try ", message) and "loading" not in message


@pytest.mark.parametrize(
    ("fields", "flags", "advice"),
    [
        ({"intermediate_size": 1 << 22, "num_local_experts": 1 << 14}, (), "a smaller model"),
        ({}, ("--depth", 1 << 29, "--streams", 1), "a shorter context"),
        ({}, ("--depth", 1 << 28, "--streams", 2), "fewer sequences at once"),
    ],
)
def test_the_advice_fits_the_cause(run, write, fields, flags, advice):
    config = json.loads((ROOT / "configs/mixtral-8x7b.json").read_text())
    config |= {"intermediate_size": 64, "num_hidden_layers": 8, **fields}
    model = ("--synthetic", write("c.json", json.dumps(config)), *CPU, "--context", 1 << 30)
    assert run("bench", *model, *flags, status=1).stderr.endswith(f" {advice}\n")
