"""Draft heads in every kind of file, against the logits that make_draft_logits.py wrote."""

import json
import re
import subprocess

import numpy as np
import pytest
from draft_heads import EXPECTED, HEADS, POSITIONS, with_head
from model_folder import CASES, ModelFolder, split_file


@pytest.fixture
def headed(family_cases, tmp_path):
    return lambda family: with_head(family, family_cases, tmp_path / family)


@pytest.fixture
def trace(moerun, tmp_path):
    def trace(model, ids, *flags, device="reference"):
        command = [moerun, "trace", model, "--ids", ids, "--device", device, *flags]
        command += ["--draft-logits", "drafts.npy"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return trace


@pytest.fixture
def drafts(trace, tmp_path):
    """[tokens, 2 drafts, vocabulary]"""

    def drafts(*arguments, **device):
        result = trace(*arguments, **device)
        assert result.returncode == 0, result.stderr
        logits = np.load(tmp_path / "drafts.npy")
        return logits.reshape(-1, 2, logits.shape[1])

    return drafts


def errors(got, expected):
    return np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("device", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("family", HEADS)
def test_logits_are_pytorchs(request, headed, drafts, family, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    path = headed(family).path
    limits = json.loads((path / "limits.json").read_text())["short"][device.replace("cuda", "gpu")]
    for prefill in (0, 40):
        kept = np.array(POSITIONS) >= prefill
        got = drafts(path, path / "ids.txt", "--prefill", str(prefill), device=device)
        error = errors(got[POSITIONS][kept], np.load(EXPECTED)[family][kept])
        # The ids keep the model's routers from ties, but not the head's.
        assert (error.max() if device == "reference" else np.median(error)) < limits["worst"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "glm4_moe", "nemotron_h"])
def test_quantize_keeps_the_head(moerun, headed, drafts, tmp_path, family):
    path, out = headed(family).path, tmp_path / "out"
    subprocess.run([moerun, "quantize", path, out, "--format", "q8"], check=True)
    flags = path / "ids.txt", "--prefill", "70"
    assert np.array_equal(drafts(out, *flags), drafts(path, *flags, "--quantize", "q8"))
    # mlx-lm would add 1 to every norm again.
    for file in out.glob("model*.safetensors"):
        assert not [name for name in split_file(file.read_bytes())[0] if "mtp" in name]


def test_a_head_under_the_text_models_name(headed, drafts):
    model = headed("qwen3_5")
    flags = model.path, model.path / "ids.txt", "--prefill", "70"
    expected = drafts(*flags)
    model.tensors = {re.sub("^mtp", "model.mtp", name): t for name, t in model.tensors.items()}
    model.save()
    assert np.array_equal(drafts(*flags), expected)


@pytest.mark.parametrize(
    ("family", "sources"), [("qwen3_5_moe", [1]), ("glm4_moe", [2]), ("nemotron_h", [3, 4])]
)
def test_a_head_in_gguf(file_cases, family_cases, drafts, tmp_path, family, sources):
    """This head undoes the final norm, adds nothing, and so repeats the model's last logits."""
    case = (file_cases if family == "qwen3_5_moe" else family_cases) / f"{family}-Q4_K_M"
    model = pytest.importorskip("gguf_model").GgufModel.read(case / "model.gguf")
    architecture = model.keys["general.architecture"]
    block = model.keys[f"{architecture}.block_count"]
    for name, (data, kind) in list(model.tensors.items()):
        for index, source in enumerate(sources):
            if (rest := name.removeprefix(f"blk.{source}.")) != name:
                rest = rest.replace("attn_norm", "post_attention_norm") if index else rest
                model.tensors[f"blk.{block}.{rest}"] = data, kind
    gain = model.tensors["output_norm.weight"][0]
    # Beside so large a stream, what the layers add is lost.
    join = 1e6 * np.eye(gain.size, 2 * gain.size, gain.size)
    own = {"eh_proj": join, "enorm": gain, "hnorm": 1 / gain, "shared_head_norm": gain}
    for name, values in own.items():
        model.set_floats(f"blk.{block}.nextn.{name}.weight", values)
    model.keys[f"{architecture}.block_count"] += 1
    model.keys[f"{architecture}.nextn_predict_layers"] = 1
    got = drafts(model.save(tmp_path / "model.gguf"), case / "ids.txt")
    assert errors(got[1:10, 0], np.load(case / "logits.npy")[:9]).max() < 1e-4


def test_a_head_that_lacks_a_tensor_is_left_out(moerun, headed, trace):
    model = headed("qwen3_5_moe")
    del model.tensors["mtp.norm.weight"]
    model.save()
    result = trace(model.path, model.path / "ids.txt")
    assert result.returncode == 1
    assert "no MTP head" in result.stderr and "mtp.norm.weight" in result.stderr
    command = [moerun, "generate", model.path, "--raw", "-p", "a", "-n", "2"]
    subprocess.run(command, check=True, capture_output=True)


def test_a_family_that_has_none(trace):
    result = trace(CASES / "llama-hf", CASES / "llama-hf/ids.txt")
    assert result.returncode == 1
    assert "llama-hf has no MTP head" in result.stderr


@pytest.mark.parametrize(
    ("family", "tensor", "reason"),
    [
        ("qwen4_exp", "language_model.mtp.fc_hidden.weight", "several residual streams"),
        ("minimax_m2", "model.layers.{}.eh_proj.weight", "published no weights"),
    ],
)
def test_a_head_that_is_not_read(moerun, family_cases, tmp_path, family, tensor, reason):
    model = ModelFolder(family_cases / f"{family}-hf", tmp_path / family)
    model.configure(num_mtp_modules=3)
    layers = json.loads(model.config_file.read_text()).get("num_hidden_layers")
    model.save_last(tensor.format(layers))
    command = [moerun, "generate", model.path, "--raw", "-p", "a", "-n", "2"]
    subprocess.run(command, check=True, capture_output=True)
    result = subprocess.run([*command, "--draft", "mtp"], capture_output=True, text=True)
    assert result.returncode == 1 and reason in result.stderr
