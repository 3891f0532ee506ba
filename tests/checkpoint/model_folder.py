"""Copies of the oracle's checkpoints, for tests to change and to save in other ways."""

import json
import shutil
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

CASES = Path(__file__).resolve().parents[1] / "oracle/cases"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = "model-{:05}-of-{:05}.safetensors"


@dataclass
class Tensor:
    dtype: str
    shape: list[int]
    data: bytes


def split_file(content: bytes) -> tuple[dict[str, Any], bytes]:
    """The header and the data of a safetensors file."""
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


def join_file(header: str, data: bytes, misalignment: int = 0) -> bytes:
    text = header.encode()
    text += b" " * ((misalignment - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + data


def read_tensors(folder: Path) -> dict[str, Tensor]:
    header, data = split_file((folder / WEIGHTS).read_bytes())
    return {
        name: Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def file_of(tensors: dict[str, Tensor], misalignment: int = 0) -> bytes:
    """The data is in the order of the dictionary."""
    ends = accumulate(len(tensor.data) for tensor in tensors.values())
    header = {
        name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": [end - len(t.data), end]}
        for (name, t), end in zip(tensors.items(), ends, strict=True)
    }
    return join_file(json.dumps(header), b"".join(t.data for t in tensors.values()), misalignment)


class ModelFolder:
    def __init__(self, case: str | Path, path: Path) -> None:
        self.path = Path(shutil.copytree(CASES / case, path, copy_function=shutil.copyfile))
        self.config_file = path / "config.json"
        self.weights = path / WEIGHTS
        self.index = path / INDEX
        self.tensors = read_tensors(path)

    def configure(self, *removed: str, **fields: Any) -> None:
        """Changes the fields of the text model."""
        config = json.loads(self.config_file.read_text())
        text = config.get("text_config", config)
        for key in removed:
            del text[key]
        text.update(fields)
        self.config_file.write_text(json.dumps(config))

    def save(self, misalignment: int = 0) -> None:
        self.weights.write_bytes(file_of(self.tensors, misalignment))

    def save_last(self, name: str, tensor: Tensor | None = None) -> None:
        """Saves with that tensor, or a new one of that name, at the end of the file."""
        old = self.tensors.pop(name, None)
        self.tensors[name] = tensor or old or Tensor("F32", [1], b"\0\0\x80\x3f")
        self.save()

    def shard(self, count: int = 3, indexed: bool = True, pattern: str = SHARD) -> list[Path]:
        self.weights.unlink()
        self.index.unlink(missing_ok=True)
        names = list(self.tensors)
        files = [self.path / pattern.format(i + 1, count) for i in range(count)]
        places: dict[str, str] = {}
        for i, file in enumerate(files):
            file.write_bytes(file_of({name: self.tensors[name] for name in names[i::count]}))
            places |= dict.fromkeys(names[i::count], file.name)
        if indexed:
            self.write_index(places)
        return files

    def write_index(self, places: dict[str, str]) -> None:
        self.index.write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
