"""A tiny checkpoint that says what a script says.

Its layers add nothing, so the next token depends on the last alone, and its output matrix leads
from each piece of a script to the next. Its template ends the prompt with the last character of
the last message, the cue, which picks the script.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH = 384  # Each token has a dimension to itself.
HEAD = 64
END = "<|im_end|>"
SPECIAL = [END, "<|im_start|>", "<|start|>", "<|end|>", "<|return|>", "<|call|>"]
DAMAGED = [b"#", b"tock "]  # In a damaged model, no logits after one of these are finite.

HELLO = "Hello, wörld! 😀"
THOUGHT = "Let me see."
MARKUP = '<img src=x onerror="document.title=1"> & <b>bold</b>'
CODE = 'def greet(name):\n    print(f"<{name}>")  # ' + "A long line. " * 9 + "\n"
MARKDOWN = f"""## Greeting
Call **`greet`**, as [the manual](http://127.0.0.1/manual) says:

```python
{CODE}```

| Name | Calls | Note |
|---|--:|---|
| Ada | 12 | The first |
| Grace | 3 | Wrote a *compiler*, among many other things |
"""
# Each of these would set the title, or fetch a path with "stolen" in it.
HOSTILE = """<script>document.title=1</script> <iframe src=/stolen></iframe>

[a](javascript:document.title=1) [b](JaVa&#115;cript:document.title=1) <javascript:document.title=1>
[c](data:text/html,x) [d](/stolen) ![e](http://127.0.0.1/stolen.png) ![f][g] ![h](/stolen.png)
![" onerror="document.title=1](http://127.0.0.1/stolen "x")

[g]: //127.0.0.1/stolen.png

```"><img/src=/stolen>
</code></pre><img src=/stolen>
```"""


def call(name: str, arguments: dict[str, str]) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# By cue; any other gets the first. No piece is one byte, or stands in two places.
SCRIPTS: dict[str, list[str | bytes]] = {
    "h": ["Hello", b", w\xc3", b"\xb6rld", b"! \xf0\x9f", b"\x98\x80", END],
    "r": ["<thi", "nk>\nLet me", " see.\n</th", "ink>\n\nIt is", " four.", END],
    "c": [
        "<think>\nI need",
        " a tool.\n</think>\n\nLooking",
        " it up.\n<tool",
        '_call>\n{"name": "weather", "arguments": {"city": "Zü',
        'rich"}}\n</tool_call>\n',
        call("weather", {"city": "Oslo"}),
        END,
    ],
    "n": [call("mcp__files__read", {"path": "a.txt"}), call("patch", {"input": "+a\n-b"}), END],
    "l": [
        call("read", {"path": "a.txt"}) + "\n",
        '<tool_call>\n{"name": "write", "arguments": {"path": "b.txt", "text": "The fir',
        'st half"}}\n</tool_call>',
        END,
    ],
    "x": [call("exec_command", {"cmd": "cat cue.txt"}), END],  # A tool of Codex.
    "b": [b"bad \xff", b" bytes \xe2\x82", END],
    "m": [MARKUP[:20], MARKUP[20:], END],
    "d": [MARKDOWN[:90], MARKDOWN[90:300], MARKDOWN[300:], END],
    "j": [HOSTILE[:20], HOSTILE[20:], END],
    "e": ["tick ", "tock ", "tick "],
    # The published templates of Qwen3.5 and gpt-oss end their prompts with these two.
    "\n": [
        "Weather, then.\n</think>\n\n<tool_call>\n<function=weather>\n",
        "<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        END,
    ],
    "t": [
        "<|channel|>analysis<|message|>Weather, then.",
        "<|end|>",
        "<|start|>",
        "assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        '{"city":"Oslo"}',
        "<|call|>",
    ],
}

# For the cue "?" it raises an error that shows what it was given.
TEMPLATE = """\
{%- set cue = messages[-1].content[-1:] %}
{%- if cue == "?" %}
  {{- raise_exception("given " + {"messages": messages, "tools": tools,
        "think": enable_thinking | default(none), "effort": reasoning_effort | default(none)}
        | tojson) }}
{%- endif %}
{%- if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}\n
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant {{ cue }}{% endif %}"""


def spelled(piece: bytes) -> str:
    """As a byte-level vocabulary writes it."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    return "".join(chr(byte if byte in plain else 256 + others.index(byte)) for byte in piece)


def as_bytes(piece: str | bytes) -> bytes:
    return piece.encode() if isinstance(piece, str) else piece


def token_ids() -> dict[bytes, int]:
    pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in SPECIAL]
    pieces += [as_bytes(piece) for script in SCRIPTS.values() for piece in script]
    return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}


def tokenizer() -> dict[str, object]:
    ids = token_ids()
    return {
        "added_tokens": [
            {"id": ids[text.encode()], "content": text, "special": True, "normalized": False}
            for text in SPECIAL
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {spelled(p): i for p, i in ids.items()}, "merges": []},
    }


def weights(is_damaged: bool) -> dict[str, np.ndarray]:
    ids = token_ids()
    following = np.full(WIDTH, ids[b"Hello"])
    for cue, script in SCRIPTS.items():
        for piece, after in pairwise([cue, *script]):
            following[ids[as_bytes(piece)]] = ids[as_bytes(after)]
    identity, ones = np.eye(WIDTH), np.ones(WIDTH)
    wide, narrow = np.ones((HEAD, WIDTH)), np.zeros((WIDTH, HEAD))
    layer: dict[str, np.ndarray] = {"input_layernorm": ones, "post_attention_layernorm": ones}
    layer |= {f"self_attn.{name}_proj": wide for name in "qkv"}
    layer |= {"mlp.gate_proj": wide, "mlp.up_proj": wide}
    layer |= {"self_attn.o_proj": narrow, "mlp.down_proj": narrow}
    tensors = {f"model.layers.0.{name}": value for name, value in layer.items()}
    embedding = identity.copy()
    if is_damaged:
        embedding[[ids[piece] for piece in DAMAGED]] = np.nan
    tensors |= {"model.embed_tokens": embedding, "model.norm": ones}
    tensors["lm_head"] = identity[:, following] + 1e-30  # Rows of zeros would count as damage.
    return {
        f"{name}.weight": np.array(value, np.float32, order="C") for name, value in tensors.items()
    }


def write(folder: Path, is_damaged: bool = False) -> Path:
    """The scripted token's logit is about 20, and the others are 0."""
    config = {
        "model_type": "llama",
        "vocab_size": WIDTH,
        "hidden_size": WIDTH,
        "intermediate_size": HEAD,
        "head_dim": HEAD,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "tie_word_embeddings": False,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_file(weights(is_damaged), folder / "model.safetensors")
    return folder
