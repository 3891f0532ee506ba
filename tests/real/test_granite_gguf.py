"""Granite 3.1 as llama.cpp's tools write it in Q4_K_M. MOERUN_GRANITE_GGUF names the file."""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
from serving import CHAT, Server, user

PROSE = Path(__file__).with_name("prose.txt")
CODE = Path(__file__).parents[2] / "tools/dense_to_mixtral.py"
CHUNK = 512


@pytest.fixture(scope="module")
def model():
    if "MOERUN_GRANITE_GGUF" not in os.environ:
        pytest.skip("set MOERUN_GRANITE_GGUF to Granite 3.1 1B-A400M in Q4_K_M")
    return Path(os.environ["MOERUN_GRANITE_GGUF"]).resolve()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def output(*command):
    return subprocess.check_output([str(word) for word in command], text=True)


def test_it_chats_and_calls_a_tool(moerun, model, device):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city", "parameters": schema}
    with Server(moerun, model, "--device", device, "--context", 1024) as server:

        def ask(messages, **fields):
            request = {"messages": messages, "max_tokens": 100, "temperature": 0}
            return server.post(CHAT, request | fields).json["choices"][0]

        answer = ask(user("What is the capital of France?"))
        assert "Paris" in answer["message"]["content"] and answer["finish_reason"] == "stop"
        tools = [{"type": "function", "function": tool}]
        answer = ask(user("What is the weather in Oslo?"), tools=tools)
        assert answer["finish_reason"] == "tool_calls", answer
        call = answer["message"]["tool_calls"][0]["function"]
        assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Oslo"})


@pytest.fixture(scope="module")
def reference(moerun, model, tmp_path_factory):
    table = tmp_path_factory.mktemp("gguf") / "reference.tsv"
    flags = ["--device", "reference", "--width", CHUNK]
    table.write_text(output(moerun, "trace", model, "--text", PROSE, *flags))
    return table


@pytest.mark.parametrize("width", [CHUNK, 1], ids=["prefill", "decode"])
def test_no_decided_mismatch(moerun, model, reference, device, width, tmp_path):
    table = tmp_path / "trace.tsv"
    flags = ["--device", device, "--width", width]
    table.write_text(output(moerun, "trace", model, "--text", PROSE, *flags))
    print(output(moerun, "compare", reference, table))


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama-perplexity")
def test_perplexity_is_llama_cpp_s(moerun, model, device, tmp_path):
    text, ids = tmp_path / "text.txt", tmp_path / "ids.txt"
    text.write_text(PROSE.read_text() + CODE.read_text())
    command = ["llama-perplexity", "-m", model, "-f", text, "-c", str(CHUNK), "--no-escape"]
    log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])

    # llama.cpp scores the second half of each whole chunk.
    tokens = output(moerun, "tokenize", model, "--text", text).split()
    starts = range(0, len(tokens) - CHUNK + 1, CHUNK)
    ids.write_text("\n".join(" ".join(tokens[start : start + CHUNK]) for start in starts))
    flags = ["--device", device, "--width", CHUNK, "--batch", 1]
    lines = output(moerun, "trace", model, "--ids", ids, *flags).splitlines()
    rows = [line.split("\t") for line in lines if line[0].isdigit()]
    ours = math.exp(statistics.mean(float(row[3]) for row in rows if int(row[1]) >= CHUNK // 2))
    print(f"perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)
