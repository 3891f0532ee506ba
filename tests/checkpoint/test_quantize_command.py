"""`moerun quantize`, on the oracle's tiny checkpoints."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess

import numpy as np
import pytest
from model_folder import CASES, read_tensors
from safetensors.numpy import save_file

FLOAT_CASES = sorted(CASES.glob("*-hf"))
MIXTRAL = CASES / "mixtral-hf"


@pytest.fixture
def quantize(moerun, tmp_path):
    def quantize(model, out="out", name="q4", status=0, **options):
        command = [moerun, "quantize", model, out, "--format", name]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        return result.stderr

    return quantize


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}


def edited(model, name, first_bytes):
    """The folder, after a tensor has come to start with other bytes."""
    model.tensors[name].data = first_bytes + model.tensors[name].data[len(first_bytes) :]
    model.save()
    return model.path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("case", FLOAT_CASES, ids=lambda case: case.name)
def test_each_family_gives_the_logits_of_quantizing_on_load(quantize, logits, tmp_path, case):
    quantize(case)
    assert np.array_equal(logits("out"), logits(case, "--quantize", "q4"))
    ours, by_mlx = layout(tmp_path / "out"), layout(CASES / case.name.replace("-hf", "-mlx"))
    assert ours.keys() == by_mlx.keys()
    for name, (dtype, shape) in by_mlx.items():
        # mlx-lm narrows some families' routers, and keeps LFM2's expert_bias wide.
        if not name.endswith((".gate.weight", ".router.weight", ".expert_bias")):
            assert ours[name] == (dtype, shape), name


@pytest.mark.parametrize("name", ["q2", "q3g32", "q5", "q6g128", "q8", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_each_format_gives_the_logits_of_quantizing_on_load(quantize, logits, family, name):
    case = CASES / f"{family}-hf"
    messages = quantize(case, name=name)
    assert np.array_equal(logits("out"), logits(case, "--quantize", name))
    assert ("2 modules will stay as floats" in messages) == (
        (family, name) == ("mixtral", "q6g128")
    )


@pytest.mark.parametrize("case", FLOAT_CASES, ids=lambda case: case.name)
def test_the_default_gives_all_but_feed_forwards_more_bits(moerun, logits, tmp_path, case):
    subprocess.run([moerun, "quantize", case, tmp_path / "out"], check=True)
    assert np.array_equal(logits("out"), logits(case, "--quantize", "q4m"))
    block = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    for name in [name for name in layout(tmp_path / "out") if name.endswith(".scales")]:
        module = name.removesuffix(".scales")
        is_feed_forward = module.endswith(("gate_proj", "up_proj", "down_proj", "put_linear"))
        is_router = module.endswith(("gate", "router", "router.layer"))
        assert block.get(module, block)["bits"] == (4 if is_feed_forward else 8 if is_router else 6)


@pytest.mark.parametrize(("name", "warns"), [("q2", True), ("q3g32", True), ("q4", False)])
def test_few_bits_come_with_a_warning(moerun, quantize, name, warns):
    assert ("perplexity" in quantize(MIXTRAL, name=name)) == warns
    command = [moerun, "generate", MIXTRAL, "--quantize", name, "-p", "Hi", "-n", "1"]
    assert (b"perplexity" in subprocess.run(command, capture_output=True).stderr) == warns


def test_a_gain_that_bf16_cannot_hold_is_not_rounded(quantize, logits, copy_of):
    tiny = struct.pack("<f", 2**-9)[2:]
    norm = "model.language_model.norm.weight"  # Stored less 1.
    model = edited(copy_of("qwen3_5_moe-hf"), norm, tiny)
    quantize(model)
    assert np.array_equal(logits("out"), logits(model, "--quantize", "q4"))


def test_text_files_are_copied_and_not_linked(quantize, tmp_path):
    model = tmp_path / "model"
    (model / "additional_chat_templates").mkdir(parents=True)
    for path in MIXTRAL.iterdir():
        (model / path.name).symlink_to(path)
    written = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    for name in written:
        (model / name).write_bytes("{{ 'é' }}\r\n".encode())
    messages = quantize(model, "new/é q4/")
    out = tmp_path / "new/é q4"
    for name in ["tokenizer.json", "tokenizer_config.json", *written]:
        assert not (out / name).is_symlink()
        assert (out / name).read_bytes() == (model / name).read_bytes()
    config = json.loads((out / "config.json").read_text())
    router = config["quantization"]["model.layers.1.block_sparse_moe.gate"]
    assert router == {"group_size": 64, "bits": 8, "mode": "affine"}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(layout(out), "model.safetensors")
    assert "%" in messages


@pytest.mark.parametrize("out", ["model", "model/", ".", "empty", "file", "file/", "link"])
def test_nothing_is_overwritten(quantize, tmp_path, out):
    shutil.copytree(MIXTRAL, tmp_path / "model")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = contents(tmp_path)
    assert "exists already" in quantize("model", out, status=1)
    assert contents(tmp_path) == before


def test_a_quantized_model_is_refused(quantize, tmp_path):
    assert "nothing to quantize" in quantize(CASES / "mixtral-mlx", status=1)
    assert not contents(tmp_path)


def test_a_failed_write_leaves_nothing(quantize, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "model.safetensors: File too large" in quantize(
        MIXTRAL, status=1, preexec_fn=limit_files
    )
    assert not contents(tmp_path)


def test_a_weight_that_is_no_number_leaves_nothing(quantize, copy_of, tmp_path):
    model = edited(copy_of(MIXTRAL.name), "lm_head.weight", b"\xc0\x7f")
    assert "lm_head" in quantize(model, status=1)
    assert list(tmp_path.iterdir()) == [model]


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """Takes long enough to be stopped while it is written."""
    folder = tmp_path_factory.mktemp("slow")
    config = json.loads((CASES / "llama-hf/config.json").read_text()) | {"vocab_size": 300_000}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {name: shape for name, (_, shape) in layout(CASES / "llama-hf").items()}
    shapes["model.embed_tokens.weight"][0] = config["vocab_size"]
    ramp = np.arange(1024, dtype=np.float16)
    tensors = {name: np.resize(ramp, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("number", "left"),
    [(signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGKILL, ["out.partial-1"])],
)
def test_a_stopped_run_leaves_no_output(moerun, quantize, slow_model, tmp_path, number, left):
    command = [moerun, "quantize", slow_model, "out"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "0%" in line)
        process.send_signal(number)
        process.communicate()
    assert process.returncode != 0
    assert [path.name for path in tmp_path.iterdir()] == left
    assert not list(tmp_path.rglob("config.json"))
    quantize(MIXTRAL)


def test_a_source_that_is_cut_meanwhile_leaves_no_output(moerun, slow_model, tmp_path):
    model = shutil.copytree(slow_model, tmp_path / "model")
    command = [moerun, "quantize", model, "out"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "0%" in line)
        os.truncate(model / "model.safetensors", 1000)
        assert f"{model}/model.safetensors was cut" in process.stderr.read()
    assert process.returncode == 1
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("closed", ["2>&-", ">&-", "<&- >&- 2>&-"])
def test_closed_streams_spoil_no_file(moerun, quantize, logits, tmp_path, closed):
    def run(*command):
        subprocess.run(["sh", "-c", f'"$@" {closed}', "sh", *command], cwd=tmp_path, check=True)

    quantize(MIXTRAL)
    run(moerun, "quantize", MIXTRAL, "quiet", "--format", "q4")
    for file in (tmp_path / "out").iterdir():
        assert (tmp_path / "quiet" / file.name).read_bytes() == file.read_bytes()
    expected = logits("out")
    flags = ["--ids", "ids.txt", "--device", "reference", "--width", "8", "--logits", "x.npy"]
    run(moerun, "trace", "out", *flags)
    assert np.array_equal(np.load(tmp_path / "x.npy"), expected)
