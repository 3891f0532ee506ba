import subprocess

import numpy as np
import pytest
from model_folder import ModelFolder


@pytest.fixture
def logits(moerun, tmp_path):
    def logits(model, *flags, device="reference"):
        (tmp_path / "ids.txt").write_text("5 200 17 93 258 0 41 41")
        command = [moerun, "trace", model, "--ids", "ids.txt", "--device", device, *flags]
        command += ["--width", "8", "--logits", "logits.npy"]
        subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL, check=True)
        return np.load(tmp_path / "logits.npy")

    return logits


@pytest.fixture
def copy_of(tmp_path):
    return lambda case, name="model": ModelFolder(case, tmp_path / name)
