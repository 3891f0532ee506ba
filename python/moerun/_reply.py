"""One reply, which is computed as it is read."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from moerun import _core


@dataclass(frozen=True)
class Event:
    """A piece of the answer or of the reasoning, or a whole call of `tool`.

    The text of a call is its arguments, as a JSON object.
    """

    kind: Literal["content", "reasoning", "tool_call"]
    text: str
    tool: str = ""


class Reply:
    """Iterates over the answer in pieces. `Model.generate` and `Model.chat` make one.

    It holds its place in the model until it ends, is closed or is no longer referred to.
    """

    def __init__(self, stream: _core.Stream, parse: Callable[[str], Any]) -> None:
        self._parse = parse
        self._stream = stream
        self._lock = threading.RLock()  # A signal handler may close the reply.
        self._unread: deque[Event] = deque()
        self._texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        self._calls: list[tuple[str, Event]] = []
        self.finish: Literal["stop", "max_tokens", "context", "cancelled"] | None = None
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.reply_tokens = 0
        self.draft_tokens = 0
        self.kept_draft_tokens = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(event.text for event in self.events() if event.kind == "content")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def events(self) -> Iterator[Event]:
        """The rest of the reply, with its reasoning and tool calls."""
        try:
            while self._unread or self.finish is None:
                if self._unread:
                    yield self._unread.popleft()
                else:
                    self._advance()
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def read(self) -> str:
        """Waits for the end, and returns the whole answer."""
        deque(self.events(), maxlen=0)
        return "".join(self._texts["content"])

    def parse(self) -> Any:
        """Waits for the end, and returns the answer as the schema's class, or else as plain JSON.

        Raises a ValueError if the reply was cut off.
        """
        answer = self.read()
        if self.finish != "stop":
            raise ValueError(f"the answer is not whole: its finish is {self.finish!r}")
        return self._parse(answer)

    def close(self) -> None:
        """Cancels the reply, after the current step. Any thread may call it."""
        self._stream.cancel()
        self._advance()

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, as a message to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._texts["content"])}
        if self._texts["reasoning"]:
            message["reasoning_content"] = "".join(self._texts["reasoning"])
        if self._calls:
            message["tool_calls"] = [
                {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": call.tool, "arguments": call.text},
                }
                for call_id, call in self._calls
            ]
        return message

    def _advance(self) -> None:
        with self._lock:
            pieces, finish, *counts = self._stream.advance()
            self.prompt_tokens, self.cached_tokens, self.reply_tokens = counts[:3]
            self.draft_tokens, self.kept_draft_tokens = counts[3:]
            for event in (Event(*piece) for piece in pieces):
                self._unread.append(event)
                if event.kind == "tool_call":
                    self._calls.append((f"call_{secrets.token_hex(12)}", event))
                else:
                    self._texts[event.kind].append(event.text)
            self.finish = finish or self.finish
