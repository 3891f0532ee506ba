"""Checkpoints pass both ways between moerun and mlx-lm, which runs on the CPU."""

import subprocess
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from test_real_weights import GRANITE, SMOLLM2, Subject, download, worst_error

CASES = Path(__file__).parents[1] / "oracle/cases"
MLX_TOKENS = 16  # mlx-lm is slow on a CPU.


def quantized(moerun, source, out, name="q4"):
    subprocess.run([moerun, "quantize", source, out, "--format", name], check=True)
    return out


def mlx_logits(folder, ids):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])


def perplexity(subject):
    logits = torch.tensor(np.array(subject.trace("reference").logits[:-1]))
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(subject.ids[1:])).exp())


def reference_logits(moerun, folder, ids, scratch):
    (scratch / "ids.txt").write_text(" ".join(map(str, ids)))
    command = [moerun, "trace", folder, "--ids", scratch / "ids.txt", "--device", "reference"]
    command += ["--width", str(len(ids)), "--logits", scratch / "logits.npy"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return np.load(scratch / "logits.npy")


def written_by_moerun(moerun, repo, scratch):
    return Subject(moerun, quantized(moerun, download(repo), scratch / "model"), scratch)


@pytest.fixture(scope="module")
def smollm2_by_moerun(moerun, tmp_path_factory):
    return written_by_moerun(moerun, SMOLLM2, tmp_path_factory.mktemp("smollm2"))


@pytest.fixture(scope="module")
def granite_by_moerun(moerun, tmp_path_factory):
    return written_by_moerun(moerun, GRANITE, tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module")
def smollm2_by_mlx(moerun, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("mlx")
    mlx_lm.convert(str(download(SMOLLM2)), str(scratch / "model"), quantize=True)
    return Subject(moerun, scratch / "model", scratch)


@pytest.mark.parametrize("name", ["smollm2_by_moerun", "granite_by_moerun", "smollm2_by_mlx"])
def test_both_give_the_same_logits(request, moerun, tmp_path, name):
    subject = request.getfixturevalue(name)
    ids = subject.ids[:MLX_TOKENS]
    ours = reference_logits(moerun, subject.folder, ids, tmp_path)
    assert worst_error(ours, mlx_logits(subject.folder, ids)) < 1e-3


def test_perplexity_is_at_most_one_percent_above_mlx(smollm2_by_moerun, smollm2_by_mlx):
    ours, by_mlx = perplexity(smollm2_by_moerun), perplexity(smollm2_by_mlx)
    print(f"perplexity {ours:.3f}, and {by_mlx:.3f} as mlx-lm quantizes")
    assert ours <= 1.01 * by_mlx


@pytest.mark.parametrize("name", ["q2g32", "q3", "q5g128", "q6", "mxfp4", "mxfp8", "nvfp4"])
def test_mlx_reads_each_format_as_we_do(moerun, tmp_path, name):
    folder = quantized(moerun, CASES / "mixtral-hf", tmp_path / "model", name)
    ids = list(range(MLX_TOKENS))
    assert (
        worst_error(reference_logits(moerun, folder, ids, tmp_path), mlx_logits(folder, ids)) < 1e-3
    )


# Some of mlx-lm's formulas differ from their makers', so here it is held against itself.
@pytest.mark.parametrize("case", sorted(CASES.glob("*-hf")), ids=lambda case: case.name)
def test_mlx_runs_each_family_that_we_write(moerun, tmp_path, case):
    ids = [int(word) for word in (case / "ids.txt").read_text().split()][:MLX_TOKENS]
    folder = quantized(moerun, case, tmp_path / "model", "q8")
    assert worst_error(mlx_logits(folder, ids), mlx_logits(case, ids)) < 0.05
