"""A loaded model. This file checks the types of arguments, and the engine their values."""

import json
import logging
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol, Self, SupportsIndex, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from moerun import _core
from moerun._reply import Reply

Tokens = Iterable[SupportsIndex]

INT32 = range(-(2**31), 2**31)
UINT64 = range(2**64)


class PydanticClass(Protocol):
    def model_json_schema(self) -> dict[str, Any]: ...
    def model_validate_json(self, json_data: str, /) -> Any: ...


Schema = Mapping[str, Any] | PydanticClass


class Options(TypedDict, total=False):
    """How to sample a reply. What is absent or None comes from generation_config.json."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None


def whole(name: str, value: object, limits: range = INT32) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if (number := operator.index(value)) not in limits:
        raise ValueError(f"{name} is out of range: {number}")
    return number


def whole_or_none(name: str, value: object, limits: range = INT32) -> int | None:
    return None if value is None else whole(name, value, limits)


def real(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    value.encode()  # Raises for a lone surrogate.
    return value


def path_bytes(path: str | os.PathLike[str]) -> bytes:
    if b"\0" in (encoded := os.fsencode(path)):
        raise ValueError("a path cannot hold a NUL")
    return encoded


def token_list(tokens: Tokens) -> list[int]:
    if isinstance(tokens, bytes | bytearray):
        raise TypeError("bytes are neither a str nor token ids: decode them first")
    return [whole("a token id", token) for token in tokens]


def json_objects(name: str, items: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    listed = list(items)
    if not all(isinstance(item, Mapping) for item in listed):
        raise TypeError(f"{name} must be a list of dicts")
    return [dict(item) for item in listed]


def read_schema(schema: Schema | None) -> tuple[str | None, Callable[[str], Any]]:
    """Its JSON, and what turns an answer into a value."""
    if schema is None:
        return None, json.loads
    if isinstance(schema, Mapping):
        return json.dumps(dict(schema), allow_nan=False), json.loads
    if not hasattr(schema, "model_json_schema"):
        raise TypeError(f"schema must be a dict or a pydantic class, not {type(schema).__name__}")
    return json.dumps(schema.model_json_schema(), allow_nan=False), schema.model_validate_json


class Model:
    """A checkpoint folder or a Hugging Face id, loaded on a device. Threads may share it.

    The keywords mean what the command's flags do. `parallel` replies share steps, and further
    ones wait their turn.
    """

    def __init__(
        self,
        path_or_id: str | os.PathLike[str],
        *,
        device: str = "auto",
        quantize: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        parallel: int = 1,
        chat_template: str | os.PathLike[str] | None = None,
        gpu_memory: str | None = None,
        cache_type: str = "bf16",
        draft: str = "auto",
    ) -> None:
        self._open_runner: _core.Runner | None = _core.Runner(
            path_bytes(path_or_id),
            string("device", device),
            None if quantize is None else string("quantize", quantize),
            whole_or_none("context", context),
            whole_or_none("threads", threads) or 0,
            whole("parallel", parallel),
            None if chat_template is None else path_bytes(chat_template),
            None if gpu_memory is None else string("gpu_memory", gpu_memory),
            string("cache_type", cache_type),
            string("draft", draft),
        )
        self._name, self._device, why_no_gpu, self._context, self._vocab_size = self._runner.info()
        if why_no_gpu:
            logging.getLogger("moerun").warning("using the CPU: %s", why_no_gpu)

    def __repr__(self) -> str:
        return f"<moerun.Model {self.name!r} on {self.device}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The id, or the folder's name."""
        return self._name

    @property
    def device(self) -> str:
        """For people to read, as "cuda: NVIDIA H100, sm90"."""
        return self._device

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._context

    @property
    def vocab_size(self) -> int:
        """The length of a row of logits."""
        return self._vocab_size

    def close(self) -> None:
        """Frees the memory, as soon as the calls and replies that have begun end."""
        self._open_runner = None

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        """Recognises special tokens. `add_special` adds those around a text, such as a BOS."""
        return self._runner.tokenize(string("text", text).encode(), bool(add_special))

    def detokenize(self, tokens: Tokens) -> str:
        """The tokens' text, with U+FFFD for a part of a character."""
        return self._runner.detokenize(token_list(tokens))

    def generate(
        self, prompt: str | Tokens, *, schema: Schema | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Continues a text or token ids, with no chat template."""
        schema_text, parse = read_schema(schema)
        checked = self._runner.token_prompt(self._tokens(prompt))
        if schema_text is not None:
            self._runner.constrain(checked, schema_text)
        return self._reply(checked, options, parse)

    def chat(
        self,
        messages: str | Iterable[Mapping[str, Any]],
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Schema | None = None,
        think: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Answers one message of the user's, or a conversation in OpenAI's format."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        thinking = {} if think is None else {"enable_thinking": think}
        request = {
            "messages": json_objects("messages", messages),
            "tools": json_objects("tools", tools or []),
            "tool_choice": tool_choice,
            "reasoning_effort": reasoning_effort,
            "chat_template_kwargs": {**(chat_template_kwargs or {}), **thinking},
        }
        text = json.dumps(request, ensure_ascii=False, allow_nan=False)
        schema_text, parse = read_schema(schema)
        return self._reply(self._runner.chat_prompt(text.encode(), schema_text), options, parse)

    def logits(self, prompt: str | Tokens) -> NDArray[np.float32]:
        """[tokens, vocab_size], where row i predicts the token after token i."""
        tokens = self._tokens(prompt)
        checked = self._runner.token_prompt(tokens)
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        self._runner.score(checked, None, logits)
        return logits

    def score(self, prompt: str | Tokens) -> NDArray[np.float32]:
        """The natural log of the probability of each token but the first."""
        tokens = self._tokens(prompt)
        checked = self._runner.token_prompt(tokens)
        logprobs = np.empty(len(tokens) - 1, np.float32)
        self._runner.score(checked, logprobs, None)
        return logprobs

    @property
    def _runner(self) -> _core.Runner:
        if (runner := self._open_runner) is None:
            raise ValueError("the model is closed")
        return runner

    def _tokens(self, prompt: str | Tokens) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenize(prompt, add_special=True)
        return token_list(prompt)

    def _reply(self, prompt: _core.Prompt, options: Options, parse: Callable[[str], Any]) -> Reply:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        top_k = whole_or_none("top_k", given.pop("top_k", None))
        seed = whole_or_none("seed", given.pop("seed", None), UINT64)
        max_tokens = whole_or_none("max_tokens", given.pop("max_tokens", None))
        stop = given.pop("stop", [])
        stops = [string("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
        parameters = {name: real(name, value) for name, value in given.items()}
        return Reply(self._runner.reply(prompt, parameters, top_k, seed, max_tokens, stops), parse)
