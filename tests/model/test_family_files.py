"""The newer families' checkpoints, in the forms that the oracle's cases of them lack."""

import json
import subprocess

import numpy as np
import pytest

WITH_MLX = ["qwen3_5", "qwen3_next", "granite", "qwen3_vl_moe", "glm4_moe", "minimax_m2", "gemma4"]
WITH_MLX += ["nemotron_h", "nemotron_h_latent"]


def logits(moerun, case, model, out, *flags):
    command = [moerun, "trace", model, "--ids", case / "ids.txt", "--device", "reference"]
    subprocess.run([*command, "--logits", out, *flags], check=True, stdout=subprocess.DEVNULL)
    return np.load(out)


def tensor_shapes(folder):
    with open(folder / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}


@pytest.mark.parametrize("name", [*WITH_MLX, "gemma4_dense", "qwen4_exp", "qwen4_moe", "qwen4"])
def test_a_quantized_folder_gives_the_logits_of_quantizing_on_load(
    moerun, family_cases, tmp_path, name
):
    case, folder, out = family_cases / f"{name}-hf", tmp_path / "q4m", tmp_path / "logits.npy"
    subprocess.run([moerun, "quantize", case, folder], check=True)
    expected = logits(moerun, case, case, out, "--quantize", "q4m")
    assert np.array_equal(logits(moerun, case, folder, out), expected)


@pytest.mark.parametrize("name", WITH_MLX)
def test_a_quantized_folder_has_the_tensors_that_mlx_writes(moerun, family_cases, tmp_path, name):
    command = [moerun, "quantize", family_cases / f"{name}-hf", tmp_path / "q4", "--format", "q4"]
    subprocess.run(command, check=True)
    ours, by_mlx = tensor_shapes(tmp_path / "q4"), tensor_shapes(family_cases / f"{name}-mlx")
    # The widths of packed rows depend on the bits that each chose.
    assert {key: shape[:-1] for key, shape in ours.items()} == {
        key: shape[:-1] for key, shape in by_mlx.items()
    }
