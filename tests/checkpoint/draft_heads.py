"""Gives the oracle's checkpoints a draft head, under their makers' names."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from model_folder import CASES, ModelFolder, Tensor

EXPECTED = CASES.parent / "draft-logits.npz"
# Where the first two drafts' logits are kept: at the start, and around the end of a page.
POSITIONS = [1, 2, 3, 40, 62, 63, 64, 65, 76]
HIDDEN = 128


@dataclass
class Head:
    join: str
    embedding_norm: str
    hidden_norm: str
    norm: str
    layers: dict[str, str]  # By a pattern for the start of the model's names, after "layers.".
    gain_offset: int = 0  # What a norm adds to its stored gain.


def qwen_head(layer: str) -> Head:
    norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    return Head("mtp.fc", *norms, {layer: "mtp.layers.0."}, gain_offset=1)


def numbered_head(scope: str, norm: str, layers: dict[str, str]) -> Head:
    return Head(scope + "eh_proj", scope + "enorm", scope + "hnorm", norm, layers)


HEADS = {
    "qwen3_5_moe": qwen_head("1."),
    "qwen3_5": qwen_head("1."),
    "qwen3_next": qwen_head("1.(?!mlp)|2.(?=mlp)"),
    "glm4_moe": numbered_head(
        "model.layers.3.", "model.layers.3.shared_head.norm", {"2.": "model.layers.3."}
    ),
    "nemotron_h": numbered_head(
        "mtp.layers.0.",
        "mtp.layers.1.final_layernorm",
        {"3.": "mtp.layers.0.", "4.": "mtp.layers.1."},
    ),
}


def own_values(head: Head) -> dict[str, np.ndarray]:
    """The tensors that no layer has. RandomState's numbers are the same in every numpy."""
    random = np.random.RandomState(20)
    values = {head.join: random.normal(0, (2 * HIDDEN) ** -0.5, (HIDDEN, 2 * HIDDEN))}
    for norm in (head.embedding_norm, head.hidden_norm, head.norm):
        values[norm] = random.uniform(0.4, 1.6, HIDDEN) - head.gain_offset
    return {name + ".weight": array.astype(np.float32) for name, array in values.items()}


def negated(bf16: bytes) -> bytes:
    return (np.frombuffer(bf16, np.uint16) ^ np.uint16(0x8000)).tobytes()


def with_head(family: str, family_cases: Path, path: Path) -> ModelFolder:
    """Its layers are the model's last, with their results negated."""
    case = CASES / f"{family}-hf"
    model = ModelFolder(case if case.exists() else family_cases / case.name, path)
    head = HEADS[family]
    for name, tensor in list(model.tensors.items()):
        for pattern, scope in head.layers.items():
            if found := re.fullmatch(rf"(?:model|backbone).*\.layers\.(?:{pattern})(.*)", name):
                data = negated(tensor.data) if re.search("o_proj|down_proj", name) else tensor.data
                model.tensors[scope + found[1]] = Tensor("BF16", tensor.shape, data)
    for name, values in own_values(head).items():
        model.tensors[name] = Tensor("F32", list(values.shape), values.tobytes())
    model.save()
    return model
