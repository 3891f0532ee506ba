"""A checkpoint gives the same logits, bit for bit, in each way that people really save it."""

import json

import numpy as np
import pytest
from model_folder import CASES, SHARD, Tensor

ALL_CASES = sorted(path.name for path in CASES.iterdir())
FLOAT_CASES = [case for case in ALL_CASES if case.endswith("-hf")]


@pytest.fixture
def same(copy_of, logits):
    """Checks that a change to a case leaves its logits alone."""

    def same(case, change):
        model = copy_of(case)
        change(model)
        assert np.array_equal(logits(model.path), logits(CASES / case))

    return same


def indexed_shards(model):
    model.shard()


def shards_without_an_index(model):
    model.shard(indexed=False)


def shards_named_as_qwen_does(model):
    model.shard(indexed=False, pattern="model.safetensors-{:05}-of-{:05}.safetensors")


def shards_numbered_from_zero(model):
    for number, file in enumerate(model.shard(indexed=False)):
        file.rename(model.path / SHARD.format(number, 2))


def shards_in_a_subfolder(model):
    (model.path / "weights").mkdir()
    files = model.shard(1, pattern="weights/part {}.safetensors")
    model.write_index(dict.fromkeys(model.tensors, f"./weights/{files[0].name}"))


def one_file_and_a_stale_index(model):
    model.write_index(dict.fromkeys(model.tensors, SHARD.format(1, 14)))


def shards_and_a_stale_index(model):
    model.shard()
    one_file_and_a_stale_index(model)


def links_as_in_the_hub_cache(model):
    model.shard()
    blobs = model.path.with_name("blobs")
    blobs.mkdir()
    for number, file in enumerate(sorted(model.path.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


def stray_files(model):
    names = ["consolidated.safetensors", "pytorch_model.bin", "model-q4.gguf", ".DS_Store"]
    for file in model.shard(indexed=False):
        names += [f"._{file.name}", f"{file.name}.aria2", f"{file.name}:Zone.Identifier"]
    (model.path / "original").mkdir()
    for name in [*names, "original/model.safetensors"]:
        (model.path / name).write_text("stray")
    (model.path / "nowhere").symlink_to("absent")


def an_awkward_path(model):
    model.shard()
    model.path = model.path.rename(model.path.with_name("Zoë's 模型 {0} %s (1)"))


def json_saved_on_windows(model):
    model.shard()
    for file in (model.config_file, model.index):
        text = json.dumps(json.loads(file.read_text()), indent=2)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")


def pythons_floats(model):
    model.configure(loss=float("nan"), clip=[float("-inf"), float("inf")])


def nulls(model):
    keys = ["attention_bias", "hidden_act", "layer_types", "rope_parameters", "text_config"]
    keys += ["decoder_sparse_step", "mlp_only_layers", "num_local_experts", "tie_word_embeddings"]
    model.configure(**dict.fromkeys([*keys, "quantization_config"]))


@pytest.mark.parametrize("case", ["qwen3_moe-hf", "qwen3_moe-mlx"])
@pytest.mark.parametrize(
    "change",
    [
        indexed_shards,
        shards_without_an_index,
        shards_named_as_qwen_does,
        shards_numbered_from_zero,
        shards_in_a_subfolder,
        one_file_and_a_stale_index,
        shards_and_a_stale_index,
        links_as_in_the_hub_cache,
        stray_files,
        an_awkward_path,
        json_saved_on_windows,
        pythons_floats,
        nulls,
    ],
)
def test_ways_to_save_a_folder(same, case, change):
    same(case, change)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", ["llama4-hf", "gpt_oss-hf", "granitemoehybrid-mlx"])
def test_a_header_without_padding(copy_of, logits, case, device):
    model = copy_of(case)
    model.save(misalignment=1)
    assert np.array_equal(logits(model.path, device=device), logits(CASES / case, device=device))


@pytest.mark.parametrize("case", FLOAT_CASES)
def test_a_config_that_transformers_saved_again(same, case):
    from transformers import AutoConfig

    def save_again(model):
        AutoConfig.from_pretrained(str(model.path)).save_pretrained(model.path)
        assert "rope_parameters" in model.config_file.read_text()

    same(case, save_again)


LLAMA3 = json.loads((CASES / "llama4-hf/config.json").read_text())["text_config"]["rope_scaling"]


@pytest.mark.parametrize(
    ("case", "removed", "fields"),
    [
        ("qwen3_moe-hf", ["num_experts"], {"num_local_experts": 5}),
        ("mixtral-hf", ["num_local_experts"], {"num_experts": 4.0}),
        ("mixtral-hf", [], {"head_dim": None, "num_key_value_heads": None, "rope_theta": None}),
        ("granitemoehybrid-hf", ["layer_types"], {"layers_block_type": ["mamba", "attention"]}),
        ("granitemoehybrid-hf", [], {"time_step_limit": [0, float("inf")]}),
        ("llama4-hf", [], {"rope_scaling": LLAMA3 | {"rope_type": None, "type": "llama3"}}),
        ("llama4-hf", [], {"rope_scaling": {}, "rope_parameters": LLAMA3}),
        ("qwen3_5_moe-hf", ["layer_types"], {}),
    ],
)
def test_other_spellings_in_a_config(same, case, removed, fields):
    same(case, lambda model: model.configure(*removed, **fields))


def test_lfm2s_old_word_for_an_untied_head(copy_of, logits):
    model = copy_of("lfm2_moe-hf")
    tied = logits(model.path)
    table = model.tensors["model.embed_tokens.weight"]
    negated = np.frombuffer(table.data, "<u2") ^ 0x8000
    model.save_last("lm_head.weight", Tensor("BF16", table.shape, negated.tobytes()))
    model.configure(tie_embedding=False)
    assert np.array_equal(logits(model.path), -tied)


@pytest.mark.parametrize("case", ALL_CASES)
def test_f16_or_f32_in_place_of_bf16(copy_of, logits, case):
    model = copy_of(case)
    # f16 lacks the last bits of the smallest values, so all three types start from its rounding.
    halves = {
        name: (np.frombuffer(tensor.data, "<u2").astype("<u4") << 16).view("<f4").astype("<f2")
        for name, tensor in model.tensors.items()
        if tensor.dtype == "BF16"
    }
    results = []
    for dtype, convert in {
        "BF16": lambda values: values.astype("<f4").view("<u2")[1::2],
        "F16": lambda values: values,
        "F32": lambda values: values.astype("<f4"),
    }.items():
        for name, values in halves.items():
            model.tensors[name].dtype, model.tensors[name].data = dtype, convert(values).tobytes()
        model.save()
        results.append(logits(model.path))
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


def pieces(tensor, count):
    size = len(tensor.data) // count
    return [tensor.data[i * size : (i + 1) * size] for i in range(count)]


def test_qwen3_5_with_one_tensor_an_expert(same):
    def unstack(model):
        for name in [name for name in model.tensors if ".mlp.experts." in name]:
            stack = model.tensors.pop(name)
            experts, rows, columns = stack.shape
            module, _, projection = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            names = [f"{module}.{e}.{part}.weight" for e in range(experts) for part in parts]
            for own, data in zip(names, pieces(stack, len(names)), strict=True):
                model.tensors[own] = Tensor(stack.dtype, [rows // len(parts), columns], data)
        model.save()

    same("qwen3_5_moe-hf", unstack)


@pytest.mark.parametrize("case", ["mixtral-mlx", "phimoe-mlx"])
def test_an_old_mlx_conversion_with_one_tensor_an_expert(same, case):
    def unstack(model):
        for name in [name for name in model.tensors if ".switch_mlp." in name]:
            stack = model.tensors.pop(name)
            block, _, projection, part = name.rsplit(".", 3)
            old = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[projection]
            for expert, data in enumerate(pieces(stack, stack.shape[0])):
                own = Tensor(stack.dtype, stack.shape[1:], data)
                model.tensors[f"{block}.experts.{expert}.{old}.{part}"] = own
        model.save()

    same(case, unstack)


@pytest.mark.parametrize(
    "modules",
    [
        ["mlp.switch_mlp.up_proj"],
        ["mlp.switch_mlp.gate_proj", "self_attn.k_proj"],
        ["mlp.switch_mlp.down_proj", "self_attn.q_proj"],
    ],
)
def test_mlx_with_more_bits_for_some_modules(copy_of, logits, modules):
    model = copy_of(case := "qwen3_moe-mlx")
    formats = json.loads(model.config_file.read_text())["quantization"]
    for module in modules:
        codes = model.tensors[f"model.layers.0.{module}.weight"]
        pairs = np.frombuffer(codes.data, np.uint8)
        codes.data = np.stack([pairs & 15, pairs >> 4], axis=1).tobytes()
        codes.shape[-1] *= 2
        formats[f"model.layers.0.{module}"] = {"group_size": 64, "bits": 8}
    model.configure(quantization=formats, quantization_config=formats)
    model.save()
    assert np.array_equal(logits(model.path), logits(CASES / case))
    # The same integers meet the same activations, so only the order of the sums may differ.
    got, expected = (logits(path, device="cpu") for path in (model.path, CASES / case))
    assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)


def test_qwen3_with_its_experts_merged_by_transformers(same):
    def merge(model):
        for module in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for merged, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
                names = [f"{module}.{e}.{part}_proj.weight" for e in range(5) for part in parts]
                rows, columns = model.tensors[names[0]].shape
                data = b"".join(model.tensors.pop(name).data for name in names)
                shape = [5, rows * len(parts), columns]
                model.tensors[f"{module}.{merged}"] = Tensor("BF16", shape, data)
        model.save()

    same("qwen3_moe-hf", merge)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("qwen3_5_moe-hf", "model.visual.blocks.0.attn.qkv.weight"),
        ("qwen3_5_moe-hf", "mtp.layers.0.mlp.experts.0.up_proj.weight"),
        ("qwen3_5_moe-mlx", "vision_tower.patch_embed.proj.weight"),
        ("qwen3_5_moe-mlx", "language_model.mtp.fc.weight"),
        ("llama4-hf", "multi_modal_projector.linear_1.weight"),
        ("llama4-mlx", "vision_model.layernorm_pre.weight"),
    ],
)
def test_tensors_to_skip_may_have_any_type(same, case, name):
    same(case, lambda model: model.save_last(name, Tensor("F4", [2, 3], b"abc")))


@pytest.mark.parametrize(
    ("case", "name", "share"),
    [
        ("mixtral-hf", "lm_head.weight", 0.25),
        ("mixtral-hf", "model.layers.1.self_attn.o_proj.weight", 1),
        ("mixtral-hf", "model.layers.1.block_sparse_moe.gate.weight", 1),
        ("llama-hf", "model.layers.1.mlp.down_proj.weight", 1),
        ("gpt_oss-hf", "model.layers.1.mlp.experts.gate_up_proj_bias", 1),
    ],
)
def test_zeros_that_real_models_have_may_end_a_file(copy_of, logits, case, name, share):
    model = copy_of(case)
    tensor = model.tensors[name]
    tensor.data = tensor.data[: int(len(tensor.data) * (1 - share))].ljust(len(tensor.data), b"\0")
    model.save_last("model.norm.weight")
    expected = logits(model.path)
    model.save_last(name)
    assert np.array_equal(logits(model.path), expected)


def test_whole_tensors_and_sparse_ones_may_be_zeros(copy_of, logits):
    model = copy_of("llama-hf")
    for name, tensor in model.tensors.items():
        if name.startswith("model.layers.0.") and name.endswith("_proj.weight"):
            tensor.data = bytes(len(tensor.data))
    gate = model.tensors["model.layers.1.mlp.gate_proj.weight"]
    gate.data = (b"\x80\x3f".ljust(256, b"\0") * 9).ljust(len(gate.data), b"\0")
    model.save_last("model.norm.weight")
    assert np.isfinite(logits(model.path)).all()


def test_a_gain_that_is_stored_less_one_may_be_zeros(copy_of, logits):
    model = copy_of("qwen3_5_moe-hf")
    name = next(name for name in model.tensors if name.endswith("q_norm.weight"))
    shape = model.tensors[name].shape
    model.save_last(name, Tensor("F32", shape, bytes(4 * shape[0])))
    assert 4 * shape[0] > 512, "too few zeros to be taken for damage"
    assert np.isfinite(logits(model.path)).all()
