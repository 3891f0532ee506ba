"""The files of a small model on a mock hub, and a user who downloads them."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mock_hub import MODEL, MockHub, digest

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SHARD = SHARDS[0]
STORED_SHARD = f"/lfs/{SHARD}"
INDEX = "model.safetensors.index.json"
HALF = 150_000


def index_of(*names: str) -> bytes:
    return json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(names)}}).encode()


TEXT = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    "special_tokens_map.json": b"{}",  # Shares a blob with the file above.
    "chat_template.jinja": b"",
    "tokenizer_config.json": '{"eos_token": "終"}\r\n'.encode(),
    "tokenizer.json": b'{"model": {}}',
}
WHOLE = TEXT | {name: random.Random(name).randbytes(2 * HALF) for name in SHARDS}
WHOLE[INDEX] = index_of(*SHARDS, SHARD)
UNREAD = {
    name: name.encode()
    for name in [
        "README.md",
        "vocab.json",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "model-00001-of-00003.safetensors",
        "onnx/model.onnx",
        "original/model.safetensors",
    ]
}


class User:
    """Someone with a home folder of their own, whose HF_ENDPOINT is the mock."""

    def __init__(self, program: Path, home: Path, hub: MockHub) -> None:
        self.program = program
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.folder = self.cache / "models--maker--tiny-model"
        self.env = {k: v for k, v in os.environ.items() if k.endswith("SAN_OPTIONS")}
        self.env |= {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(
        self,
        files: str = "all",
        model: str = MODEL,
        stderr: int = subprocess.PIPE,
        prepare: Callable[[], None] | None = None,
        **env: str,
    ) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.program, model, files],
            env=self.env | env,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            preexec_fn=prepare,
            text=True,
        )

    def finish(self, process: subprocess.Popen[str], status: int = 0) -> Path:
        out, self.said = process.communicate(timeout=60)
        assert process.returncode == status, self.said
        return Path(out.strip())

    def locate(self, *args: Any, **env: Any) -> Path:
        return self.finish(self.start(*args, **env))

    def refusal(self, *args: Any, **env: Any) -> str:
        self.finish(self.start(*args, **env), status=1)
        return self.said

    def python(self, code: str, **env: str) -> str:
        command = [sys.executable, "-c", f"from huggingface_hub import *; M = {MODEL!r}; {code}"]
        env = self.env | {"HF_HUB_DISABLE_XET": "1"} | env
        return subprocess.check_output(command, env=env, text=True, timeout=120).strip()

    def partial(self) -> Path:
        return self.folder / "blobs" / f"{digest(SHARD, WHOLE[SHARD])}.incomplete"


def downloads(hub: MockHub) -> list[str]:
    return [r.path.rsplit("/", 1)[1] for r in hub.requests if "/resolve/" in r.path]
