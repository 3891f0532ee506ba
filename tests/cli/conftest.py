"""The program, run as a user would in a folder of the test's own."""

import os
import shutil
import subprocess

import pytest
from commands import CASE, edit_json


@pytest.fixture
def run(moerun, tmp_path):
    """Runs the program in the test's folder, and checks its exit status."""

    clean = {name: value for name, value in os.environ.items() if not name.startswith("MOERUN_")}
    clean |= {"HF_HUB_OFFLINE": "1", "XDG_CONFIG_HOME": str(tmp_path)}

    def run(*args, status=0, env=None, typed=b""):
        result = subprocess.run(
            [moerun, *map(str, args)],
            input=typed,
            capture_output=True,
            cwd=tmp_path,
            env=clean | (env or {}),
            timeout=120,
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return name

    return write


@pytest.fixture
def model(tmp_path):
    """A copy of the checkpoint, for a test to change."""
    return shutil.copytree(CASE, tmp_path / "my modèl", copy_function=shutil.copyfile)


@pytest.fixture
def endless_model(model):
    """Has no stop token, given a template without one."""
    edit_json(model / "config.json", eos_token_id=None, max_position_embeddings=100_000)
    edit_json(model / "tokenizer_config.json", eos_token=None)
    return model
