"""Which architectures cmake/cuda.cmake chooses, with stand-ins for nvcc and nvidia-smi."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CUDA_CMAKE = Path(__file__).resolve().parents[2] / "cmake/cuda.cmake"
KNOWN = {
    "12.4": "50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}
PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(probe NONE)
set(MOERUN_CUDA AUTO CACHE STRING "")
macro(enable_language)
endmacro()
macro(find_package)
endmacro()
include("{CUDA_CMAKE}")
if(MOERUN_HAS_CUDA)
  message(STATUS "chosen: ${{CMAKE_CUDA_ARCHITECTURES}}")
endif()
"""


@pytest.fixture
def configure(tmp_path):
    def configure(release, cards, *flags, compiles=True, **variables):
        programs = {
            "nvidia-smi": f"printf '%s\\n' {cards}" if cards else "echo 'No driver 5.1'; exit 9",
            "nvcc": f"""case $1 in
                --version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;
                --list-gpu-arch) printf 'compute_%s\\n' {KNOWN[release]} ;;
                *) echo 'unsupported GNU version' >&2; exit {0 if compiles else 1} ;;
                esac""",
        }
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        command = [shutil.which("cmake"), "-GNinja", "-S", tmp_path, "-B", tmp_path / "build"]
        result = subprocess.run(
            [*command, f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc", *flags],
            env={"PATH": f"{tmp_path}:{os.environ['PATH']}"} | variables,
            capture_output=True,
            text=True,
        )
        chosen = result.stdout.partition("chosen: ")[2].partition("\n")[0]
        return result.returncode, chosen, " ".join(result.stderr.split())

    return configure


@pytest.mark.parametrize(
    ("release", "cards", "chosen"),
    [
        ("13.0", "8.6", "86"),
        ("13.0", "12.0", "120"),
        ("13.0", "9.0", "90a-real"),
        ("13.0", "", "90a-real"),
        ("12.4", "7.0", "70"),
        ("12.4", "12.0", "89"),
        ("12.4", "10.0", "89"),
        ("13.0", "14.0", "89"),
        ("13.0", "8.9 8.6 8.9", "89;86"),
        ("13.0", "6.1 7.5 8.6", "86"),
    ],
)
def test_a_card_gets_code_that_nvcc_can_make(configure, release, cards, chosen):
    assert configure(release, cards) == (0, chosen, "")


@pytest.mark.parametrize(
    ("release", "cards", "compiles", "cause"),
    [
        ("13.0", "7.0", True, "compute capability 7.0"),
        ("12.4", "6.1", True, "compute capability 6.1"),
        ("12.4", "8.6", False, "unsupported GNU version"),
    ],
)
def test_an_obstacle_is_named(configure, release, cards, compiles, cause):
    status, chosen, said = configure(release, cards, compiles=compiles)
    assert (status, chosen) == (0, "")
    assert "Building without CUDA" in said and cause in said
    status, _, said = configure(release, cards, "-DMOERUN_CUDA=ON", compiles=compiles)
    assert status != 0 and cause in said


@pytest.mark.parametrize("cards", ["", "7.0", "8.6"])
def test_named_architectures_win(configure, cards):
    assert configure("13.0", cards, CUDAARCHS="89;90")[1] == "89;90a-real"
    assert configure("13.0", cards, "-DCMAKE_CUDA_ARCHITECTURES=80", CUDAARCHS="89")[1] == "80"
