"""tools/dense_to_mixtral.py, on the oracle's llama cases."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests/oracle/cases"
DENSE = CASES / "llama-hf"


def convert(*arguments):
    command = [sys.executable, ROOT / "tools/dense_to_mixtral.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def errors(moerun, model, case):
    logits = model / "logits.npy"
    command = [moerun, "trace", model, "--device", "reference", "--ids", case / "ids.txt"]
    subprocess.run([*command, "--width", "80", "--logits", logits], check=True, capture_output=True)
    expected = np.load(case / "logits.npy")
    return np.linalg.norm(np.load(logits) - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_the_mixtral_computes_the_same_function(moerun, tmp_path):
    assert convert(DENSE, tmp_path).returncode == 0
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["intermediate_size"]) == ("mixtral", 32)
    assert (tmp_path / "tokenizer.json").read_bytes() == (DENSE / "tokenizer.json").read_bytes()
    assert errors(moerun, tmp_path, DENSE).max() < 5e-5


def test_four_bits_give_the_bytes_that_mlx_wrote(moerun, tmp_path):
    assert convert(DENSE, tmp_path, "--q4").returncode == 0
    ours, by_mlx = (
        dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
        for folder in (tmp_path, CASES / "llama-mlx")
    )
    for part in ("weight", "scales", "biases"):
        stack = ours[f"model.layers.1.block_sparse_moe.switch_mlp.up_proj.{part}"]
        assert stack["data"] == by_mlx[f"model.layers.1.mlp.up_proj.{part}"]["data"]
    assert np.isfinite(errors(moerun, tmp_path, DENSE)).all()


@pytest.mark.parametrize(
    ("case", "message"), [("mixtral-hf", "not describe a llama"), ("llama-mlx", "only BF16")]
)
def test_other_models_are_refused(tmp_path, case, message):
    result = convert(CASES / case, tmp_path / "out")
    assert result.returncode == 1
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "is not empty" in convert(DENSE, tmp_path).stderr
    assert (tmp_path / "config.json").read_text() == "mine"
