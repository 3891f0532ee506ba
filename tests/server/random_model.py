"""A tiny model of random weights, which never writes JSON or a call by itself, in each markup."""

import json
import lzma
from pathlib import Path

from scripted_model import END, spelled

# The tags that a template names, and those of them that are special tokens.
THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>"]
HARMONY = [f"<|{word}|>" for word in ["start", "end", "message", "channel", "constrain", "call"]]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
PYTHON = ["<|tool_call_start|>", "<|tool_call_end|>"]
ARGUMENTS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
MARKUPS = {
    "qwen3": THINK + CALL,
    "granite3": ["<|tool_call|>"],
    "lfm2": PYTHON,
    "llama4": ["<|header_start|>", "<|python_start|>", "<|python_end|>"],
    "gpt-oss": [*HARMONY, "<|return|>"],
    "qwen3.5": [*THINK, *CALL, "<parameter="],
    "glm": THINK + CALL + ARGUMENTS,
    "minimax": [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
    "gemma4": GEMMA,
}

PIECES = ['":', '",', '"}', '{"', '"]', '": "', "},", "]}", "\n  ", "  ", "\n</", "</", "true"]
PIECES += ["null", "the", " and", "12", "0.", "é", "日本", "😀", "\\n", '\\"', "\\u00", "e-"]
PIECES += ["\n</parameter>", "</parameter>"]

OPENINGS = {"gpt-oss": "<|channel|>analysis<|message|>", "gemma4": "<|channel>thought\n"}
TEMPLATE = """\
{#- TAGS #}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}assistant: {% if thinks %}OPENING{% endif %}{% endif %}"""


def token_ids(markup: str) -> dict[bytes, int]:
    tags = [tag for tag in MARKUPS[markup] if tag.endswith(">")]
    pieces = [bytes([byte]) for byte in range(256)] + [p.encode() for p in [*PIECES, END, *tags]]
    return {piece: index for index, piece in enumerate(pieces)}


def write(folder: Path, markup: str) -> list[object]:
    """Returns the arguments that serve it."""
    ids = token_ids(markup)
    added = [
        {"id": index, "content": piece.decode(), "special": b"|" in piece, "normalized": False}
        for piece, index in ids.items()
        if index >= ids[END.encode()]
    ]
    tokenizer = {
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {spelled(p): i for p, i in ids.items()}, "merges": []},
    }
    (folder / "config.tokenizer.json").write_text(json.dumps(tokenizer))
    opening = OPENINGS.get(markup, "<think>\n" if "<think>" in MARKUPS[markup] else "")
    template = TEMPLATE.replace("TAGS", " ".join(MARKUPS[markup])).replace("OPENING", opening)
    (folder / "chat.jinja").write_text(template)
    return [*with_weights(folder, len(ids)), "--chat-template", folder / "chat.jinja"]


def with_published_tokenizer(folder: Path, packed: Path, vocab_size: int) -> list[object]:
    (folder / "config.tokenizer.json").write_bytes(lzma.decompress(packed.read_bytes()))
    return with_weights(folder, vocab_size)


def with_weights(folder: Path, vocab_size: int) -> list[object]:
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return ["--synthetic", folder / "config.json"]


def sampling(markup: str, seed: int) -> dict[str, object]:
    """Nearly uniform, but for a liking for what closes a value, so that replies end."""
    closers = (b'"', b"]", b"}", b")", b"</", b"\n</", b"<", b"<|", b"<channel|>", b"<tool_call|>")
    liked = [i for piece, i in token_ids(markup).items() if piece.startswith(closers)]
    return {"temperature": 4, "seed": seed, "logit_bias": dict.fromkeys(map(str, liked), 9)}
