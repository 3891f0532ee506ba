"""Runs check.py on every backend, in every tier, and with each fast path switched off."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).with_name("check.py")
SWITCHES = ["MOERUN_FUSED_MOE=0", "MOERUN_GROUPED_MOE=0"]


@pytest.fixture(params=["safetensors and MLX", "GGUF and makers' formats", "newer families"])
def cases(request, file_cases, family_cases):
    if "families" in request.param:
        return family_cases
    return file_cases if "GGUF" in request.param else CHECK.parent


def check(moerun, cases, device, setting=""):
    environment = {name: value for name, value in os.environ.items() if "MOERUN_" not in name}
    environment.update(pair.split("=") for pair in setting.split())
    result = subprocess.run(
        [sys.executable, CHECK, moerun, "--device", device, "--cases", cases],
        env=environment,
        capture_output=True,
        text=True,
    )
    problems = [line for line in result.stdout.splitlines() if not line.startswith("ok")]
    assert result.returncode == 0, "\n".join([*problems, result.stderr])


def test_reference(moerun, cases):
    check(moerun, cases, "reference")


# A device runs its highest tier by default.
@pytest.mark.parametrize("setting", ["", "MOERUN_KERNEL_TIER=portable", *SWITCHES])
def test_cpu(moerun, cases, setting):
    check(moerun, cases, "cpu", setting)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is a tier of x86-64")
def test_cpu_without_avx512(moerun, cases):
    check(moerun, cases, "cpu", "MOERUN_KERNEL_TIER=avx2")


@pytest.mark.parametrize(
    "setting", ["", "MOERUN_KERNEL_TIER=sm80", "MOERUN_KERNEL_TIER=portable", *SWITCHES]
)
def test_cuda(moerun, cases, gpu, setting):
    check(moerun, cases, "cuda", setting)
