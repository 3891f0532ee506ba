"""Writes a random model as its maker or mlx-lm lays it out, and has transformers load it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from family_shapes import Case, Config, RandomWeights, text_of
from safetensors.torch import load_file, save_file

Weights = dict[str, torch.Tensor]

TOKENIZER = Path(__file__).with_name("cases") / "llama-hf"
# Tensors of a maker's checkpoint that a text engine must pass over.
UNUSED = {
    "qwen3_5": ["model.visual.pos_embed.weight", "mtp.fc.weight"],
    "qwen3_next": ["mtp.fc.weight"],
    "qwen3_vl_moe": ["model.visual.pos_embed.weight"],
    "qwen4_exp": ["model.visual.pos_embed.weight", "mtp.fc_hidden.weight"],
    "gemma4": ["model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight"],
    "glm4_moe": ["model.layers.3.eh_proj.weight"],
    "nemotron_h": ["mtp.layers.0.eh_proj.weight"],
}


def model_class(config: Config) -> Any:
    if config["model_type"] == "qwen3_vl_moe":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_checkpoint(
    case: Case, config: Config, run: int, scratch: Path
) -> tuple[Config, Weights]:
    """The config and the tensors of the published checkpoint. Its floats are exact in bf16."""
    has_tower = "vision_config" in config
    fields = json.loads(json.dumps(config if has_tower else text_of(config)))
    built = transformers.AutoConfig.for_model(**fields)
    model = model_class(config).from_config(built, dtype=torch.float32)
    random = RandomWeights(text_of(config), run)
    for key, tensor in model.state_dict().items():
        is_copy = key == "lm_head.weight" and built.tie_word_embeddings
        if tensor.is_floating_point() and not is_copy and ".visual." not in key:
            tensor.copy_(random.values(key, tensor))
    model.bfloat16().save_pretrained(scratch)
    saved = load_file(scratch / "model.safetensors")
    weights = {key: tensor.clone() for key, tensor in saved.items() if ".visual." not in key}
    if case.saved:
        return json.loads((scratch / "config.json").read_text()), weights
    for key in list(weights) if "text_config" in config else []:
        tensor = weights.pop(key)
        whole = re.sub(r"^model\.(language_model\.)?", "model.language_model.", key)
        weights[whole] = tensor.mT.contiguous() if has_tower and ".experts." in key else tensor
    return config, weights


def write_checkpoint(folder: Path, config: Config, weights: Weights, whole: bool = False) -> None:
    """`whole` adds what belongs to other parts of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    unused = UNUSED.get(config["model_type"], []) if whole else []
    extra = {name: torch.ones(4, 4).bfloat16() for name in unused}
    save_file(weights | extra, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    for file in TOKENIZER.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)


def load_in_transformers(config: Config, weights: Weights, scratch: Path) -> Any:
    write_checkpoint(scratch, config, weights)
    model, report = model_class(config).from_pretrained(
        scratch,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["unexpected_keys"] or any(".visual." not in key for key in report["missing_keys"]):
        raise RuntimeError(f"transformers does not take the weights: {report}")
    for name, buffer in model.named_buffers():
        if name.endswith("embed_scale"):  # Gemma's is rounded to the type of its weights.
            buffer.copy_(buffer.bfloat16())
    return model


def numbered(weights: Weights) -> Weights:
    """Each matrix holds its elements' numbers, which show where a converter moves them."""
    result, start = dict(weights), 0
    for key, tensor in weights.items():
        if is_matrix(key, tensor):
            result[key] = torch.arange(start, start + tensor.numel()).float().reshape(tensor.shape)
            start += tensor.numel()
    if start >= 2**24:
        raise RuntimeError("floats cannot number so many weights")
    return result


def is_matrix(key: str, tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and "conv1d" not in key


def with_values(weights: Weights, changes: list[tuple[np.ndarray, np.ndarray]]) -> Weights:
    """Each change gives the numbers of some elements, and their new values."""
    matrices = {key: tensor for key, tensor in weights.items() if is_matrix(key, tensor)}
    flat = torch.cat([tensor.float().flatten() for tensor in matrices.values()])
    for numbers, values in changes:
        flat.numpy()[numbers.astype(int).flatten()] = values.flatten()
    parts = flat.split([tensor.numel() for tensor in matrices.values()])
    return weights | {
        key: part.reshape(tensor.shape).clone()
        for (key, tensor), part in zip(matrices.items(), parts, strict=True)
    }


def convert_with_mlx(original: Path, weights: Weights, folder: Path) -> Weights:
    """Returns the values that the quantized checkpoint holds, under the original's names."""
    import mlx.core as mx
    from mlx_lm import convert
    from mlx_lm.utils import load_model

    convert(str(original), str(folder), quantize=True)
    (folder / "README.md").unlink(missing_ok=True)
    model, _ = load_model(folder)
    places = model.sanitize({k: mx.array(t.float().numpy()) for k, t in numbered(weights).items()})
    changes = []
    for path, module in model.named_modules():
        if "scales" in module:
            factors = (part.astype(mx.float32) for part in (module.scales, module.biases))
            values = mx.dequantize(
                module.weight, *factors, group_size=module.group_size, bits=module.bits
            )
            changes.append((np.array(places[path + ".weight"]), np.array(values)))
    return with_values(weights, changes)
