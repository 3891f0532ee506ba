"""The Python package, as the build folder holds it."""

import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
import scripted_model
from embedding import run
from mock_hub import MODEL, MockHub
from scripted_model import HELLO, THOUGHT

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests/oracle/cases"
CASE = CASES / "qwen3_moe-mlx"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
ENDLESS = "e"


@pytest.fixture(scope="module")
def search_path(moerun):
    if not any(moerun.parent.glob("python/moerun/_core.*.so")):
        pytest.skip("the build has no Python module: configure it with -DMOERUN_PYTHON=ON")
    return {"PYTHONPATH": str(moerun.parent / "python")}


@pytest.fixture(scope="module")
def package(search_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(search_path["PYTHONPATH"])
        return importlib.import_module("moerun")


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture
def load(package):
    return lambda folder, **options: package.Model(
        folder, **{"device": "cpu", "threads": 1, "context": 4096} | options
    )


@pytest.fixture
def model(load, scripted):
    return load(scripted)


def test_chat_streams_whole_characters(model):
    reply = model.chat("h")
    assert list(reply) == ["Hello", ", w", "örld", "! ", "😀"]
    assert (reply.read(), reply.finish, reply.reply_tokens) == (HELLO, "stop", 6)


def test_drafts_are_counted(model, load, scripted):
    drafted, plain = (
        own.chat(ENDLESS, max_tokens=50) for own in (model, load(scripted, draft="off"))
    )
    assert drafted.read() == plain.read()
    assert drafted.draft_tokens >= drafted.kept_draft_tokens > 25 and plain.draft_tokens == 0


def test_reasoning_is_kept_out_of_the_answer(model):
    assert "".join(model.chat("r")) == "It is four."
    reply = model.chat("r")
    assert "".join(e.text for e in reply.events() if e.kind == "reasoning") == THOUGHT
    assert reply.message == {
        "role": "assistant",
        "content": "It is four.",
        "reasoning_content": THOUGHT,
    }


def test_a_conversation_goes_on_after_tool_calls(model):
    messages = [{"role": "user", "content": "c"}]
    reply = model.chat(messages, tools=[WEATHER])
    calls = [(e.tool, json.loads(e.text)) for e in reply.events() if e.kind == "tool_call"]
    assert calls == [("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"})]
    messages.append(reply.message)
    for call in reply.message["tool_calls"]:
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "h"})
    answer = model.chat(messages, tools=[WEATHER])
    assert answer.read() == HELLO
    assert reply.prompt_tokens - 2 <= answer.cached_tokens < answer.prompt_tokens


def test_the_template_gets_the_keywords(model):
    with pytest.raises(ValueError, match=r'"think": false, "effort": "low"'):
        model.chat("?", think=False, reasoning_effort="low")
    with pytest.raises(ValueError, match=r'"think": true'):
        model.chat("?", chat_template_kwargs={"enable_thinking": True})


def test_each_way_to_finish(load, scripted):
    model = load(scripted, context=4)
    for options, text, finish in [
        ({"max_tokens": 2}, "tick tock ", "max_tokens"),
        ({"stop": "k t"}, "tic", "stop"),
        ({"stop": ["never", "ock"], "max_tokens": None}, "tick t", "stop"),
        ({}, "tick tock tick tock ", "context"),
    ]:
        reply = model.generate(ENDLESS, **options)
        assert (reply.read(), reply.finish) == (text, finish)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3, "top_k": 40, "seed": 2**64 - 1},
        {"temperature": 2, "top_p": 0.8, "min_p": 0.05, "seed": 0},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5},
    ],
)
def test_a_reply_is_the_commands(load, moerun, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [moerun, "generate", CASE, "--device=reference", "-n20", "-p", "Hi", *flags]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    answer = load(CASE, device="reference").chat("Hi", max_tokens=20, **options).read()
    assert answer
    assert printed.rstrip("\n") == answer.rstrip("\n")


@pytest.mark.parametrize("case", ["qwen3_moe-mlx", "granitemoehybrid-mlx"])
def test_logits_and_scores_are_those_of_transformers(load, case):
    model = load(CASES / case, device="reference")
    ids, expected = np.loadtxt(CASES / case / "ids.txt", int), np.load(CASES / case / "logits.npy")
    model.generate(ids[:50], max_tokens=1).read()  # A cached prefix must not hide its rows.
    logits = model.logits(ids)
    assert (logits.dtype, logits.shape) == (np.float32, (len(ids), model.vocab_size))
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-5
    logprobs = expected - np.logaddexp.reduce(expected, axis=1, keepdims=True)
    assert model.score(ids) == pytest.approx(logprobs[np.arange(len(ids) - 1), ids[1:]], abs=1e-3)
    assert model.score(ids[:1]).shape == (0,)


def test_logits_span_several_steps(model):
    text = "h" * 700 + "e" * 700
    best = [model.detokenize([token]) for token in model.logits(text).argmax(axis=1)]
    assert best == ["Hello"] * 700 + ["tick "] * 700


def test_text_survives_tokens(model):
    text = "\ufeffnul \0 and 😀\r\n<|im_end|>"
    assert model.detokenize(model.tokenize(text)) == text
    assert model.detokenize(model.tokenize("ö")[:1]) == "\ufffd"


@pytest.mark.parametrize("parallel", [1, 3])
def test_replies_interleave_and_threads_share(load, parallel):
    model = load(CASE, device="reference", parallel=parallel)

    def start(seed):
        return model.generate("Hi", temperature=5, seed=seed, max_tokens=30)

    alone = [start(seed).read() for seed in range(4)]
    assert len(set(alone)) == 4
    assert [reply.read() for reply in reversed([*map(start, range(4))])] == alone[::-1]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: start(seed).read(), range(4))) == alone


def test_parallel_replies_do_not_wait_for_each_other(load, scripted):
    model = load(scripted, parallel=2)
    with model.generate(ENDLESS) as endless:
        assert model.chat("h").read() == HELLO
    assert (endless.finish, endless.reply_tokens) == ("cancelled", 0)


def test_a_dropped_or_closed_reply_gives_up_its_place(load, scripted):
    model = load(scripted, context=1 << 19)
    next(model.generate(ENDLESS))
    reply = model.generate(ENDLESS)
    assert next(reply) == "tick "
    threading.Timer(0.05, reply.close).start()
    assert reply.read().startswith("tick ")
    assert reply.finish == "cancelled"
    assert model.chat("h").read() == HELLO


def test_a_reply_outlives_its_closed_model(model):
    with model:
        reply = model.chat("h")
    assert reply.read() == HELLO
    with pytest.raises(ValueError, match="closed"):
        model.chat("h")


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda m: m.generate(""), ValueError, "empty"),
        (lambda m: m.generate("a" * 4097), ValueError, "context of 4096"),
        (lambda m: m.logits([1] * 4097), ValueError, "context of 4096"),
        (lambda m: m.score([]), ValueError, "empty"),
        (lambda m: m.generate([384]), ValueError, "vocabulary"),
        (lambda m: m.detokenize([-1]), ValueError, "vocabulary"),
        (lambda m: m.generate([2**40]), ValueError, "token id"),
        (lambda m: m.generate([1.0]), TypeError, "token id"),
        (lambda m: m.generate(b"hi"), TypeError, "bytes"),
        (lambda m: m.tokenize("\ud800"), ValueError, "surrogate"),
        (lambda m: m.chat("h", temperature=-1), ValueError, "temperature"),
        (lambda m: m.chat("h", top_p=float("nan")), ValueError, "top_p"),
        (lambda m: m.chat("h", min_p=1e300), ValueError, "min_p"),
        (lambda m: m.chat("h", top_p="1"), TypeError, "top_p"),
        (lambda m: m.chat("h", max_tokens=0), ValueError, "max_tokens"),
        (lambda m: m.chat("h", seed=-1), ValueError, "seed"),
        (lambda m: m.chat("h", stop=""), ValueError, "stop"),
        (lambda m: m.chat("h", temprature=1), TypeError, "temprature"),
        (lambda m: m.chat([]), ValueError, "messages"),
        (
            lambda m: m.chat("h", tools=[{"a": json.loads("[" * 201 + "]" * 201)}]),
            ValueError,
            "200",
        ),
        (lambda m: m.chat({"role": "user", "content": "h"}), TypeError, "list of dicts"),
        (lambda m: m.chat([{"role": "king", "content": "h"}]), ValueError, "role"),
    ],
)
def test_a_bad_argument_is_named_and_harmless(model, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(model)
    assert model.chat("h").read() == HELLO


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("quantize", "q9"),
        ("context", 0),
        ("threads", -1),
        ("parallel", 0),
        ("gpu_memory", "10"),
        ("cache_type", "q4"),
        ("draft", "eagle"),
    ],
)
def test_a_bad_option_of_a_model_is_named(load, name, value):
    with pytest.raises(ValueError, match=str(value)):
        load(CASE, **{name: value})


def test_a_fault_of_the_checkpoint_is_an_error(package, load, tmp_path):
    with pytest.raises(package.Error, match="no folder .*caf"):
        load(tmp_path / os.fsdecode(b"caf\xe9"))
    base = scripted_model.write(tmp_path / "base")
    template = (base / "chat_template.jinja").rename(tmp_path / "elsewhere.jinja")
    assert load(base).generate("h").read() == HELLO
    assert load(base, chat_template=template).chat("h").read() == HELLO
    with pytest.raises(package.Error, match="template"):
        load(base).chat("h")


def test_logits_that_are_not_finite_fail_one_call_alone(package, load, tmp_path):
    model = load(scripted_model.write(tmp_path / "my modèl", is_damaged=True), parallel=2)
    beside = model.chat("h")
    for call in (model.score, model.logits, lambda text: model.chat(text).read()):
        for text in ("a#", "#h"):
            with pytest.raises(package.Error, match="not finite"):
                call(text)
    reply = model.generate(ENDLESS)
    assert (next(reply), next(reply)) == ("tick ", "tock ")
    with pytest.raises(package.Error, match="not finite"):
        next(reply)
    assert beside.read() == model.chat("h").read() == HELLO


def test_it_says_why_it_took_the_cpu(load, caplog, capfd):
    with caplog.at_level(logging.WARNING, "moerun"):
        model = load(CASE, device="auto")
    assert ("using the CPU: " in caplog.text) == model.device.startswith("cpu: ")
    assert capfd.readouterr() == ("", "")


def interrupt(env, setup, call, wait=lambda: None):
    """Sends SIGINT to a Python inside an endless call, from a thread that needs the GIL."""
    script = f"""
import moerun, os, signal, sys, threading, time
def press():
    sys.stdin.readline()
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
threading.Thread(target=press).start()
try:
    {call}
except KeyboardInterrupt:
    print(model.chat("h").read() if model else "stopped")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", script], env=os.environ | env, **pipes)
    try:
        wait()
        return process.communicate("\n", timeout=30)[0].strip()
    finally:
        process.send_signal(signal.SIGKILL)


@pytest.mark.parametrize("call", ["(kept := model.generate('e')).read()", "model.score(tokens)"])
def test_ctrl_c_ends_a_call_and_leaves_the_model_usable(search_path, scripted, call):
    model = f"moerun.Model({str(scripted)!r}, device='cpu', threads=1, context=1 << 19)"
    assert interrupt(search_path, f"model = {model}; tokens = 'a' * 200_000", call) == HELLO


def test_ctrl_c_ends_a_stalled_download(search_path, tmp_path):
    hub = MockHub({path.name: path.read_bytes() for path in CASE.iterdir()})
    stalled, release = threading.Event(), threading.Event()

    def stall(response):
        stalled.set()
        return replace(response, cut_at=1000, pause=release)

    hub.faults["/lfs/model.safetensors"] = [stall]
    env = search_path | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
    env |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    env |= {"HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    try:
        call = f"moerun.Model({MODEL!r})"
        assert interrupt(env, "model = None", call, lambda: stalled.wait(30)) == "stopped"
        assert stalled.is_set()
    finally:
        release.set()
        hub.close()


def test_the_examples_run(search_path, scripted):
    examples = ROOT / "examples/python"
    answers = run(sys.executable, examples / "chat.py", scripted, env=search_path, typed="h\nr\n")
    assert answers == f"{HELLO}\nIt is four.\n"
    table = run(sys.executable, examples / "next_token.py", scripted, ENDLESS, env=search_path)
    assert table.startswith("1.000\t'tick '\n")


def test_a_schema_is_a_dict_or_a_pydantic_class(model):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat"]
        legs: int = pydantic.Field(ge=4, le=4)

    assert model.chat("h", schema=Pet, think=False).parse() == Pet(kind="cat", legs=4)
    assert model.generate("h", schema={"enum": [[1]]}).parse() == [1]
    with pytest.raises(ValueError, match="max_tokens"):
        model.chat("h", schema=Pet, max_tokens=2).parse()
    with pytest.raises(ValueError, match="schema: items.not cannot be enforced"):
        model.chat("h", schema={"items": {"not": {}}})
    with pytest.raises(TypeError, match="pydantic"):
        model.chat("h", schema="{}")


def test_a_call_can_be_forced(model):
    reply = model.chat(
        "h",
        tools=[{"function": {"name": "now"}}],
        tool_choice={"type": "function", "name": "now"},
        think=False,
    )
    assert {(event.kind, event.tool, event.text) for event in reply.events()} == {
        ("tool_call", "now", "{}")
    }
