#!/usr/bin/env python3
"""Turn a dense Llama checkpoint into a Mixtral that computes the same function.

Each feed-forward is cut into four experts. A router of zeros picks all four with a weight of a
quarter each, and `down` is multiplied by four, which is exact. Real weights, whose replies can be
read, then run through the expert kernels. Needs numpy and safetensors.
"""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

Floats = NDArray[np.float32]

EXPERTS = 4
BITS = 4
GROUP = 64
TEXT_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
ORIGINAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class Stored:
    """A tensor to write. numpy has no bfloat16, so the type is kept beside the bits."""

    dtype: str
    bits: NDArray[Any]


def to_bf16(values: Floats) -> Stored:
    """Rounds to the nearest, ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return Stored("bfloat16", ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2"))


def read_tensors(folder: Path) -> dict[str, Floats]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ValueError(f"{folder} holds no model*.safetensors")
    tensors = {}
    for file in files:
        try:
            entries = safetensors.deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file}: {error}") from error
        for name, entry in entries:
            if entry["dtype"] != "BF16":
                raise ValueError(f"{file}: {name} is {entry['dtype']}, and only BF16 is converted")
            bits = np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16
            tensors[name] = bits.view(np.float32).reshape(entry["shape"])
    return tensors


def write_tensors(file: Path, tensors: dict[str, Stored], layout: str) -> None:
    specs = {
        name: safetensors.TensorSpec(
            dtype=tensor.dtype,
            shape=tensor.bits.shape,
            data_ptr=tensor.bits.ctypes.data,
            data_len=tensor.bits.nbytes,
        )
        for name, tensor in tensors.items()
    }
    file.write_bytes(safetensors.serialize(specs, metadata={"format": layout}))


def cut_into_experts(projection: str, weight: Floats) -> Floats:
    """Returns [experts, outputs, inputs]."""
    if projection == "down_proj":
        return np.stack(np.split(weight * np.float32(EXPERTS), EXPERTS, axis=1))
    return np.stack(np.split(weight, EXPERTS))


def mixtral_tensors(dense: dict[str, Floats], stacked: bool) -> dict[str, Floats]:
    """Names the experts as MLX does if `stacked`, and else as Mistral does."""
    tensors = {}
    for name, weight in dense.items():
        layer, is_mlp, rest = name.partition(".mlp.")
        if not is_mlp:
            tensors[name] = weight
            continue
        block = f"{layer}.block_sparse_moe"
        projection = rest.removesuffix(".weight")
        experts = cut_into_experts(projection, weight)
        if stacked:
            tensors[f"{block}.switch_mlp.{rest}"] = experts
        else:
            for index, expert in enumerate(experts):
                tensors[f"{block}.experts.{index}.{ORIGINAL_NAMES[projection]}.weight"] = expert
        if projection == "gate_proj":
            tensors[f"{block}.gate.weight"] = np.zeros((EXPERTS, weight.shape[1]), np.float32)
    return tensors


def quantize(module: str, weight: Floats) -> dict[str, Stored]:
    """MLX's affine format and rule: count from the end of larger magnitude, with zero on a step."""
    groups = weight.reshape(*weight.shape[:-1], -1, GROUP)
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    top_code = 2**BITS - 1
    from_low = np.abs(low) > np.abs(high)
    edge = np.where(from_low, low, high)
    step = np.maximum((high - low) / top_code, 1e-7)
    step = np.where(from_low, step, -step)
    steps_to_zero = np.rint(edge / step)
    scales = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
    biases = np.where(steps_to_zero != 0, edge, 0)
    codes = np.rint((groups - biases[..., None]) / scales[..., None]).clip(0, top_code)
    codes = codes.astype(np.uint8).reshape(weight.shape)
    words = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << BITS).view("<u4")
    return {
        f"{module}.weight": Stored("uint32", words),
        f"{module}.scales": to_bf16(scales),
        f"{module}.biases": to_bf16(biases),
    }


def stored_tensors(tensors: dict[str, Floats], quantized: bool) -> dict[str, Stored]:
    stored = {}
    for name, values in tensors.items():
        if quantized and values.ndim > 1 and values.shape[-1] % GROUP == 0:
            stored.update(quantize(name.removesuffix(".weight"), values))
        else:
            stored[name] = to_bf16(values)
    return stored


def mixtral_config(file: Path, quantized: bool) -> dict[str, Any]:
    dense: dict[str, Any] = json.loads(file.read_bytes())
    if dense.get("model_type") != "llama" or dense.get("attention_bias") or dense.get("mlp_bias"):
        raise ValueError(f"{file} does not describe a llama without biases")
    if dense["intermediate_size"] % EXPERTS:
        raise ValueError(f"{file}: intermediate_size is no multiple of {EXPERTS}")
    # These two have other defaults in a Mixtral.
    config = {"rope_theta": 10000.0, "num_key_value_heads": dense["num_attention_heads"], **dense}
    config |= {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "intermediate_size": dense["intermediate_size"] // EXPERTS,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "sliding_window": None,
    }
    if quantized:
        block = {"group_size": GROUP, "bits": BITS, "mode": "affine"}
        config |= {"quantization": block, "quantization_config": block}
    return config


def convert(source: Path, out: Path, quantized: bool) -> None:
    if out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty")
    config = mixtral_config(source / "config.json", quantized)
    tensors = stored_tensors(mixtral_tensors(read_tensors(source), quantized), quantized)
    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / "model.safetensors", tensors, "mlx" if quantized else "pt")
    for name in TEXT_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with a bf16 llama, such as SmolLM2")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--q4", action="store_true", help="write MLX's affine 4-bit format")
    args = parser.parse_args()
    try:
        convert(args.source, args.out, args.q4)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
