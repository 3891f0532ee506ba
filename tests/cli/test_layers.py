"""Includes point down the layers."""

import re

import pytest
from commands import ROOT

SUFFIXES = {".cpp", ".h", ".cu", ".cuh", ".in"}
LAYERS = ["base", "checkpoint", "text", "model", "backend", "engine", "bench", "runner"]
LAYERS += ["api", "server", "cli"]


def test_every_folder_is_a_layer():
    assert {path.name for path in (ROOT / "src").iterdir() if path.is_dir()} == set(LAYERS)


@pytest.mark.parametrize(
    ("folder", "highest"), [*((f"src/{layer}", layer) for layer in LAYERS), ("python", "runner")]
)
def test_no_file_includes_a_higher_layer(folder, highest):
    higher = LAYERS[LAYERS.index(highest) + 1 :]
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in SUFFIXES]
    assert files
    faults = [
        f"{path.relative_to(ROOT)} includes {name}"
        for path in files
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M)
        if name.split("/")[0] in higher or ".." in name
    ]
    assert not faults
