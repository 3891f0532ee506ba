"""Under `ulimit -v` or `ulimit -d`, a model is planned within the limit, or refused by its size."""

import os
import subprocess
from pathlib import Path

import pytest
from serving import COMPLETIONS, Server

CONFIG = Path(__file__).resolve().parents[2] / "configs/granite-3.1-1b-a400m.json"
MODEL = ["--synthetic", CONFIG, "--device", "cpu"]

pytestmark = pytest.mark.skipif(
    any(name.endswith("SAN_OPTIONS") for name in os.environ), reason="a sanitizer maps terabytes"
)


@pytest.fixture(params=["-v", "-d"])
def limited(request, moerun, tmp_path):
    """The program, with 600 MiB more than the stacks of a thread for each core."""
    kb = (600 + 8 * (os.cpu_count() or 1)) << 10
    script = tmp_path / "limited"
    script.write_text(f'#!/bin/sh\nulimit {request.param} {kb}\nexec "{moerun}" "$@"\n')
    script.chmod(0o755)
    return script


def test_the_cache_fits_the_limit(limited):
    with Server(limited, *MODEL, "--layers", 4) as server:
        answer = server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2})
        assert answer.json["usage"]["completion_tokens"] == 2


def test_weights_past_the_limit_are_refused_by_size(limited):
    command = [limited, "serve", *MODEL, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "does not fit in memory" in result.stderr
