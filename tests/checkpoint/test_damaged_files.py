"""A damaged or unsupported checkpoint is refused quickly, with its cause and what to do."""

import json
import math
import os
import subprocess
import sys

import pytest
from model_folder import INDEX, SHARD, WEIGHTS, Tensor, join_file, split_file

AGAIN = "Download it again"
SAME_MODEL = "Check that config.json and the weights are of the same model"
SECOND_SHARD = SHARD.format(2, 3)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 50_000_000, 1 << 20, 200
SANITIZED = "ASAN_OPTIONS" in os.environ  # Such a build is many times slower and larger.

# A child starts with the peak memory of its parent, so a small parent stands between.
MEASURE = """
import os, sys
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
"""


def measure(*command):
    """The exit status, the messages, the seconds of CPU time and the peak bytes of memory."""
    command = [sys.executable, "-S", "-c", MEASURE, *command, "--device", "reference"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    status, seconds, memory = result.stdout.splitlines()[-1].split()
    return int(status), result.stderr, float(seconds), int(memory)


@pytest.fixture
def model(copy_of):
    return copy_of("qwen3_moe-hf")


@pytest.fixture
def outcome(moerun):
    def outcome(*model):
        status, said, seconds, memory = measure(moerun, "inspect", *model)
        assert SANITIZED or (seconds < 5 and memory < 1e9), (seconds, memory)
        return status, said

    return outcome


@pytest.fixture
def refused(outcome):
    def refused(path, *parts, flags=()):
        status, said = outcome(*flags, path)
        assert status == 1
        assert [part for part in parts if part not in said] == [], said[:1000]

    return refused


def edit_header(model, edit):
    header, data = split_file(model.weights.read_bytes())
    edit(header)
    model.weights.write_bytes(join_file(json.dumps(header), data))


def zero_from(file, offset):
    size = file.stat().st_size
    os.truncate(file, offset)
    os.truncate(file, size)


class TestDownloads:
    def test_a_cut_shard(self, model, refused):
        os.truncate(model.shard()[1], 100_000)
        refused(model.path, SECOND_SHARD, "cut short", AGAIN)

    @pytest.mark.parametrize("name", ["config.json", INDEX])
    def test_a_cut_json_file(self, model, refused, name):
        model.shard()
        os.truncate(model.path / name, 100)
        refused(model.path, f"{name} is not valid JSON", "line", "get it again")

    def test_a_download_that_was_resumed_from_its_start(self, model, refused):
        whole = model.weights.read_bytes()
        model.weights.write_bytes(whole[:100_000] + whole)
        refused(model.path, WEIGHTS, "too long", AGAIN)

    @pytest.mark.parametrize("case", ["qwen3_moe-hf", "gpt_oss-hf", "granitemoehybrid-mlx"])
    @pytest.mark.parametrize("written", [0, 0.001, 0.5, 0.9])
    def test_a_file_that_was_given_its_size_and_not_filled(self, copy_of, refused, case, written):
        model = copy_of(case)
        zero_from(model.weights, int(written * model.weights.stat().st_size))
        refused(model.path, WEIGHTS, AGAIN)

    @pytest.mark.parametrize("case", ["qwen3_moe-hf", "gpt_oss-hf", "granitemoehybrid-mlx"])
    @pytest.mark.parametrize(("start", "end"), [(0.25, 0.75), (0.05, 0.35), (0.65, 0.95)])
    def test_such_a_file_that_was_filled_in_pieces(self, copy_of, refused, case, start, end):
        model = copy_of(case)
        content = bytearray(model.weights.read_bytes())
        first, last = int(start * len(content)), int(end * len(content))
        content[first:last] = bytes(last - first)
        model.weights.write_bytes(content)
        refused(model.path, WEIGHTS, "has zeros that cover tensor ", AGAIN)

    def test_such_a_file_with_a_hole_in_a_large_tensor(self, copy_of, refused):
        model = copy_of("llama-hf")
        table = model.tensors.pop(name := "model.embed_tokens.weight")
        model.configure(vocab_size=1 << 21)
        model.save()
        start = sum(len(tensor.data) for tensor in model.tensors.values())
        entry = {"dtype": "BF16", "shape": [1 << 21, 128], "data_offsets": [start, start + 2**29]}
        edit_header(model, lambda header: header.update({name: entry}))
        with model.weights.open("r+b") as file:
            first = file.seek(0, os.SEEK_END)
            for offset in (0, 100 << 20, 230 << 20, 350 << 20, 450 << 20, 2**29 - len(table.data)):
                file.seek(first + offset)
                file.write(table.data)
        refused(model.path, f"has zeros that cover tensor {name}", AGAIN)
        model.weights.unlink()

    @pytest.mark.parametrize("name", ["config.json", INDEX])
    @pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
    def test_json_that_is_not_utf8(self, model, refused, name, encoding):
        model.shard()
        file = model.path / name
        file.write_text(file.read_text(), encoding=encoding)
        refused(model.path, f"{name} must be UTF-8")

    def test_such_a_file_that_lacks_only_its_last_norm(self, copy_of, refused):
        model = copy_of("granitemoehybrid-hf")
        model.save_last("model.layers.0.mamba.norm.weight", Tensor("F32", [256], bytes(1024)))
        refused(model.path, "ends in zeros that cover tensor model.layers.0.mamba.norm", AGAIN)

    def test_such_a_file_of_many_gigabytes(self, model, refused):
        data_size = sum(len(tensor.data) for tensor in model.tensors.values())
        entry = {"dtype": "U8", "shape": [2**35], "data_offsets": [data_size, data_size + 2**35]}
        edit_header(model, lambda header: header.update(more=entry))
        os.truncate(model.weights, model.weights.stat().st_size + 2**35)
        refused(model.path, WEIGHTS, "ends in zeros", AGAIN)
        model.weights.unlink()

    @pytest.mark.parametrize("name", [SECOND_SHARD, INDEX, "config.json"])
    def test_a_git_lfs_pointer(self, model, refused, name):
        model.shard()
        (model.path / name).write_text(LFS_POINTER)
        refused(model.path, f"{name} is a Git LFS pointer", "git lfs pull")

    def test_a_web_page(self, model, refused):
        model.weights.write_text("<!DOCTYPE html><title>Sign in</title>")
        refused(model.path, f"{WEIGHTS} is not a safetensors file", AGAIN)

    @pytest.mark.parametrize("indexed", [True, False])
    @pytest.mark.parametrize("number", [0, 1, 2])
    def test_a_missing_shard(self, model, refused, indexed, number):
        file = model.shard(indexed=indexed)[number]
        file.unlink()
        refused(model.path, f"{file} is missing", AGAIN)

    def test_a_link_whose_blob_was_deleted(self, model, refused):
        model.weights.unlink()
        model.weights.symlink_to("../blobs/deleted")
        refused(model.path, f"{WEIGHTS} is missing", AGAIN)

    def test_a_shard_that_was_saved_twice(self, model, refused):
        file = model.shard(indexed=False)[1]
        file.with_stem(f"{file.stem} (1)").write_bytes(file.read_bytes())
        refused(model.path, "(1).safetensors", SECOND_SHARD, "Move away")

    def test_the_folder_above_a_model(self, model, refused):
        refused(model.path.parent, "has no config.json", "Give the folder")

    @pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{}/outside"])
    def test_an_index_that_leads_out_of_the_folder(self, model, refused, tmp_path, name):
        model.weights.rename(tmp_path / "outside")
        model.write_index(dict.fromkeys(model.tensors, name.format(tmp_path)))
        refused(model.path, INDEX, "not a file in the model's folder")


class TestOtherFormats:
    def test_gguf_under_the_name_of_safetensors(self, model, refused):
        model.weights.write_bytes(b"GGUF\3\0\0\0" + bytes(64))
        refused(model.path, f"{WEIGHTS} is GGUF", "Give the file itself")

    @pytest.mark.parametrize("name", ["pytorch_model-00001-of-00002.bin", "consolidated.00.pth"])
    def test_pytorch_files(self, model, refused, name):
        model.weights.rename(model.path / name)
        refused(model.path, name, "save_pretrained")

    @pytest.mark.parametrize("case", ["qwen3_moe-hf", "qwen3_5_moe-hf"])
    @pytest.mark.parametrize("method", ["bitsandbytes", "exl2"])
    def test_a_quantization(self, copy_of, refused, case, method):
        model = copy_of(case)
        model.configure(quantization_config={"quant_method": method, "bits": 4})
        refused(model.path, f'quantization_config.quant_method is "{method}"', "--quantize q4")

    def test_fp8_that_the_config_does_not_declare(self, model, refused):
        model.save_last("lm_head.weight", Tensor("F8_E4M3", [259, 128], b"8" * 259 * 128))
        refused(model.path, "lm_head.weight has type F8_E4M3", "unquantized checkpoint")


class TestContradictions:
    @pytest.mark.parametrize(
        ("fields", "parts"),
        [
            ({"model_type": "deepseek_v3"}, ["model_type", "the supported families are"]),
            ({"rope_scaling": {"rope_type": "mrope"}}, ["rope_scaling.rope_type", "only default"]),
            ({"rms_norm_eps": float("nan")}, ["rms_norm_eps", "NaN", "it must be a number"]),
            ({"rope_theta": float("inf")}, ["rope_theta", "Infinity", "it must be a number"]),
            ({"moe_intermediate_size": 32}, ["experts.0.gate_proj.weight has shape", SAME_MODEL]),
            ({"tie_word_embeddings": True}, ["lm_head.weight differs", "tie_word_embeddings"]),
        ],
    )
    def test_a_field(self, model, refused, fields, parts):
        model.configure(**fields)
        refused(model.path, "config.json", *parts)

    @pytest.mark.parametrize(
        "name", ["lm_head.bias", "model.layers.0.mlp.gate_proj.lora_A.weight", "mtp.fc.weight"]
    )
    def test_a_tensor_that_nothing_uses(self, copy_of, refused, name):
        model = copy_of("llama-hf")
        model.save_last(name)
        refused(model.path, f"{WEIGHTS}: tensor {name} has no place", SAME_MODEL)

    def test_a_name_cannot_drive_the_terminal(self, model, refused):
        model.save_last("\x1b[2Jweight")
        refused(model.path, "tensor \N{SYMBOL FOR ESCAPE}[2Jweight has no place")

    def test_a_shape_that_overflows(self, model, refused):
        # Counted in 64 bits, its bytes would come out right.
        edit_header(model, lambda h: h["lm_head.weight"].update(shape=[259 + 2**56, 128]))
        refused(model.path, "the shape of tensor lm_head.weight is too large", AGAIN)

    @pytest.mark.parametrize("case", ["gpt_oss-hf", "granitemoehybrid-hf", "qwen3_5_moe-hf"])
    def test_any_size_at_its_largest(self, copy_of, outcome, case):
        model = copy_of(case)
        text = model.config_file.read_text()
        fields = json.loads(text).get("text_config") or json.loads(text)
        for key in [key for key, value in fields.items() if type(value) is int]:
            model.config_file.write_text(text)
            model.configure(**{key: 1 << 24})
            for source in ([model.path], ["--synthetic", model.config_file]):
                status, said = outcome(*source)
                assert status == 0 or (status == 1 and "config" in said), (key, said)

    @pytest.mark.parametrize(
        ("case", "fields"),
        [
            ("mixtral-hf", {"num_hidden_layers": 1024, "hidden_size": 1 << 20}),
            ("mixtral-hf", dict.fromkeys(["num_local_experts", "intermediate_size"], 1 << 24)),
            ("gpt_oss-hf", {"num_local_experts": 1 << 16, "intermediate_size": 1 << 16}),
        ],
    )
    def test_synthetic_sizes_that_multiply(self, copy_of, refused, case, fields):
        model = copy_of(case)
        model.configure(**{"hidden_size": 1 << 16} | fields)
        refused(model.config_file, "the config's sizes", flags=["--synthetic"])


class TestLimits:
    @pytest.fixture(params=["config.json", INDEX, SECOND_SHARD])
    def name(self, request):
        return request.param

    @pytest.fixture
    def holding(self, model, name):
        """The folder, after that file's JSON has got a member that is not read."""
        model.shard()
        file = model.path / name
        original = file.read_bytes()

        def holding(text):
            is_json = name.endswith(".json")
            top, data = (json.loads(original), b"") if is_json else split_file(original)
            whole = f'{{"__metadata__": {text}, {json.dumps(top)[1:]}'
            file.write_bytes(whole.encode() if is_json else join_file(whole, data))
            return model.path

        yield holding
        file.unlink()

    def test_depth(self, holding, name, outcome, refused):
        assert outcome(holding("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1))) == (0, "")
        refused(holding("[" * MAX_DEPTH + "]" * MAX_DEPTH), name, "more than 200 levels")

    def test_values(self, holding, name, refused):
        members = ",".join(map('"{:016}":""'.format, range(MAX_VALUES)))
        refused(holding("{" + members + "}"), name, f"more than {MAX_VALUES} JSON values")

    def test_bytes(self, holding, name, refused):
        refused(holding('"' + "a" * MAX_BYTES + '"'), name, "longer than 50 MB")

    def test_an_endless_config(self, model, refused):
        model.config_file.unlink()
        model.config_file.symlink_to("/dev/zero")
        refused(model.path, "config.json is longer than 50 MB")

    def test_layers(self, model, outcome, refused):
        model.configure(num_hidden_layers=1024)
        assert outcome("--synthetic", model.config_file) == (0, "")
        model.configure(num_hidden_layers=1025)
        refused(model.path, "num_hidden_layers is 1025", "from 1 to 1024")

    def test_growth_is_linear(self, moerun, copy_of):
        """The tensors and shards of Qwen3-30B-A3B, and ten times as many. `-s` shows the costs."""
        sizes = {"num_experts": 128, "hidden_size": 2, "moe_intermediate_size": 2, "head_dim": 2}
        costs = []
        for times in (1, 10):
            model = copy_of("qwen3_moe-hf", f"{times} times")
            model.configure(num_hidden_layers=48 * times, num_attention_heads=2, **sizes)
            model.tensors = narrow_qwen3(48 * times, sizes["num_experts"])
            model.shard(16 * times)
            status, said, seconds, memory = measure(moerun, "inspect", model.path)
            assert (status, said) == (0, "")
            print(f"{len(model.tensors)} tensors: {seconds:.2f} s, {memory / 1e6:.0f} MB")
            costs.append((seconds, memory))
        # Quadratic growth would give a hundred times.
        assert costs[1][0] < 35 * costs[0][0] and costs[1][1] < 15 * costs[0][1]


def narrow_qwen3(layers, experts):
    """Two heads of two values each, and a width of two everywhere else."""
    layer = {f"self_attn.{part}_proj": [4, 2] for part in "qkv"} | {"self_attn.o_proj": [2, 4]}
    layer |= {"input_layernorm": [2], "post_attention_layernorm": [2], "mlp.gate": [experts, 2]}
    layer |= {"self_attn.q_norm": [2], "self_attn.k_norm": [2]}
    for part in ("gate", "up", "down"):
        layer |= {f"mlp.experts.{expert}.{part}_proj": [2, 2] for expert in range(experts)}
    trunk = {"model.embed_tokens": [259, 2], "lm_head": [259, 2], "model.norm": [2]}
    shapes = trunk | {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in layer.items()}
    return {
        f"{module}.weight": Tensor("BF16", shape, b"\x80\x3f" * math.prod(shape))
        for module, shape in shapes.items()
    }
