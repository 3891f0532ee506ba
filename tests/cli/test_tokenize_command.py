"""`tokenize`, of a text and of a chat request."""

import pytest
from commands import CASE


def test_needs_no_weights(run, write, model):
    for name in ("model.safetensors", "model.safetensors.index.json", "config.json"):
        (model / name).unlink()
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{CASE}/tokenizer.json")
    for text in ("né\r\n<|im_end|> ", ""):
        ids = " ".join(map(str, tokenizer.encode(text, add_special_tokens=False).ids))
        assert run("tokenize", model, "--text", write("text", text)).stdout == ids + "\n"


def test_renders_a_request_exactly(run, write):
    request = write("chat.json", '{"messages": [{"role": "user", "content": "né"}]}')
    prompt = run("tokenize", CASE, "--request", request, "--render").stdout
    assert prompt == "<|im_start|>user\nné<|im_end|>\n<|im_start|>assistant\n"
    ids = run("tokenize", CASE, "--text", write("prompt", prompt)).stdout
    assert run("tokenize", CASE, "--request", request).stdout == ids


def test_errors_name_their_cause(run, write):
    assert "absent.txt" in run("tokenize", CASE, "--text", "absent.txt", status=1).stderr
    assert "c.json" in run("tokenize", CASE, "--request", write("c.json", "{"), status=1).stderr
    request = write("chat.json", '{"messages": [{"role": "user", "content": "x"}]}')
    template = write("t.jinja", "{{ raise_exception('Roles must alternate') }}")
    flags = ("--request", request, "--render", "--chat-template", template)
    assert "Roles must alternate" in run("tokenize", CASE, *flags, status=1).stderr
