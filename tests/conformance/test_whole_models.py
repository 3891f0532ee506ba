"""Four synthetic layers of every config, at their real sizes, on the GPU against the reference."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.json"))
TOKENS = 48
MEDIAN_LIMIT = 0.03  # Rounding may change a position's experts, so the worst error has no limit.


def trace(moerun, config, folder, device, width):
    ids = folder / "ids.txt"
    ids.write_text(" ".join(map(str, np.random.default_rng(0).integers(0, 256, TOKENS))))
    logits = folder / "logits.npy"
    command = [moerun, "trace", "--synthetic", config, "--layers", "4", "--device", device]
    command += ["--ids", ids, "--width", str(width), "--logits", logits]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return np.load(logits)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_logits_match_the_reference(moerun, gpu, config, tmp_path, capsys):
    expected = trace(moerun, config, tmp_path, "reference", TOKENS)
    medians = {}
    for schedule, width in {"prefill": TOKENS, "decode": 1}.items():
        got = trace(moerun, config, tmp_path, "cuda", width)
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.isfinite(errors).all(), schedule
        medians[schedule] = np.median(errors)
        with capsys.disabled():
            print(f"\n{config.stem} {schedule}: median {medians[schedule]:.2%}", end=", ")
            print(f"worst {errors.max():.2%}", end=" ")
    assert max(medians.values()) < MEDIAN_LIMIT, medians
