"""Makers' quantized checkpoints, in the forms that the oracle's cases of them lack."""

import json
import subprocess

import numpy as np
import pytest
from model_folder import Tensor

MODULE = "model.layers.0.self_attn.o_proj"
E4M3 = np.array([(8 * (c > 7) + c % 8) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])


@pytest.fixture
def case(copy_of, file_cases):
    return lambda name, copy="model": copy_of(file_cases / name, copy)


@pytest.fixture
def refused(moerun):
    def refused(model, *parts, command=("inspect",)):
        command = [moerun, command[0], model.path, *command[1:]]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert [part for part in parts if part not in result.stderr] == [], result.stderr

    return refused


def tensor_of(dtype, array):
    return Tensor(dtype, list(array.shape), array.tobytes())


def configure(model, **fields):
    declared = json.loads(model.config_file.read_text())["quantization_config"]
    model.configure(quantization_config=declared | fields)


@pytest.mark.parametrize("block", [(128, 128), (96, 96), (100, 64), (1, 32), (259, 256)])
def test_fp8_blocks_may_be_partial(case, logits, block):
    model, plain = case("qwen3_moe-fp8_block"), case("qwen3_moe-fp8_block", "plain")
    rng = np.random.default_rng(0)
    codes, signs = rng.integers(0, 127, (259, 256)), rng.integers(0, 2, (259, 256))
    scales = rng.uniform(1e-4, 1e-3, (-(-259 // block[0]), -(-256 // block[1]))).astype("<f4")
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[:259, :256]
    model.tensors["lm_head.weight"] = tensor_of("F8_E4M3", (codes + 128 * signs).astype("u1"))
    model.save_last("lm_head.weight_scale_inv", tensor_of("F32", scales))
    configure(model, weight_block_size=block)
    values = (E4M3[codes] * (1 - 2 * signs)).astype("<f4") * spread
    plain.save_last("lm_head.weight", tensor_of("F32", values))
    assert np.array_equal(logits(model.path), logits(plain.path))


def test_fp8_experts_that_transformers_merged(case, logits):
    model = case("qwen3_moe-fp8_block")
    expected = logits(model.path)
    module = "model.layers.0.mlp.experts"
    for merged, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
        for ending in ("", "_scale_inv"):
            names = [f"{module}.{e}.{part}_proj.weight{ending}" for e in range(3) for part in parts]
            pieces = [model.tensors.pop(name) for name in names]
            shape = [3, len(parts) * pieces[0].shape[0], pieces[0].shape[1]]
            data = b"".join(piece.data for piece in pieces)
            model.tensors[f"{module}.{merged}{ending}"] = Tensor(pieces[0].dtype, shape, data)
    model.save()
    assert np.array_equal(logits(model.path), expected)


def test_experts_as_a_quantizer_names_them(case, logits):
    model = case("mixtral-ct_fp8_row")
    expected = logits(model.path)
    changes = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
    for old, new in (changes | {".w2.": ".down_proj."}).items():
        model.tensors = {name.replace(old, new): t for name, t in model.tensors.items()}
    model.save()
    assert np.array_equal(logits(model.path), expected)


@pytest.mark.parametrize("name", ["qwen3_5_moe-modelopt", "mixtral-gptq"])
def test_a_format_that_only_another_file_declares(case, logits, name):
    model = case(name)
    expected = logits(model.path)
    config = json.loads(model.config_file.read_text())
    del config["quantization_config"]
    model.config_file.write_text(json.dumps(config))
    assert np.array_equal(logits(model.path), expected)


def test_what_older_gptq_tools_and_engines_add(case, logits, refused):
    model = case("mixtral-gptq")
    expected = logits(model.path)
    model.save_last(f"{MODULE}.bias", tensor_of("F16", np.zeros(256, "<f2")))
    model.save_last("model.layers.0.self_attn.k_proj.k_scale")
    assert np.array_equal(logits(model.path), expected)
    model.save_last(f"{MODULE}.bias", tensor_of("F16", np.ones(256, "<f2")))
    refused(model, f"{MODULE}.bias has no place")


@pytest.mark.parametrize(
    ("name", "part"), [("mixtral-gptq", "g_idx"), ("qwen3_moe-ct_int4", "weight_g_idx")]
)
def test_permuted_columns_are_refused(case, refused, name, part):
    model = case(name)
    model.save_last(f"{MODULE}.{part}", tensor_of("I32", np.arange(256, dtype="<i4") % 2))
    refused(model, f"{MODULE}.{part} permutes the columns")


@pytest.mark.parametrize(
    ("name", "part", "shape", "cause"),
    [
        ("mixtral-gptq", "qweight", (24, 256), "neither 4 nor 8 bits"),
        ("mixtral-gptq", "qzeros", (2, 16), "qzeros has shape [2, 16]"),
        ("qwen3_moe-awq", "qweight", (32, 256), "qweight has shape [32, 256]"),
        ("qwen3_moe-fp8_block", "weight_scale_inv", (3, 2), "no set of blocks"),
        ("qwen3_moe-fp8_block", "weight_scale_inv", (0, 0), "no set of blocks"),
        ("qwen3_moe-fp8_block", "weight_scale_inv", (256, 16), "multiples of 32"),
        ("qwen3_moe-ct_nvfp4", "weight_global_scale", (2,), "weight_global_scale has shape"),
    ],
)
def test_a_tensor_of_another_shape(case, refused, name, part, shape, cause):
    model = case(name)
    dtype = model.tensors[f"{MODULE}.{part}"].dtype
    model.save_last(f"{MODULE}.{part}", tensor_of(dtype, np.ones(shape, "<i4")))
    refused(model, cause)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("qwen3_moe-awq", "version", "gemv"),
        ("mixtral-gptq", "checkpoint_format", "marlin"),
        ("qwen3_moe-fp8_block", "weight_block_size", [128]),
        ("qwen3_moe-ct_int4", "transform_config", {"config_groups": {}}),
    ],
)
def test_a_layout_that_is_not_read(case, refused, name, field, value):
    model = case(name)
    configure(model, **{field: value})
    refused(model, f"quantization_config.{field} is")


def test_they_are_not_written_in_mlxs_layout(case, refused, tmp_path):
    refused(
        case("qwen3_moe-awq"),
        "quantized already, in int4g128",
        command=["quantize", tmp_path / "o"],
    )
