"""Real models, for the real clients."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def download(repo):
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite_4():
    """Unlike SmolLM2, it takes tools."""
    return download("ibm-granite/granite-4.0-350m")
