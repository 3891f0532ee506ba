"""Includes point down the layers."""

import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"
LAYERS = ["base", "checkpoint", "text", "model", "backend", "engine", "runner"]
LAYERS += ["api", "server", "cli"]


def test_every_folder_is_a_layer():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == set(LAYERS)


def test_no_file_includes_a_higher_layer():
    faults = []
    for rank, layer in enumerate(LAYERS):
        files = [path for path in (SOURCE / layer).rglob("*") if path.is_file()]
        assert files
        for path in files:
            for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M):
                if name.split("/")[0] in LAYERS[rank + 1 :] or ".." in name:
                    faults.append(f"{path.relative_to(SOURCE)} includes {name}")
    assert not faults
