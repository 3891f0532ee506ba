"""Writes variants/: tiny random checkpoints of what the oracle lacks, with transformers' logits.

Needs torch. The weights are F16, and the logits are computed from them in f32.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("variants")
TOKENS = 24
TRUNK: dict[str, Any] = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GRANITE = {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 64,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 8,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "granite-dense": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granite-dense-mamba": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["mamba", "attention"], "mamba_proj_bias": True},
    ),
    "lfm2-biased": (
        "lfm2_moe",
        {
            "layer_types": ["conv", "full_attention"],
            "conv_bias": True,
            "num_dense_layers": 1,
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "use_expert_bias": False,
            "routed_scaling_factor": 2.5,
        },
    ),
    "llama4-interleaved": (
        "llama4_text",
        {
            "head_dim": 16,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 64,
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "no_rope_layers": [0, 1],
            "attention_chunk_size": 7,
            "floor_scale": 4,
            "use_qk_norm": False,
        },
    ),
    "qwen3_5-yarn": (
        "qwen3_5_moe_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 32,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 32,
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            "rope_parameters": YARN | {"rope_theta": 100.0, "partial_rotary_factor": 0.25},
        },
    ),
}


def published_tensors(model_type: str, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Puts the tensors of transformers' text model in the layout that the maker publishes."""
    for name, tensor in tensors.items():
        if model_type == "llama4_text":
            yield "language_model." + name, tensor
        elif model_type == "qwen3_5_moe_text":
            yield name.replace("model.", "model.language_model."), tensor
        elif ".experts." in name:
            projections = ["w1", "w3"] if name.endswith("gate_up_proj") else ["w2"]
            for expert, rows in enumerate(tensor):
                for projection, part in zip(projections, rows.chunk(len(projections)), strict=True):
                    yield f"{name.rpartition('.')[0]}.{expert}.{projection}.weight", part
        else:
            yield name, tensor


def write_variant(folder: Path, model_type: str, fields: dict[str, Any]) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(TRUNK | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tensors = dict(model.eval().named_parameters())
    for name, tensor in tensors.items():
        deviation = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3
        mean = 1 if name.endswith("norm.weight") else 0
        tensor.copy_(tensor.normal_(mean, deviation).half())
    ids = torch.randint(TRUNK["vocab_size"], (1, TOKENS))
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "logits.npy", model(ids, use_cache=False).logits[0].numpy())
    (folder / "ids.txt").write_text(" ".join(map(str, ids[0].tolist())) + "\n")
    stored = {name: t.half().contiguous() for name, t in published_tensors(model_type, tensors)}
    save_file(stored, folder / "model.safetensors")
    written = json.loads(config.to_json_string())
    if model_type.endswith("_text"):
        written = {"model_type": model_type.removesuffix("_text"), "text_config": written}
    (folder / "config.json").write_text(json.dumps(written, indent=1) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for variant, (family, changes) in VARIANTS.items():
            write_variant(FOLDER / variant, family, changes)
