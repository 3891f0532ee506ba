"""Has llama.cpp's converter and quantizer write a tiny model."""

import importlib
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
from family_files import Weights, numbered, with_values, write_checkpoint
from family_shapes import Case, Config, small_config, text_of

SPAN = 256  # K types need rows of whole spans.


def wide_config(case: Case) -> Config:
    """The case's config as its maker would write it, with rows of whole spans."""
    text = text_of(small_config(case, {}))
    widths = {key: SPAN for key in text if key.endswith(("intermediate_size", "latent_size"))}
    changes: Config = {key: width for key, width in widths.items() if text[key]}
    changes |= {
        "hidden_size": SPAN,
        "linear_value_head_dim": 128 if "linear_key_head_dim" in text else None,
    }
    if pattern := text.get("hybrid_override_pattern"):  # GGUF has no dense layers among experts.
        changes |= {"hybrid_override_pattern": pattern.replace("-", "M"), "mlp_bias": False}
        changes |= {"use_bias": False, "mamba_proj_bias": False}
    if "hc_lowrank" in text:
        changes |= {"hc_lowrank": SPAN, "ple_embed_dim": 2 * SPAN}
    if case.model_type == "qwen3_vl_moe":  # Square stacks would not show which way they lie.
        changes |= {"moe_intermediate_size": 2 * SPAN}
    if "mlp_only_layers" in text:
        changes |= {"mlp_only_layers": []}
    return small_config(case, changes)


class LlamaCpp:
    def __init__(self, source: Path, quantizer: Path) -> None:
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        self.quantizer = quantizer
        self.gguf = importlib.import_module("gguf")
        self.converter = importlib.import_module("convert_hf_to_gguf")
        # It knows no such vocabulary, so it is told that it is like GPT-2's.
        text_model = importlib.import_module("conversion.base").TextModel
        text_model.get_vocab_base_pre = lambda *_: "gpt-2"
        for module, name in [
            ("gemma", "Gemma4Model"),
            ("glm", "Glm4MoeModel"),
            ("llama", "LlamaModel"),
            ("nemotron", "NemotronHModel"),
        ]:
            model = getattr(importlib.import_module("conversion." + module), name)
            model.set_vocab = text_model._set_vocab_gpt2

    def convert(self, config: Config, weights: Weights, file: Path, kind: str) -> Path:
        folder = file.with_suffix("")
        write_checkpoint(folder, config, weights)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["ab"] = vocabulary.pop(max(vocabulary, key=vocabulary.get))
        tokenizer["model"]["merges"] = [["a", "b"]]  # It insists on one.
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        sys.argv = ["convert", str(folder), "--outfile", str(file), "--outtype", kind]
        sys.argv += ["--model-name", "tiny"]
        if config["model_type"].startswith(("qwen3_5", "qwen3_next", "qwen4", "glm4", "nemotron")):
            sys.argv.append("--no-mtp")
        logging.disable(logging.WARNING)
        self.converter.main()
        return file

    def quantize(self, plain: Path, file: Path, recipe: str) -> None:
        subprocess.run([self.quantizer, plain, file, recipe, "1"], check=True, capture_output=True)

    def values(self, config: Config, weights: Weights, file: Path, scratch: Path) -> Weights:
        """What the file holds of the weights that it was made from."""
        numbers = self.convert(config, numbered(weights), scratch / "numbers.gguf", "f32")
        places = {tensor.name: tensor for tensor in self.gguf.GGUFReader(numbers).tensors}
        changes = [
            (
                np.array(places[tensor.name].data),
                self.gguf.dequantize(tensor.data, tensor.tensor_type),
            )
            for tensor in self.gguf.GGUFReader(file).tensors
            if tensor.tensor_type.name not in ("F32", "F16", "BF16")
        ]
        return with_values(weights, changes)
