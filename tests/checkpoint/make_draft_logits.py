#!/usr/bin/env python3
"""States the draft heads in PyTorch, and writes their logits: make_draft_logits.py FAMILY_CASES.

A head's layers run as a model of their own in transformers. As in the makers' engines, and unlike
in moerun, its position i pairs the stream at i with token i + 1.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from draft_heads import EXPECTED, HEADS, POSITIONS, with_head
from safetensors.torch import load_file, save_file

Weights = dict[str, torch.Tensor]


def load(config: dict[str, Any], weights: Weights, folder: Path) -> Any:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise RuntimeError(f"transformers lacks weights: {report}")
    return model


def layers_as_model(family: str, config: dict[str, Any], weights: Weights, folder: Path) -> Any:
    head = HEADS[family]
    config = json.loads(json.dumps(config))
    text = config.get("text_config", config)
    text["num_hidden_layers"] = len(head.layers)
    if family == "nemotron_h":
        text["hybrid_override_pattern"] = "*E"
    elif family == "glm4_moe":
        text["first_k_dense_replace"] = 0
    else:
        text |= {"layer_types": ["full_attention"], "mlp_only_layers": []}
    body = next(name for name in weights if ".embed" in name).split("embed")[0]
    own = {name: tensor for name, tensor in weights.items() if re.search("embed|lm_head", name)}
    own[body + ("norm_f" if family == "nemotron_h" else "norm") + ".weight"] = weights[
        head.norm + ".weight"
    ].clone()
    for number, scope in enumerate(head.layers.values()):
        for name in filter(lambda name: name.startswith(scope), weights):
            own[f"{body}layers.{number}.{name.removeprefix(scope)}"] = weights[name].clone()
    return load(config, own, folder)


def draft_logits(family: str, family_cases: Path, scratch: Path) -> np.ndarray:
    """[POSITIONS, 2 drafts, vocabulary]"""
    head = HEADS[family]
    folder = with_head(family, family_cases, scratch / "whole").path
    config = json.loads((folder / "config.json").read_text())
    weights = load_file(folder / "model.safetensors")
    model = load(config, weights, scratch / "model")
    layers = layers_as_model(family, config, weights, scratch / "layers")
    text = config.get("text_config", config)
    epsilon = text.get("rms_norm_eps") or text["layer_norm_epsilon"]

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        gain = weights[name + ".weight"] + head.gain_offset
        return gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)

    def run_head(tokens: list[int], hidden: torch.Tensor) -> torch.Tensor:
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        if family == "glm4_moe":
            embedded[0] = 0
        joined = torch.cat(
            [norm(embedded, head.embedding_norm), norm(hidden, head.hidden_norm)], -1
        )
        x = joined @ weights[head.join + ".weight"].T
        return layers.base_model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1]

    ids = [int(word) for word in (folder / "ids.txt").read_text().split()]
    stream = model.base_model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
    rows = []
    for position in POSITIONS:
        tokens, hidden = ids[1 : position + 1], stream[:position]
        first = run_head(tokens, hidden)
        draft = int(model.lm_head(first).argmax())
        second = run_head([*tokens, draft], torch.cat([hidden, first[None]]))
        rows.append(model.lm_head(torch.stack([first, second])).numpy())
    return np.stack(rows)


def main() -> None:
    torch.set_grad_enabled(False)
    expected: dict[str, Any] = {}
    for family in HEADS:
        with tempfile.TemporaryDirectory() as scratch:
            expected[family] = draft_logits(family, Path(sys.argv[1]), Path(scratch))
    np.savez(EXPECTED, **expected)


if __name__ == "__main__":
    main()
