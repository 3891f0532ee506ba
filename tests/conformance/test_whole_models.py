"""Four synthetic layers of every config, at their real sizes, on the GPU against the reference.

A config gets more where its first four lack one of its kinds of attention.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.json"))
SHORT = 48
LONG = 300
MEDIAN_LIMIT = 0.03  # Rounding may change a position's experts, so the worst error has no limit.
RUN_MIB = 10_000  # Of GPU memory: more than the four layers of any config need.


class Run(NamedTuple):
    tokens: int
    width: int
    tier: str = ""
    fused: str = ""


# Only steps of a few tokens are ever fused.
RUNS = [
    Run(tokens, width, tier, fused)
    for tier in ["portable", "sm80", "sm90"]
    for tokens, width, fused in [
        (LONG, LONG, "1"),
        (SHORT, SHORT, "1"),
        (SHORT, 1, "1"),
        (SHORT, 1, "0"),
    ]
]


@pytest.fixture(scope="module")
def runs_at_once(gpu):
    """A run spends most of its time starting, so several share the GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    free_mib = min(map(int, subprocess.check_output(query).split()))
    return max(1, free_mib // RUN_MIB // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def reference_tokens(config):
    """The reference is too slow for all of a wide model's long prefill, and checks its start."""
    fields = json.loads(config.read_text())
    return SHORT if fields.get("text_config", fields)["hidden_size"] > 2048 else LONG


def model_flags(config):
    layers = {"gemma-4": 6, "nemotron-3-nano": 6, "nemotron-3-super": 8}
    count = next((n for start, n in layers.items() if config.name.startswith(start)), 4)
    return ["--synthetic", config, "--layers", str(count)]


def trace(moerun, config, folder, device, run):
    stem = folder / "-".join(map(str, [device, *run]))
    ids, logits = stem.with_suffix(".txt"), stem.with_suffix(".npy")
    ids.write_text(
        " ".join(map(str, np.random.default_rng(0).integers(0, 256, LONG)[: run.tokens]))
    )
    command = [moerun, "trace", *model_flags(config), "--device", device]
    command += ["--ids", ids, "--width", str(run.width), "--logits", logits]
    variables = {"MOERUN_KERNEL_TIER": run.tier, "MOERUN_FUSED_MOE": run.fused}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
    values = np.load(logits)
    logits.unlink()  # Together they would fill gigabytes.
    return values


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_logits_match_the_reference(moerun, runs_at_once, config, tmp_path, capsys):
    tokens = reference_tokens(config)
    with ThreadPoolExecutor(runs_at_once) as pool:
        results = pool.map(lambda run: trace(moerun, config, tmp_path, "cuda", run), RUNS)
        expected = trace(moerun, config, tmp_path, "reference", Run(tokens, tokens))
    medians = {}
    for run, got in zip(RUNS, results, strict=True):
        assert len(got) == run.tokens, run
        assert np.isfinite(got).all(), run
        rows = min(run.tokens, tokens)
        misses = np.linalg.norm(got[:rows] - expected[:rows], axis=1)
        errors = misses / np.linalg.norm(expected[:rows], axis=1)
        medians[run] = np.median(errors)
        with capsys.disabled():
            print(f"\n{config.stem} {run}: median {medians[run]:.2%}", end=", ")
            print(f"worst {errors.max():.2%}", end=" ")
    assert max(medians.values()) < MEDIAN_LIMIT, medians
