"""GGUF files for tests to change, read and written by the `gguf` package."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType


@dataclass
class GgufModel:
    keys: dict[str, Any] = field(default_factory=dict)
    # A quantized tensor's rows are bytes.
    tensors: dict[str, tuple[np.ndarray, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        reader = gguf.GGUFReader(path)
        return cls(
            {key: entry.contents() for key, entry in reader.fields.items() if key[:5] != "GGUF."},
            {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors},
        )

    def set_floats(self, name: str, values: Any) -> None:
        self.tensors[name] = np.asarray(values, np.float32), Type.F32

    def rename(self, old: str, new: str) -> None:
        """Changes that part of every key and tensor's name."""
        self.keys = {key.replace(old, new): value for key, value in self.keys.items()}
        self.tensors = {name.replace(old, new): t for name, t in self.tensors.items()}

    def save(self, path: Path, alignment: int = 32, **splitting: Any) -> Path:
        """Returns the first file."""
        keys = dict(self.keys)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **splitting)
        writer.add_custom_alignment(alignment)
        for key, value in keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        path.parent.mkdir(parents=True, exist_ok=True)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(writer.format_shard_names(path)[0])


def random_blocks(kind: Any, *shape: int, seed: int = 0) -> np.ndarray:
    """Random bytes, less the blocks that would have a value that is not finite."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = np.random.default_rng(seed).integers(0, 256, (2 * count + 16, size), np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] &= 0x7F  # Its scales have no sign.
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return np.reshape(blocks[finite][:count], (*shape[:-1], -1))
