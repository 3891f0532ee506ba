#!/usr/bin/env python3
"""Write a GGUF file with random weights at a published model's shapes, for benchmarks.

    synthetic_gguf.py configs/qwen3-30b-a3b.json out.gguf [--recipe Q4_K_M] [--layers N]
    moerun bench out.gguf
    llama-bench -m out.gguf -fa 1 -p 512 -n 128

A recipe gives each matrix the type that it has in published files of that name. gpt-oss's experts
are always MXFP4, and routers and vectors f32. Projections are small beside the embedding, so the
routing follows the tokens and spreads over the experts. There is no tokenizer. Needs numpy alone.
"""

import argparse
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

F32, Q4_0, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4 = 0, 2, 6, 7, 8, 12, 13, 14, 39
BY_RECIPE = -1
# The weights and the bytes of a block.
BLOCKS = {F32: (1, 4), Q4_0: (32, 18), Q5_0: (32, 22), Q5_1: (32, 24), Q8_0: (32, 34)}
BLOCKS |= {Q4_K: (256, 144), Q5_K: (256, 176), Q6_K: (256, 210), MXFP4: (32, 17)}
FALLBACKS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}  # For rows that 256 does not divide.
RECIPES = ["Q4_0", "Q4_K_M", "UD-Q4_K_XL"]
ALIGN = 32
# By a block's weights. They are prime, so that no two experts get the same bytes.
POOL_BLOCKS = {32: 1_000_003, 256: 125_003}
RNG = np.random.default_rng(0)

Config = dict[str, Any]
# Name, dimensions (the fastest first), type, mean and deviation.
Tensor = tuple[str, tuple[int, ...], int, float, float]


@dataclass
class Model:
    arch: str
    keys: dict[str, Any] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)

    def matrix(self, name: str, *dims: int, kind: int = BY_RECIPE, std: float = 0.004) -> None:
        self.tensors.append((name + ".weight", dims, kind, 0.0, std))

    def floats(self, name: str, *dims: int, mean: float = 0.0, std: float = 0.02) -> None:
        self.tensors.append((name, dims, F32, mean, std))

    def norm(self, name: str, *dims: int) -> None:
        self.floats(name + ".weight", *dims, mean=1.0)


def head_dim(c: Config) -> int:
    return int(c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"])


def trunk(arch: str, c: Config, tied: bool = False, final_norm: str = "output_norm") -> Model:
    hidden, vocab = c["hidden_size"], c["vocab_size"]
    m = Model(
        arch,
        {
            "vocab_size": vocab,
            "context_length": c["max_position_embeddings"],
            "embedding_length": hidden,
            "block_count": c["num_hidden_layers"],
            "feed_forward_length": c.get("intermediate_size", 0),
            "attention.head_count": c["num_attention_heads"],
            "attention.head_count_kv": c["num_key_value_heads"],
            "attention.key_length": head_dim(c),
            "attention.value_length": head_dim(c),
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 1e6,
            "expert_count": c.get("num_experts") or c["num_local_experts"],
            "expert_used_count": c["num_experts_per_tok"],
        },
    )
    m.matrix("token_embd", hidden, vocab, std=1.0)
    m.norm(final_norm, hidden)
    if not tied:
        m.matrix("output", hidden, vocab, std=0.02)
    return m


def attention(
    m: Model, c: Config, b: str, q_factor: int = 1, qk_norm: bool = False, bias: bool = False
) -> None:
    hidden, width = c["hidden_size"], head_dim(c)
    q, kv = c["num_attention_heads"] * width, c["num_key_value_heads"] * width
    for name, cols, rows in (
        ("q", hidden, q * q_factor),
        ("k", hidden, kv),
        ("v", hidden, kv),
        ("output", q, hidden),
    ):
        m.matrix(f"{b}attn_{name}", cols, rows)
        if bias:
            m.floats(f"{b}attn_{name}.bias", rows)
    if qk_norm:
        m.norm(b + "attn_q_norm", width)
        m.norm(b + "attn_k_norm", width)


def mlp(
    m: Model, b: str, suffix: str, hidden: int, dff: int, *stack: int, kind: int = BY_RECIPE
) -> None:
    m.matrix(f"{b}ffn_gate{suffix}", hidden, dff, *stack, kind=kind)
    m.matrix(f"{b}ffn_up{suffix}", hidden, dff, *stack, kind=kind)
    m.matrix(f"{b}ffn_down{suffix}", dff, hidden, *stack, kind=kind)


def experts(m: Model, c: Config, b: str, dff: int, kind: int = BY_RECIPE) -> None:
    m.keys["expert_feed_forward_length"] = dff
    m.floats(b + "ffn_gate_inp.weight", c["hidden_size"], m.keys["expert_count"])
    mlp(m, b, "_exps", c["hidden_size"], dff, m.keys["expert_count"], kind=kind)


def blocks(m: Model, c: Config, second_norm: str = "ffn_norm") -> Iterator[tuple[int, str]]:
    for i in range(c["num_hidden_layers"]):
        m.norm(f"blk.{i}.attn_norm", c["hidden_size"])
        m.norm(f"blk.{i}.{second_norm}", c["hidden_size"])
        yield i, f"blk.{i}."


def kv_heads_by_layer(c: Config) -> list[int]:
    kinds = c["layer_types"][: c["num_hidden_layers"]]
    return [c["num_key_value_heads"] * (kind in ("attention", "full_attention")) for kind in kinds]


def qwen3_moe(c: Config) -> Model:
    m = trunk("qwen3moe", c)
    for _, b in blocks(m, c):
        attention(m, c, b, qk_norm=True)
        experts(m, c, b, c["moe_intermediate_size"])
    return m


def mixtral(c: Config) -> Model:
    m = trunk("llama", c)
    for _, b in blocks(m, c):
        attention(m, c, b)
        experts(m, c, b, c["intermediate_size"])
    return m


def phimoe(c: Config) -> Model:
    m, hidden = trunk("phimoe", c), c["hidden_size"]
    m.floats("output_norm.bias", hidden)
    m.floats("output.bias", c["vocab_size"])
    for _, b in blocks(m, c):
        m.floats(b + "attn_norm.bias", hidden)
        m.floats(b + "ffn_norm.bias", hidden)
        attention(m, c, b, bias=True)
        experts(m, c, b, c["intermediate_size"])
    return m


def llama4(c: Config) -> Model:
    m = trunk("llama4", c)
    m.keys["interleave_moe_layer_step"] = 1
    for _, b in blocks(m, c):
        attention(m, c, b)
        experts(m, c, b, c["intermediate_size"])
        mlp(m, b, "_shexp", c["hidden_size"], c["intermediate_size"])
    return m


def gpt_oss(c: Config) -> Model:
    m, dff = trunk("gpt-oss", c), c["intermediate_size"]
    count = m.keys["expert_count"]
    m.keys["attention.sliding_window"] = c["sliding_window"]
    for _, b in blocks(m, c, "post_attention_norm"):
        attention(m, c, b, bias=True)
        m.floats(b + "attn_sinks.weight", c["num_attention_heads"])
        experts(m, c, b, dff, MXFP4)
        m.floats(b + "ffn_gate_inp.bias", count)
        for name, rows in (("gate", dff), ("up", dff), ("down", c["hidden_size"])):
            m.floats(f"{b}ffn_{name}_exps.bias", rows, count)
    return m


def granite_hybrid(c: Config) -> Model:
    m, hidden = trunk("granitehybrid", c, tied=True), c["hidden_size"]
    inner, heads, groups = c["mamba_expand"] * hidden, c["mamba_n_heads"], c["mamba_n_groups"]
    conv, kv_heads = inner + 2 * groups * c["mamba_d_state"], kv_heads_by_layer(c)
    m.keys.update(
        {
            "attention.head_count_kv": kv_heads,
            "rope.scaling.finetuned": False,
            "ssm.conv_kernel": c["mamba_d_conv"],
            "ssm.inner_size": inner,
            "ssm.state_size": c["mamba_d_state"],
            "ssm.time_step_rank": heads,
            "ssm.group_count": groups,
            "expert_shared_feed_forward_length": c["shared_intermediate_size"],
            "logit_scale": float(c["logits_scaling"]),
            "residual_scale": float(c["residual_multiplier"]),
            "embedding_scale": float(c["embedding_multiplier"]),
            "attention.scale": float(c["attention_multiplier"]),
        }
    )
    for i, b in blocks(m, c):
        if kv_heads[i]:
            attention(m, c, b)
        else:
            m.matrix(b + "ssm_in", hidden, inner + conv + heads)
            m.floats(b + "ssm_conv1d.weight", c["mamba_d_conv"], conv, std=0.3)
            m.floats(b + "ssm_conv1d.bias", conv)
            m.floats(b + "ssm_dt.bias", heads)
            m.floats(b + "ssm_a", 1, heads, mean=-1.0)
            m.floats(b + "ssm_d", 1, heads, mean=1.0)
            m.norm(b + "ssm_norm", inner // groups, groups)
            m.matrix(b + "ssm_out", inner, hidden)
        experts(m, c, b, c["intermediate_size"])
        mlp(m, b, "_shexp", hidden, c["shared_intermediate_size"])
    return m


def qwen3_5_moe(c: Config) -> Model:
    m, hidden = trunk("qwen35moe", c), c["hidden_size"]
    width, value_heads = c["linear_key_head_dim"], c["linear_num_value_heads"]
    values = width * value_heads
    conv = 2 * width * c["linear_num_key_heads"] + values
    m.keys.update(
        {
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.dimension_count": head_dim(c) // 4,
            "ssm.conv_kernel": c["linear_conv_kernel_dim"],
            "ssm.inner_size": values,
            "ssm.state_size": width,
            "ssm.time_step_rank": value_heads,
            "ssm.group_count": c["linear_num_key_heads"],
            "expert_shared_feed_forward_length": c["shared_expert_intermediate_size"],
        }
    )
    for i, b in blocks(m, c, "post_attention_norm"):
        if kv_heads_by_layer(c)[i]:
            attention(m, c, b, q_factor=2, qk_norm=True)
        else:
            for name, rows in (
                ("attn_qkv", conv),
                ("attn_gate", values),
                ("ssm_beta", value_heads),
                ("ssm_alpha", value_heads),
            ):
                m.matrix(b + name, hidden, rows)
            m.floats(b + "ssm_conv1d.weight", c["linear_conv_kernel_dim"], conv, std=0.3)
            m.floats(b + "ssm_dt.bias", value_heads)
            m.floats(b + "ssm_a", value_heads, mean=-1.0)
            m.norm(b + "ssm_norm", width)
            m.matrix(b + "ssm_out", values, hidden)
        experts(m, c, b, c["moe_intermediate_size"])
        m.floats(b + "ffn_gate_inp_shexp.weight", hidden)
        mlp(m, b, "_shexp", hidden, c["shared_expert_intermediate_size"])
    return m


def lfm2_moe(c: Config) -> Model:
    m, hidden = trunk("lfm2moe", c, tied=True, final_norm="token_embd_norm"), c["hidden_size"]
    kv_heads = kv_heads_by_layer(c)
    m.keys.update(
        {
            "attention.head_count_kv": kv_heads,
            "shortconv.l_cache": c["conv_L_cache"],
            "leading_dense_block_count": c["num_dense_layers"],
            "expert_gating_func": 2,
        }
    )
    for i, b in blocks(m, c):
        if kv_heads[i]:
            attention(m, c, b, qk_norm=True)
        else:
            m.floats(b + "shortconv.conv.weight", c["conv_L_cache"], hidden, std=0.3)
            m.matrix(b + "shortconv.in_proj", hidden, 3 * hidden)
            m.matrix(b + "shortconv.out_proj", hidden, hidden)
        if i < c["num_dense_layers"]:
            mlp(m, b, "", hidden, c["intermediate_size"])
        else:
            experts(m, c, b, c["moe_intermediate_size"])
            m.floats(b + "exp_probs_b.bias", m.keys["expert_count"], std=0.001)
    return m


FAMILIES: dict[str, Callable[[Config], Model]] = {
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
    "phimoe": phimoe,
    "llama4": llama4,
    "gpt_oss": gpt_oss,
    "granitemoehybrid": granite_hybrid,
    "qwen3_5_moe": qwen3_5_moe,
    "lfm2_moe": lfm2_moe,
}


def recipe_type(recipe: str, name: str, m: Model) -> int:
    if recipe == "Q4_0":
        return Q4_0
    if not name.startswith("blk."):
        is_head = name == "output.weight" or all(t[0] != "output.weight" for t in m.tensors)
        return Q8_0 if recipe == "UD-Q4_K_XL" else Q6_K if is_head else Q4_K
    _, number, module = name.removesuffix(".weight").split(".", 2)
    layer, layers = int(number), m.keys["block_count"]
    is_late = layer >= 7 * layers // 8
    if recipe == "UD-Q4_K_XL":
        if module == "ffn_down_exps":
            return Q6_K if is_late else Q5_K
        return Q4_K if module.endswith("_exps") else Q8_0
    has_more_bits = is_late or layer < layers // 8 or (layer - layers // 8) % 3 == 2
    return Q6_K if has_more_bits and module.startswith(("ffn_down", "attn_v", "attn_qkv")) else Q4_K


def apply_recipe(m: Model, recipe: str) -> None:
    for index, (name, dims, kind, mean, std) in enumerate(m.tensors):
        if kind == BY_RECIPE:
            kind = recipe_type(recipe, name, m)
            m.tensors[index] = (
                name,
                dims,
                FALLBACKS[kind] if dims[0] % 256 and kind in FALLBACKS else kind,
                mean,
                std,
            )


@cache
def block_pool(kind: int, std: float) -> np.ndarray:
    """Blocks of uniform codes, with scales that give their weights that deviation and no mean."""
    weights, size = BLOCKS[kind]
    count = POOL_BLOCKS[weights]
    pool = np.frombuffer(bytearray(RNG.bytes(count * size)), np.uint8).reshape(count, size)
    if kind == MXFP4:
        pool[:, 0] = 127 + round(math.log2(std / 3))
        return pool
    levels = {Q4_0: 16, Q4_K: 16, Q6_K: 64, Q8_0: 256}.get(kind, 32)
    step = RNG.choice([-1, 1], count) * std * math.sqrt(12) / levels
    if kind in (Q4_K, Q5_K):  # Each group's scale and bias are one number, from 32 to 47.
        step /= 40
        pool[:, 4:8] = pool[:, 8:12] = pool[:, 4:8] & 15 | 0xA0
        pool[:, 12:16] = (pool[:, 12:16] & 15) * 17
    elif kind == Q6_K:  # Its groups' scales are any signed byte.
        step /= 74
    fields = [step]
    if kind in (Q4_K, Q5_K, Q5_1):
        fields.append(step * (levels - 1) / (-2 if kind == Q5_1 else 2))
    halves = np.stack(fields, axis=1).astype(np.float16).view(np.uint8)
    start = size - 2 if kind == Q6_K else 0
    pool[:, start : start + halves.shape[1]] = halves
    return pool


def encode_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def encode_value(value: object) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + encode_text(value)
    assert isinstance(value, list)
    return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)


def tensor_pieces(tensor: Tensor) -> Iterator[memoryview]:
    _, dims, kind, mean, std = tensor
    if kind == F32:
        yield (mean + std * RNG.standard_normal(math.prod(dims), np.float32)).data.cast("B")
        return
    pool = block_pool(kind, std)
    left, start = math.prod(dims) // BLOCKS[kind][0], int(RNG.integers(len(pool)))
    while left:
        piece = pool[start : start + left]
        yield piece.data.cast("B")
        left, start = left - len(piece), 0


def write(m: Model, descriptor: int) -> None:
    keys: dict[str, object] = {"general.architecture": m.arch, "tokenizer.ggml.model": "no_vocab"}
    keys |= {f"{m.arch}.{key}": value for key, value in m.keys.items()}
    header = b"GGUF" + struct.pack("<IQQ", 3, len(m.tensors), len(keys))
    header += b"".join(encode_text(key) + encode_value(value) for key, value in keys.items())
    pieces, offset = [], 0
    for tensor in m.tensors:
        name, dims, kind, _, _ = tensor
        header += encode_text(name) + struct.pack(
            f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset
        )
        for piece in tensor_pieces(tensor):
            pieces.append((piece, offset))
            offset += len(piece)
        offset += -offset % ALIGN
    start = len(header) + -len(header) % ALIGN

    def write_at(data: memoryview, place: int) -> None:
        while data:
            written = os.pwrite(descriptor, data, place)
            data, place = data[written:], place + written

    # All that is left is the kernel's copying, which some file systems do on several cores.
    os.ftruncate(descriptor, start + offset)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda one: write_at(one[0], start + one[1]), pieces))
    write_at(memoryview(header), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("output")
    parser.add_argument("--recipe", choices=RECIPES, default=RECIPES[0])
    parser.add_argument("--layers", type=int, help="keep only the first N layers")
    args = parser.parse_args()
    with open(args.config) as file:
        config = json.load(file)
    if config["model_type"] not in FAMILIES:
        parser.error(f"the families are {', '.join(FAMILIES)}, not {config['model_type']}")
    text = config.get("text_config", config)
    if args.layers:
        text["num_hidden_layers"] = args.layers
    model = FAMILIES[config["model_type"]](text)
    apply_recipe(model, args.recipe)
    with open(args.output, "wb") as out:
        write(model, out.fileno())


if __name__ == "__main__":
    main()
