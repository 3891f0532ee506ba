"""benchmarks/synthetic_gguf.py writes files that run as real ones do."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf_model import GgufModel, gguf

ROOT = Path(__file__).resolve().parents[2]
SMALL = {"vocab_size": 512, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 256, "moe_intermediate_size": 256, "mamba_n_heads": 8}
SMALL |= {"shared_expert_intermediate_size": 256, "linear_num_value_heads": 16}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts"], 16)
CONFIGS = ["gpt-oss-20b", "granite-4.0-h-tiny", "lfm2-8b-a1b", "llama-4-scout-17b-16e"]
CONFIGS += ["mixtral-8x7b", "phi-3.5-moe", "qwen3-30b-a3b", "qwen3.5-35b-a3b"]


@pytest.fixture
def write(tmp_path):
    def write(name, recipe, layers=4, **fields):
        config = json.loads((ROOT / f"configs/{name}.json").read_text())
        config.get("text_config", config).update(SMALL | fields)
        (tmp_path / "config.json").write_text(json.dumps(config))
        command = [sys.executable, ROOT / "benchmarks/synthetic_gguf.py", "config.json", "a.gguf"]
        command += ["--recipe", recipe, "--layers", str(layers)]
        subprocess.run(command, cwd=tmp_path, check=True)
        return tmp_path / "a.gguf"

    return write


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_finite_and_routing_is_even(moerun, write, logits, name):
    file = write(name, "Q4_K_M", layers=6, num_experts_per_tok=2)
    assert np.isfinite(logits(file)).all()
    command = [moerun, "bench", file, "-p", "0", "-n", "4", "--streams", "8", "--device", "cpu"]
    line = json.loads(subprocess.check_output([*command, "--json"]))
    by_chance = 16 * (1 - (1 - 2 / 16) ** 8)
    assert line["experts_per_step"] > 0.85 * by_chance


@pytest.mark.parametrize(
    ("recipe", "width", "gate", "down", "others"),
    [
        ("Q4_0", 256, {"Q4_0"}, {"Q4_0"}, {"Q4_0"}),
        ("Q4_K_M", 256, {"Q4_K"}, {"Q4_K", "Q6_K"}, {"Q4_K", "Q6_K"}),
        ("Q4_K_M", 96, {"Q4_K"}, {"Q5_0", "Q8_0"}, {"Q4_K", "Q6_K"}),
        ("UD-Q4_K_XL", 256, {"Q4_K"}, {"Q5_K", "Q6_K"}, {"Q8_0"}),
        ("UD-Q4_K_XL", 96, {"Q4_K"}, {"Q5_1", "Q8_0"}, {"Q8_0"}),
    ],
)
def test_a_recipes_types_and_values(write, recipe, width, gate, down, others):
    model = GgufModel.read(write("qwen3-30b-a3b", recipe, moe_intermediate_size=width))
    found = {"gate": set(), "down": set(), "others": set()}
    for name, (data, kind) in model.tensors.items():
        if kind.name != "F32":
            role = "down" if "down" in name else "gate" if "_exps" in name else "others"
            found[role].add(kind.name)
        if kind.name != "F32" and name.startswith("blk."):
            values = gguf.dequantize(data, kind)
            assert values.std() == pytest.approx(0.004, rel=0.1), name
            assert abs(values.mean()) < 1e-4, name
    assert found == {"gate": gate, "down": down, "others": others}
