"""Each name and config under which transformers saves a model gives the same logits."""

import json
import re
import subprocess

import numpy as np
import pytest
from model_folder import CASES, Tensor

TRUNK = re.compile(r"^(model\.|language_model\.)+")
TOWERS = re.compile("visual|vision|mtp")


def rename(model, new_name):
    model.tensors = {new_name(name): tensor for name, tensor in model.tensors.items()}
    model.save()


def wrap(model, trunk, head=""):
    rename(model, lambda name: (head if "lm_head" in name else trunk) + TRUNK.sub("", name))


def keep_text_alone(model):
    text = json.loads(model.config_file.read_text())["text_config"]
    model.config_file.write_text(json.dumps(text | {"tie_word_embeddings": False}))
    model.tensors = {name: t for name, t in model.tensors.items() if not TOWERS.search(name)}


@pytest.mark.parametrize("case", ["qwen3_5_moe-hf", "llama4-hf"])
@pytest.mark.parametrize("text_alone", [True, False])
@pytest.mark.parametrize(
    ("trunk", "head"),
    [
        ("model.", ""),
        ("model.language_model.", ""),
        ("language_model.model.", "language_model."),
        ("model.language_model.language_model.", ""),
    ],
)
def test_a_model_with_a_vision_tower(copy_of, logits, case, text_alone, trunk, head):
    model = copy_of(case)
    if text_alone:
        keep_text_alone(model)
    wrap(model, trunk, head)
    assert np.array_equal(logits(model.path), logits(CASES / case))


@pytest.mark.parametrize("case", ["qwen3_5_moe-hf", "llama4-hf"])
def test_a_text_model_is_quantized_to_a_whole_one(moerun, copy_of, logits, tmp_path, case):
    model = copy_of(case)
    keep_text_alone(model)
    wrap(model, "model.")
    subprocess.run([moerun, "quantize", model.path, tmp_path / "out", "--format", "q8"], check=True)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == case[:-3]
    assert np.array_equal(logits("out"), logits(CASES / case, "--quantize", "q8"))


@pytest.mark.parametrize("case", ["llama-hf", "granitemoehybrid-hf", "lfm2_moe-hf"])
def test_the_trunk_of_a_tied_model_alone(copy_of, logits, case):
    model = copy_of(case)
    wrap(model, "")
    assert np.array_equal(logits(model.path), logits(CASES / case))


def merge_experts(model):
    for first in [name for name in model.tensors if name.endswith(".experts.0.w1.weight")]:
        module = first.removesuffix(".0.w1.weight")
        count = sum(name.startswith(module) for name in model.tensors) // 3
        for merged, parts in {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}.items():
            names = [f"{module}.{e}.{part}.weight" for e in range(count) for part in parts]
            rows, columns = model.tensors[names[0]].shape
            data = b"".join(model.tensors.pop(name).data for name in names)
            model.tensors[f"{module}.{merged}"] = Tensor(
                "BF16", [count, rows * len(parts), columns], data
            )


GRANITE = {
    "moe.input_linear.weight": "moe.experts.gate_up_proj",
    "moe.output_linear.weight": "moe.experts.down_proj",
    "router.layer.": "router.",
}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mixtral-hf", {"block_sparse_moe": "mlp"}),
        ("phimoe-hf", {"block_sparse_moe": "mlp", ".gate.": ".router."}),
        ("granitemoe-hf", GRANITE),
        ("granitemoehybrid-hf", GRANITE),
        ("lfm2_moe-hf", {}),
    ],
)
def test_the_names_of_its_own_modules(copy_of, logits, case, changes):
    """As with save_original_format=False, or a state_dict that a trainer wrote."""
    model = copy_of(case)
    merge_experts(model)
    model.save()
    for old, new in changes.items():
        rename(model, lambda name, old=old, new=new: name.replace(old, new))
    assert np.array_equal(logits(model.path), logits(CASES / case))
