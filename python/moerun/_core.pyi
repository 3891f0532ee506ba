from typing import Literal

import numpy as np
from numpy.typing import NDArray

version: str

class Error(RuntimeError): ...
class Prompt: ...

class Stream:
    def advance(
        self,
    ) -> tuple[
        list[tuple[Literal["content", "reasoning", "tool_call"], str, str]],
        Literal["", "stop", "max_tokens", "context", "cancelled"],
        int,
        int,
        int,
        int,
        int,
    ]: ...
    def cancel(self) -> None: ...

class Runner:
    def __init__(
        self,
        model: bytes,
        device: str,
        quantize: str | None,
        context: int | None,
        threads: int,
        parallel: int,
        chat_template: bytes | None,
        gpu_memory: str | None,
        cache_type: str,
        draft: str,
        /,
    ) -> None: ...
    def info(self) -> tuple[str, str, str, int, int]: ...
    def tokenize(self, text: bytes, add_special: bool, /) -> list[int]: ...
    def detokenize(self, tokens: list[int], /) -> str: ...
    def token_prompt(self, tokens: list[int], /) -> Prompt: ...
    def chat_prompt(self, request: bytes, schema: str | None, /) -> Prompt: ...
    def constrain(self, prompt: Prompt, schema: str, /) -> None: ...
    def reply(
        self,
        prompt: Prompt,
        parameters: dict[str, float],
        top_k: int | None,
        seed: int | None,
        max_tokens: int | None,
        stops: list[str],
        /,
    ) -> Stream: ...
    def score(
        self,
        prompt: Prompt,
        logprobs: NDArray[np.float32] | None,
        logits: NDArray[np.float32] | None,
        /,
    ) -> None: ...
