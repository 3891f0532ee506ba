"""The tiny shape of each case of families.tar.xz, and weights under which every part matters."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Config = dict[str, Any]

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
STREAM = 0.125  # The size of the residual stream: small enough that a norm's epsilon shows.
END_OF_TEXT = 258


@dataclass(frozen=True)
class Case:
    source: str  # The real config that it shrinks.
    changes: Config
    model_type: str = ""  # If it is not the source's.
    # Whether it is the text model as transformers saves it, and not laid out as by its maker.
    saved: bool = False
    mlx: bool = True
    gguf: str = "Q4_K_M"  # The recipe, if llama.cpp converts it.
    long: int = 0  # Positions of the long input, if there is one.


COMMON: Config = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 128,
    "vocab_size": 259,
    "bos_token_id": 256,
    "eos_token_id": END_OF_TEXT,
    "pad_token_id": 256,
}
LINEAR, FULL = "linear_attention", "full_attention"
HYBRID: Config = {
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 64,
    "full_attention_interval": 2,
}
QWEN_EXPERTS: Config = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
SIGMOID_EXPERTS: Config = {
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
GLM: Config = SIGMOID_EXPERTS | {"num_hidden_layers": 3, "n_shared_experts": 2}
# The window and the cap are shrunk so that 80 positions and logits of about 1 meet them.
GEMMA: Config = {
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "layer_types": ["sliding_attention", FULL],
    "num_global_key_value_heads": 2,
    "sliding_window": 16,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 259,
}
NEMOTRON: Config = SIGMOID_EXPERTS | {
    "mamba_num_heads": 4,
    "n_groups": 2,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 128,
}
QWEN4: Config = HYBRID | {
    "hc_lowrank": 64,
    "indexer_budget": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3,
}

CASES = {
    "qwen3_5": Case("qwen3.5-27b", HYBRID | {"layer_types": [LINEAR, FULL]}),
    "qwen3_next": Case(
        "qwen3-next-80b-a3b",
        HYBRID | QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "granite": Case(
        "granite-3.1-1b-a400m",
        {
            "num_attention_heads": 2,
            "attention_multiplier": 0.2,
            "attention_bias": True,
            "mlp_bias": True,
            "num_local_experts": None,
            "num_experts_per_tok": None,
            "head_dim": None,
        },
        model_type="granite",
    ),
    "qwen3_vl_moe": Case(
        "qwen3-30b-a3b",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 192,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [12, 10, 10],
            },
        },
        model_type="qwen3_vl_moe",
    ),
    "glm4_moe": Case("glm-4.5-air", GLM | {"use_qk_norm": True}),
    "glm4_moe_air": Case("glm-4.5-air", GLM, saved=True, mlx=False, gguf=""),
    "minimax_m2": Case(
        "minimax-m2.7",
        {
            "rotary_dim": 32,
            "intermediate_size": 64,
            "num_local_experts": 5,
            "num_experts_per_tok": 3,
            "attn_type_list": [1, 1],
            "quantization_config": None,
            "auto_map": None,
        },
    ),
    "gemma4": Case(
        "gemma-4-26b-a4b",
        GEMMA | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gemma4_dense": Case("gemma-4-31b", GEMMA | {"global_head_dim": 128}, saved=True, mlx=False),
    "nemotron_h": Case(
        "nemotron-3-nano-30b-a3b",
        NEMOTRON | {"hybrid_override_pattern": "MEM*E", "num_hidden_layers": 5, "auto_map": None},
    ),
    "nemotron_h_latent": Case(
        "nemotron-3-super-120b-a12b",
        NEMOTRON
        | {
            "hybrid_override_pattern": "ME*-E",
            "num_hidden_layers": 5,
            "moe_latent_size": 64,
            "mlp_bias": True,
            "use_bias": True,
            "mamba_proj_bias": True,
            "auto_map": None,
        },
        saved=True,
    ),
    "qwen4_exp": Case(
        "qwen3.8-flash-next",
        QWEN4
        | QWEN_EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": [LINEAR, LINEAR, FULL],
            "ple_embed_dim": 640,
        },
        mlx=False,
        gguf="BF16",  # The converter's own, since the quantizer lacks the architecture.
    ),
    "qwen4_moe": Case(
        "qwen3.8-flash-next",
        QWEN4
        | QWEN_EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": [LINEAR, FULL, LINEAR],
            "hc_count": 3,
            "ple_layer_ids": [1, 3],
            "ngram_size": 4,
            "ple_embed_dim": 192,
            "ple_conv_kernel_size": 3,
            "norm_topk_prob": False,
            "output_gate_type": "silu",
        },
        model_type="qwen4_moe",
        saved=True,
        mlx=False,
        gguf="",
    ),
    "qwen4": Case(
        "qwen3.8-flash-next",
        QWEN4
        | {
            "layer_types": [LINEAR, FULL],
            "hc_count": 2,
            "indexer_n_heads": 16,
            "indexer_head_dim": 256,
            "ple_layer_ids": None,
        },
        model_type="qwen4",
        saved=True,
        mlx=False,
        gguf="",
        long=300,
    ),
}
ARCHITECTURES = {
    "granite": "GraniteForCausalLM",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}
TINY_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}


def text_of(config: Config) -> Config:
    text: Config = config.get("text_config", config)
    return text


def small_config(case: Case, changes: Config) -> Config:
    """A change to None removes the field."""
    config: Config = json.loads((CONFIGS / f"{case.source}.json").read_text())
    config.pop("vision_config", None)
    text = text_of(config)
    for key, value in (COMMON | case.changes | changes).items():
        text[key] = value
        if value is None:
            del text[key]
    if config["model_type"] == "gemma4":
        config["vocab_size"] = text["vocab_size"]  # mlx-lm reads it there.
    if case.model_type == "qwen3_vl_moe":
        del text["architectures"]
        tower = TINY_TOWER | {"deepstack_visual_indexes": [], "out_hidden_size": 16}
        config = {"text_config": text, "vision_config": tower, "tie_word_embeddings": False}
    if case.model_type:
        text["model_type"] = case.model_type + "_text"
        config["model_type"] = case.model_type
        config["architectures"] = [ARCHITECTURES.get(case.model_type, "")]
    return config


class RandomWeights:
    """Keeps activations near 1 inside a block, and each block's result near the stream's size.

    Every `run` values of a matrix's row are one of a few, so that the files compress.
    """

    def __init__(self, text: Config, run: int) -> None:
        self.text = text
        self.is_gemma = text["model_type"].startswith("gemma4")
        self.stream = 1 if self.is_gemma else STREAM  # Gemma's results pass norms.
        generator = torch.Generator().manual_seed(1)
        self.pool = torch.randn(251, run, generator=generator).bfloat16().float()

    def values(self, key: str, initial: torch.Tensor) -> torch.Tensor:
        if initial.ndim == 1 or "conv1d" in key:
            return self.vector(key, initial)
        deviation = self.gain(key) / math.sqrt(initial.shape[-1])
        if "embedding" in key or "embed_tokens" in key:
            multiplier = self.text.get("embedding_multiplier", 1)
            multiplier *= math.sqrt(initial.shape[-1]) if self.is_gemma else 1
            deviation = 1 if "ngram" in key else self.stream / multiplier
        run = self.pool.shape[1]
        if initial.shape[-1] % run or initial.shape[-2] < 16:
            return torch.randn_like(initial) * deviation
        picks = torch.randint(len(self.pool), (initial.numel() // run,))
        return self.pool[picks].reshape(initial.shape) * 2.0 ** round(math.log2(deviation))

    def gain(self, key: str) -> float:
        text = self.text
        if re.search(r"mix_weight_down|inject", key):
            return float(text["hc_count"])
        if "mix_weight_up" in key:
            return 2
        is_inner = "moe_latent_size" in text and ".experts." in key
        if is_inner or not re.search(r"o_proj|out_proj|down_proj|fc2_latent|value_proj", key):
            return 1
        gain = float(self.stream / text.get("residual_multiplier", 1))
        if re.search(r"\.experts\.|fc2_latent", key):
            gain *= 1.5 / text.get("routed_scaling_factor", 1)
        gain *= 1.5 if "o_proj" in key else 1
        return gain / 2 if "relu2" in text.values() and re.search("down|fc2", key) else gain

    def vector(self, key: str, initial: torch.Tensor) -> torch.Tensor:
        noise = torch.randn_like(initial)
        if "norm" in key:
            gains = (
                initial + (noise * 16).round().clamp(-40, 40) / 64
            )  # 1 + w is exact in bf16 too.
            sharpens = self.is_gemma and "q_norm" in key  # Its scores have no scale.
            return gains / math.sqrt(len(initial)) if sharpens else gains
        if key.endswith("dt_bias"):  # Heads remember from hundreds of tokens to a few.
            return torch.linspace(-5.5, -0.5, len(initial))
        if key.endswith("router.scale"):
            return (1 + noise * 0.4) * math.sqrt(len(initial))
        deviations_and_means = {
            "A_log": (0.3, -1),
            ".D": (0.5, 1.5),  # Keeps Mamba's output from cancelling, which its norm would magnify.
            "ple.conv1d.weight": (STREAM, 0),
            "conv1d.weight": (0.5, 0),
            "e_score_correction_bias": (0.2, 0),
            "per_expert_scale": (0.4, 1),
            "layer_scalar": (0.05, 0.6),
            "bias": (0.2 * self.gain(key), 0),
        }
        deviation, mean = next(v for end, v in deviations_and_means.items() if key.endswith(end))
        return noise * deviation + mean
