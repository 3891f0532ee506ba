"""The reference against transformers, on the families and options that the oracle lacks."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

VARIANTS = Path(__file__).with_name("variants")


def assert_matches(moerun, model, scratch):
    command = [moerun, "trace", model, "--device", "reference", "--ids", model / "ids.txt"]
    command += ["--prefill", "10", "--width", "1", "--logits", scratch / "got.npy"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    expected = np.load(model / "logits.npy")
    misses = np.linalg.norm(np.load(scratch / "got.npy") - expected, axis=1)
    assert (misses / np.linalg.norm(expected, axis=1)).max() < 5e-5


@pytest.mark.parametrize("name", sorted(path.name for path in VARIANTS.iterdir()))
def test_logits(moerun, tmp_path, name):
    assert_matches(moerun, VARIANTS / name, tmp_path)


def test_dense_granite_as_mlx_lays_it_out(moerun, tmp_path):
    model = Path(shutil.copytree(VARIANTS / "granite-dense-mamba", tmp_path / "model"))
    tensors = {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if "shared_mlp.input_linear" in name:
            for projection, half in zip(("gate", "up"), np.split(tensor, 2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", f"mlp.{projection}_proj")] = half
        elif name.endswith("conv1d.weight"):
            tensors[name] = tensor.reshape(len(tensor), -1, 1)
        else:
            tensors[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = tensor
    save_file(tensors, model / "model.safetensors")
    assert_matches(moerun, model, tmp_path)
