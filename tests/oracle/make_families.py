#!/usr/bin/env python3
"""Write the cases of families.tar.xz: tiny checkpoints, transformers' logits, and their limits.

    make_families.py OUT [--only NAME ...] [--seed N] [--gguf SOURCE QUANTIZER]

Needs what `make test-real` installs. README.md says what the cases hold, and how to pack them.
"""

import argparse
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from check import FILES, LONG_DECODE
from family_files import convert_with_mlx, load_in_transformers, random_checkpoint, write_checkpoint
from family_gguf import SPAN, LlamaCpp, wide_config
from family_limits import choose_ids, measure
from family_shapes import CASES, small_config

# In three slots, the last two take over used ones, and two pass position 64 side by side.
INPUTS = {"short": [80], "batch": [70, 19, 6, 1, 67]}
ATTEMPTS = 8
MLX_GROUP = 64


def stored_rows(kind: str, lengths: list[int]) -> list[int]:
    """The rows whose logits are kept, where keeping all would take too much room."""
    total = sum(lengths)
    if kind == "long":  # Every decoded token, and a spread of others.
        return [*range(12, total - LONG_DECODE, 16), *range(total - LONG_DECODE, total)]
    if kind == "short":
        return list(range(total))
    # Stale state shows at the start of a sequence, and mixed-up pages at its end.
    return [
        sum(lengths[:index]) + position
        for index, length in enumerate(lengths)
        for position in range(length)
        if position in (0, 1, 2, 16, 33, 48) or position >= length - 3
    ]


def write_expectations(folder: Path, model: Any, inputs: dict[str, list[int]]) -> None:
    """`inputs` gives the lengths of the sequences of each kind."""
    entries = []
    for kind, lengths in inputs.items():
        rows = stored_rows(kind, lengths)
        for _ in range(ATTEMPTS):
            print(folder.name, kind, flush=True)
            sequences = [choose_ids(model, length) for length in lengths]
            if measured := measure(model, sequences, rows):
                break
        else:
            raise RuntimeError(f"{folder.name} is too sensitive to rounding; try another seed")
        logits, limits = measured
        ids_file, logits_file = FILES[kind]
        (folder / ids_file).write_text("".join(" ".join(map(str, ids)) + "\n" for ids in sequences))
        np.save(folder / logits_file, logits)
        entry = limits | ({"rows": rows} if len(rows) < sum(lengths) else {})
        entries.append(f' "{kind}": {json.dumps(entry)}')
    (folder / "limits.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def make(name: str, out: Path, scratch: Path) -> None:
    case = CASES[name]
    original, converted = out / f"{name}-hf", out / f"{name}-mlx"
    for folder in (original, converted):
        shutil.rmtree(folder, ignore_errors=True)
    config, weights = random_checkpoint(case, small_config(case, {}), MLX_GROUP, scratch / "saved")
    write_checkpoint(original, config, weights, whole=not case.saved)
    model = load_in_transformers(config, weights, scratch / "exact")
    write_expectations(original, model, INPUTS | ({"long": [case.long]} if case.long else {}))
    if case.mlx:
        weights = convert_with_mlx(original, weights, converted)
        write_expectations(
            converted, load_in_transformers(config, weights, scratch / "mlx"), INPUTS
        )


def make_gguf(name: str, out: Path, scratch: Path, llama_cpp: LlamaCpp) -> None:
    case = dataclasses.replace(CASES[name], saved=False)
    config, weights = random_checkpoint(case, wide_config(case), SPAN, scratch / "saved")
    file = out / f"{name}-{case.gguf}/model.gguf"
    file.parent.mkdir(parents=True, exist_ok=True)
    plain = llama_cpp.convert(config, weights, scratch / "plain.gguf", "bf16")
    if case.gguf == "BF16":
        shutil.copyfile(plain, file)
    else:
        llama_cpp.quantize(plain, file, case.gguf)
    values = llama_cpp.values(config, weights, file, scratch)
    model = load_in_transformers(config, values, scratch / file.parent.name)
    write_expectations(file.parent, model, {"short": [48]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--gguf",
        nargs=2,
        type=Path,
        metavar=("SOURCE", "QUANTIZER"),
        help="write the GGUF cases instead, with llama.cpp's source folder and llama-quantize",
    )
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name in args.only:
        torch.manual_seed(args.seed)
        with tempfile.TemporaryDirectory() as scratch:
            if not args.gguf:
                make(name, args.out, Path(scratch))
            elif CASES[name].gguf:
                make_gguf(name, args.out, Path(scratch), LlamaCpp(*args.gguf))


if __name__ == "__main__":
    main()
