"""GGUF files give the same logits in each way that they are saved, or a message with the cause."""

import json
import os
import struct
import subprocess

import numpy as np
import pytest
from gguf_model import GgufModel, Type, gguf, random_blocks

TYPES = [
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "MXFP4",
    "NVFP4",
]
TYPES += [
    f"IQ{name}" for name in ["1_S", "1_M", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S", "4_NL", "4_XS"]
]
CASE = "qwen3_moe-Q4_K_M"
AGAIN = "Download it again"


@pytest.mark.parametrize("name", TYPES)
def test_values_equal_the_gguf_packages(moerun, tmp_path, name):
    kind = Type[name]
    blocks = random_blocks(kind, 601, 768)  # More than is unpacked at a time.
    file = GgufModel({"general.architecture": "x"}, {"w": (blocks, kind)}).save(tmp_path / "a.gguf")
    values = np.frombuffer(subprocess.check_output([moerun.with_name("gguf_values"), file]), "<f4")
    assert np.array_equal(values, gguf.dequantize(blocks, kind).flatten())


@pytest.fixture
def case(file_cases):
    return lambda name=CASE: GgufModel.read(file_cases / name / "model.gguf")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "models/model.gguf"


@pytest.fixture
def same(logits, file_cases):
    def same(path, name=CASE):
        assert np.array_equal(logits(path), logits(file_cases / name))

    return same


@pytest.fixture
def inspect(moerun):
    def inspect(path, command="inspect", *flags):
        return subprocess.run([moerun, command, path, *flags], capture_output=True, text=True)

    return inspect


@pytest.fixture
def refused(inspect):
    def refused(path, *parts):
        result = inspect(path)
        assert result.returncode == 1
        assert [part for part in parts if part not in result.stderr] == [], result.stderr

    return refused


def join(model, parts, whole):
    for first in [name for name in model.tensors if f".{parts[0]}." in name]:
        pieces = [model.tensors.pop(first.replace(parts[0], part)) for part in parts]
        rows = -1 if first.endswith("bias") else -2
        joined = np.concatenate([data for data, _ in pieces], rows)
        model.tensors[first.replace(parts[0], whole)] = joined, pieces[0][1]


class TestOrdinaryFiles:
    @pytest.mark.parametrize("small_first_shard", [False, True])
    def test_a_split_model(self, case, file, same, inspect, small_first_shard):
        first = case().save(file, split_max_tensors=10, small_first_shard=small_first_shard)
        for path in (first, max(file.parent.iterdir()), file.parent):
            same(path)
        assert inspect(first).stdout.startswith("model     model\n")

    def test_another_alignment_and_no_suffix(self, case, file, same):
        same(case().save(file.with_name("Zoë's {0} model"), alignment=4096))

    def test_version_2(self, case, file, same):
        content = case().save(file).read_bytes()
        file.write_bytes(content[:4] + b"\2" + content[5:])
        same(file)

    def test_a_folder_as_lm_studio_has_it(self, case, file, same):
        case().save(file)
        for name in ["mmproj-F16.gguf", "mtp-model.gguf", "imatrix.gguf", "._model.gguf"]:
            file.with_name(name).write_text("other")
        file.with_name("config.json").write_text("{}")
        same(file.parent)

    def test_ollamas_manifest_and_blob(self, case, tmp_path, same, inspect, refused):
        blob = case().save(tmp_path / "blobs/sha256-0123")
        manifest = tmp_path / "manifests/registry.example/library/tiny/30b"
        manifest.parent.mkdir(parents=True)
        layers = [
            {"mediaType": "application/vnd.ollama.image.template", "digest": "sha256:ff"},
            {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:0123"},
        ]
        manifest.write_text(json.dumps({"layers": layers}))
        same(blob)
        same(manifest)
        assert inspect(manifest).stdout.startswith("model     tiny:30b\n")
        blob.unlink()
        refused(manifest, "sha256-0123 is missing")

    def test_ollamas_gpt_oss(self, case, file, same):
        model = case(name := "gpt_oss-MXFP4_MOE")
        for key in (
            "rope.scaling.type",
            "rope.scaling.yarn_truncate",
            "expert_feed_forward_length",
        ):
            del model.keys[f"gpt-oss.{key}"]
        model.keys["general.architecture"] = "gptoss"
        model.rename("gpt-oss", "gptoss")
        model.rename("attn_output", "attn_out")
        model.rename("post_attention_norm", "ffn_norm")
        model.rename("attn_sinks.weight", "attn_sinks")
        same(model.save(file), name)

    def test_ollamas_qwen3_5(self, case, file, same):
        model = case(name := "qwen3_5_moe-Q4_K_M")
        model.rename("ssm_dt.bias", "ssm_dt")
        model.keys["qwen35moe.attention.head_count_kv"] = [0, 1]
        model.keys["qwen35moe.rope.dimension_sections"] = [11, 11, 10]
        for other in ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight", "mtp.fc.weight"):
            model.set_floats(other, [1, 2])
        same(model.save(file), name)

    def test_qwen3_5_with_its_inputs_joined(self, case, file, same):
        model = case(name := "qwen3_5_moe-BF16")
        join(model, ["attn_qkv", "attn_gate"], "attn_qkv_gate")
        join(model, ["ssm_beta", "ssm_alpha"], "ssm_beta_alpha")
        same(model.save(file), name)

    @pytest.mark.parametrize("name", ["mixtral-BF16", "gpt_oss-BF16", "qwen3_5_moe-BF16"])
    def test_joined_tensors(self, case, file, same, name):
        model = case(name)
        join(model, ["attn_q", "attn_k", "attn_v"], "attn_qkv")
        join(model, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps")
        same(model.save(file), name)

    def test_blocks_that_only_draft(self, case, file, same):
        model = case()
        model.keys |= {"qwen3moe.block_count": 3, "qwen3moe.nextn_predict_layers": 1}
        model.set_floats("blk.2.nextn.enorm.weight", np.ones(256))
        same(model.save(file))

    def test_nvfp4_with_a_scale_for_each_expert(self, case, file, logits):
        model, plain = case(), case()
        for name, scales in {"ffn_down_exps": [1, 2, 0.5, 4, 0.25], "attn_output": [2]}.items():
            name = f"blk.1.{name}"
            shape = gguf.dequantize(*model.tensors[f"{name}.weight"]).shape
            blocks = random_blocks(Type.NVFP4, *shape)
            factors = np.float32(scales) * 2.0**-14
            model.tensors[f"{name}.weight"] = blocks, Type.NVFP4
            model.set_floats(f"{name}.scale", factors)
            model.set_floats(f"{name}.input_scale", scales)
            values = gguf.dequantize(blocks, Type.NVFP4)
            plain.set_floats(f"{name}.weight", (values.T * factors).T.copy())
        assert np.array_equal(logits(model.save(file)), logits(plain.save(file)))

    def test_a_granites_shared_gate_and_up_may_differ(self, case, file, same):
        model = case(name := "granitemoehybrid-Q4_K_M")
        gate = "blk.0.ffn_gate_shexp.weight"
        model.set_floats(gate, gguf.dequantize(*model.tensors[gate]))
        same(model.save(file), name)

    def test_floats_are_quantized_while_loading(self, file_cases, inspect, tmp_path):
        floats = file_cases / "granitemoehybrid-BF16"
        shown = inspect(floats, "inspect", "--quantize", "q4m").stdout
        assert " q4 " in shown and " q6 " in shown and "bf16" not in shown
        assert "is GGUF, and only safetensors" in inspect(floats, "quantize", tmp_path / "o").stderr

    def test_inspect_tells_what_is_widened(self, file_cases, inspect):
        assert "widened from IQ1" in inspect(file_cases / "qwen3_moe-uneven").stdout
        assert "widened" not in inspect(file_cases / "qwen3_moe-small").stdout

    def test_no_tokenizer(self, case, file, same, inspect):
        model = case()
        model.keys = {key: value for key, value in model.keys.items() if "tokenizer" not in key}
        same(model.save(file))
        assert inspect(file, "bench", "-p", "4", "-n", "2", "--device", "reference").returncode == 0
        assert "has no tokenizer" in inspect(file, "generate", "-p", "Hi").stderr


def header(*fields, tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(fields)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(*dims, kind=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


class TestRefusals:
    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (b"", "is cut short"),
            (bytes(100), "starts with zeros"),
            (b"<!DOCTYPE html>", "is not a GGUF file"),
            (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
            (b"GGUF\1\0\0\0", "has version 1"),
            (b"GGUF\0\0\0\3", "big-endian"),
            (header(tensors=65_537), "more than 65536 tensors"),
            (header(keys=16_385), "more than 16384 keys"),
            (header(struct.pack("<Q", 2**63)), "longer than 100 MB"),
            (header(text(b"k"), struct.pack("<IIQ", 9, 0, 2**22 + 1)), "more than 4194304 items"),
            (header(text(b"k"), struct.pack("<IIQ", 9, 9, 1)), "k is a list of lists"),
            (header(text(b"k"), struct.pack("<I", 13)), "unknown type 13"),
            (header(*[text(b"k"), bytes(5)] * 2, keys=2), "repeated key, 'k'"),
            (header(text(b"general.alignment"), b"\0\0\0\0\3"), "a power of two"),
            (header(tensor(32, kind=34), tensors=1, keys=0), "tensor w has type 34 (TQ1_0)"),
            (header(tensor(32, kind=137), tensors=1, keys=0), "the unknown type 137"),
            (header(tensor(32, kind=12), tensors=1, keys=0), "not whole blocks of Q4_K"),
            (header(tensor(2**30, 2**30, 2**30), tensors=1, keys=0), "too large a shape"),
            (header(tensor(1, 1, 1, 1, 1), tensors=1, keys=0), "more than 4 dimensions"),
            (header(tensor(9), tensor(1, offset=32), tensors=2, keys=0), "overlaps another"),
            (header(tensor(1, offset=2**63), tensors=1, keys=0), "too large an offset"),
        ],
    )
    def test_a_bad_header(self, tmp_path, refused, content, cause):
        (tmp_path / "a.gguf").write_bytes(content)
        refused(tmp_path / "a.gguf", "a.gguf", cause)

    def test_a_header_of_too_many_bytes(self, tmp_path, refused):
        lists = [
            text(b"%d" % i) + struct.pack("<IIQ", 9, 8, 2**22) + bytes(2**25) for i in range(3)
        ]
        (tmp_path / "a.gguf").write_bytes(header(*lists, keys=3))
        refused(tmp_path / "a.gguf", "longer than 100 MB")
        (tmp_path / "a.gguf").unlink()

    @pytest.mark.parametrize("share", [0.0001, 0.002, 0.5, 0.9999])
    def test_a_cut_file(self, case, file, refused, share):
        os.truncate(case().save(file), int(share * file.stat().st_size))
        refused(file, f"{file} is cut short", AGAIN)

    def test_a_download_that_was_resumed_from_its_start(self, case, file, refused):
        whole = case().save(file).read_bytes()
        file.write_bytes(whole[:100_000] + whole)
        refused(file, "is too long", AGAIN)

    @pytest.mark.parametrize(("start", "end"), [(0.25, 0.75), (0.5, 1)])
    def test_a_download_that_left_zeros(self, case, file, refused, start, end):
        content = bytearray(case().save(file).read_bytes())
        first, last = int(start * len(content)), int(end * len(content))
        content[first:last] = bytes(last - first)
        file.write_bytes(content)
        refused(file, "zeros that cover tensor blk.", AGAIN)

    def test_parts_that_are_missing_renamed_or_swapped(self, case, file, refused):
        case().save(file, split_max_tensors=10)
        first, second, third = sorted(file.parent.iterdir())
        second.unlink()
        refused(first, f"{second} is missing")
        second.write_bytes(third.read_bytes())
        refused(first, f"{second} is not part 2 of 3")
        refused(first.rename(file), "is one of a model's 3 parts")

    def test_a_folder_with_several_models(self, case, file, refused):
        case().save(file)
        case().save(file.with_stem("other"))
        refused(file.parent, "several GGUF models", "model.gguf, other.gguf")

    def test_a_mmproj_file(self, file, refused):
        file = GgufModel({"general.architecture": "clip"}).save(file.with_stem("mmproj-F16"))
        for path in (file, file.parent):
            refused(path, f"{file} is a mmproj file")

    @pytest.mark.parametrize(
        ("key", "value", "cause"),
        [
            ("general.architecture", "bert", 'is "bert", but the supported architectures are'),
            ("general.type", "adapter", "is an adapter"),
            ("prism.hadamard.version", 1, "rotated weights"),
            ("qwen3moe.block_count", 3, "has no tensor blk.2."),
            ("qwen3moe.block_count", 1, "tensor blk.1.attn_k.weight has no place"),
            ("qwen3moe.block_count", 5000, "qwen3moe.block_count is 5000"),
            ("qwen3moe.embedding_length", "wide", "qwen3moe.embedding_length"),
            ("qwen3moe.expert_feed_forward_length", 128, "ffn_gate_exps.weight has shape"),
            ("qwen3moe.attention.head_count", [4, 2], "differs by layer"),
            ("qwen3moe.attention.layer_norm_rms_epsilon", float("nan"), "layer_norm_rms_epsilon"),
            ("qwen3moe.attention.causal", False, "not supported"),
        ],
    )
    def test_a_key(self, case, file, refused, key, value, cause):
        model = case()
        model.keys[key] = value
        refused(model.save(file), str(file), cause)

    def test_a_joined_tensor_with_rows_to_spare(self, case, file, refused):
        model = case("mixtral-BF16")
        model.tensors["blk.0.more.weight"] = model.tensors["blk.0.attn_k.weight"]
        model.tensors["blk.1.more.weight"] = model.tensors["blk.0.attn_k.weight"]
        join(model, ["attn_q", "more", "attn_k", "attn_v"], "attn_qkv")
        refused(model.save(file), "tensor blk.0.attn_qkv.weight has shape")
