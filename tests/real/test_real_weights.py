"""Checks on real checkpoints. They download 4 GB, and need torch and about 10 GB of memory."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512
PROSE = Path(__file__).with_name("prose.txt")
CONVERTER = Path(__file__).parents[2] / "tools/dense_to_mixtral.py"


@dataclass
class Trace:
    table: Path
    logits: np.ndarray


@dataclass
class Subject:
    """A checkpoint, and the first tokens of the prose in its vocabulary."""

    moerun: Path
    folder: Path
    scratch: Path

    def __post_init__(self):
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.ids = tokenizer.encode(PROSE.read_text(), add_special_tokens=False)[:TOKENS]
        assert len(self.ids) == TOKENS
        (self.scratch / "ids.txt").write_text(" ".join(map(str, self.ids)))
        self.traces = {}

    def trace(self, device, width=TOKENS, quantize=None):
        name = f"{device}-{width}-{quantize}"
        if name not in self.traces:
            table, logits = self.scratch / f"{name}.tsv", self.scratch / f"{name}.npy"
            command = [self.moerun, "trace", self.folder, "--ids", self.scratch / "ids.txt"]
            command += ["--device", device, "--width", str(width), "--logits", logits]
            command += ["--quantize", quantize] if quantize else []
            with table.open("w") as out:
                subprocess.run(command, stdout=out, check=True)
            self.traces[name] = Trace(table, np.load(logits, mmap_mode="r"))
        return self.traces[name]

    def transformers_logits(self):
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        with torch.inference_mode():
            return model(torch.tensor([self.ids])).logits[0].numpy()


def download(repo):
    return Path(snapshot_download(repo, allow_patterns=["*.json", "model*.safetensors"]))


def converted(dense, scratch, *flags):
    subprocess.run([sys.executable, CONVERTER, dense.folder, scratch / "model", *flags], check=True)
    return Subject(dense.moerun, scratch / "model", scratch)


def worst_error(got, expected):
    worst = (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    print(f"worst error {worst:.1e}, largest difference {np.abs(got - expected).max():.1e}")
    return worst


def divergence(got, expected):
    """The mean Kullback-Leibler divergence of the predictions, in nats."""
    p, q = (torch.tensor(np.array(logits)).log_softmax(-1) for logits in (expected, got))
    return float((p.exp() * (p - q)).sum(-1).mean())


def compared_divergence(moerun, files):
    """The same, from `moerun compare` on two files of logits."""
    report = subprocess.check_output([moerun, "compare", *files], text=True)
    print(report)
    return float(dict(line.split(": ") for line in report.splitlines())["kl"])


@pytest.fixture(scope="module")
def granite(moerun, tmp_path_factory):
    return Subject(moerun, download(GRANITE), tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module")
def granite_4(moerun, tmp_path_factory):
    return Subject(moerun, download(GRANITE_4), tmp_path_factory.mktemp("granite-4"))


@pytest.fixture(scope="module")
def smollm2(moerun, tmp_path_factory):
    return Subject(moerun, download(SMOLLM2), tmp_path_factory.mktemp("smollm2"))


@pytest.fixture(scope="module")
def smollm2_moe_q4(smollm2, tmp_path_factory):
    return converted(smollm2, tmp_path_factory.mktemp("moe-q4"), "--q4")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("name", ["granite", "granite_4", "smollm2"])
def test_reference_agrees_with_transformers(request, name):
    subject = request.getfixturevalue(name)
    assert worst_error(subject.trace("reference").logits, subject.transformers_logits()) < 1e-3


@pytest.mark.parametrize("width", [TOKENS, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    ("name", "quantize"), [("granite", None), ("granite", "q4"), ("smollm2_moe_q4", None)]
)
def test_no_decided_mismatch(request, moerun, device, name, quantize, width):
    subject = request.getfixturevalue(name)
    expected = subject.trace("reference", quantize=quantize)
    got = subject.trace(device, width, quantize)
    assert subprocess.run([moerun, "compare", expected.table, got.table]).returncode == 0


def test_converted_smollm2_computes_the_same_function(smollm2, tmp_path):
    mixtral = converted(smollm2, tmp_path)
    expected = smollm2.trace("reference").logits
    assert worst_error(mixtral.trace("reference").logits, expected) < 1e-3
    assert worst_error(mixtral.transformers_logits(), expected) < 1e-3


def test_converted_smollm2_answers(moerun, smollm2_moe_q4, device):
    command = [moerun, "generate", smollm2_moe_q4.folder, "--device", device, "--temperature", "0"]
    command += ["-n", "32", "-p", "What is the capital of France?"]
    assert "Paris" in subprocess.check_output(command, text=True)


def test_quantizing_on_load_loses_no_more_than_mlx(smollm2, smollm2_moe_q4):
    exact = smollm2.trace("reference").logits
    ours = divergence(smollm2.trace("reference", quantize="q4").logits, exact)
    by_mlx_rule = divergence(smollm2_moe_q4.trace("reference").logits, exact)
    print(f"divergence {ours:.4f}, and {by_mlx_rule:.4f} by MLX's rule")
    assert ours <= by_mlx_rule


def test_a_q8_cache_keeps_granite_close_to_bf16(moerun, granite, device, tmp_path):
    licence = Path(__file__).parents[2] / "LICENSE"
    text = "".join(file.read_text() for file in (PROSE, licence, CONVERTER))
    ids = AutoTokenizer.from_pretrained(granite.folder).encode(text)[:4000]
    (tmp_path / "ids.txt").write_text(" ".join(map(str, ids)))
    command = [moerun, "trace", granite.folder, "--ids", tmp_path / "ids.txt", "--device", device]
    files = [tmp_path / "bf16.npy", tmp_path / "q8.npy"]
    for file in files:
        flags = ["--width", "512", "--cache-type", file.stem, "--logits", file]
        subprocess.run([*command, *flags], stdout=subprocess.DEVNULL, check=True)
    assert compared_divergence(moerun, files) < (0.0045 if device == "cpu" else 0.005)


def test_q4m_keeps_granite_close_to_its_floats(moerun, tmp_path):
    floats, quantized, text = download(GRANITE), tmp_path / "q4m", tmp_path / "text.txt"
    subprocess.run([moerun, "quantize", floats, quantized], check=True)
    assert (quantized / "model.safetensors").stat().st_size <= 800e6
    text.write_text(PROSE.read_text() + CONVERTER.read_text())
    files = [tmp_path / "floats.npy", tmp_path / "q4m.npy"]
    for model, file in zip([floats, quantized], files, strict=True):
        command = [moerun, "trace", model, "--text", text, "--device", "cpu", "--width", "512"]
        subprocess.run([*command, "--logits", file], stdout=subprocess.DEVNULL, check=True)
    assert compared_divergence(moerun, files) <= 0.06
