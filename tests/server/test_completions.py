"""/v1/completions and the tokenizer's routes, as evaluation harnesses use them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scripted_model import END, HELLO, TEMPLATE
from serving import COMPLETIONS, Server, user

ROOT = Path(__file__).parents[2]
CASE = ROOT / "tests/oracle/cases/llama-hf"
SCORING = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def oracle(moerun):
    with Server(moerun, CASE, "--device", "reference", "--context", 1024) as server:
        yield server


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client calls this API legacy.
@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("say h", [HELLO]),
        ([ord("e")], ["tick tock " * 3]),
        (["h", "e"], [HELLO, "tick tock " * 3]),
        ([[ord("e")], [1, ord("h")]], ["tick tock " * 3, HELLO]),
        ("r", ["<think>\nLet me see.\n</think>\n\nIt is four."]),
    ],
)
def test_each_prompt_gets_a_choice(server, openai_of, prompt, texts):
    reply = openai_of(server).completions.create(model="any", prompt=prompt, max_tokens=6)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))

    streamed = [""] * len(texts)
    for chunk in server.post(
        COMPLETIONS, {"prompt": prompt, "max_tokens": 6, "stream": True}
    ).events:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == texts


def test_scores_are_those_of_transformers_whether_cached_or_not(oracle):
    ids = [int(word) for word in (CASE / "ids.txt").read_text().split()]
    logits = np.load(CASE / "logits.npy").astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for _ in range(2):
        scores = oracle.post(COMPLETIONS, SCORING | {"prompt": ids}).json["choices"][0]["logprobs"]
        assert {len(values) for values in scores.values()} == {len(ids) + 1}
        values, tops = scores["token_logprobs"], scores["top_logprobs"]
        assert values[0] is None and tops[0] is None
        assert values[1:-1] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=2e-3)
        best = [max(top.values()) for top in tops[1:]]
        assert best == pytest.approx(expected.max(axis=1), abs=2e-3)
        assert values[-1] == best[-1]


def test_an_end_token_is_scored_but_not_shown(server):
    choice = server.post(COMPLETIONS, {"prompt": "ém", "echo": True, "logprobs": 0}).json[
        "choices"
    ][0]
    scores = choice["logprobs"]
    assert choice["text"].startswith("ém<img") and END not in choice["text"]
    assert scores["tokens"][:3] == ["\ufffd", "\ufffd", "m"] and scores["tokens"][-1] == END
    assert scores["text_offset"] == [0, 1, 1, 2, 22, len(choice["text"])]


def test_a_limit_of_zero_scores_the_prompt_alone(server):
    reply = server.post(COMPLETIONS, SCORING | {"prompt": "abc", "max_tokens": 0}).json
    assert reply["choices"][0]["text"] == "abc"
    assert reply["choices"][0]["logprobs"]["tokens"] == ["a", "b", "c"]
    assert reply["usage"]["completion_tokens"] == 0


def test_the_scores_of_one_request_are_bounded(server):
    answer = server.post(
        COMPLETIONS, SCORING | {"prompt": ["a" * 4000] * 4, "n": 16, "logprobs": 20}
    )
    assert answer.status == 400 and "too many tokens" in answer.text


def test_a_request_gives_the_same_text_alone_and_among_others(oracle):
    def complete(seed):
        request = {"prompt": f"Number {seed} " * 9, "seed": seed, "temperature": 1}
        return oracle.post(COMPLETIONS, request | {"max_tokens": 12}).json["choices"][0]["text"]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(complete, range(16)))
    assert len(set(together)) > 8
    assert together == [complete(seed) for seed in range(16)]


def test_the_tokenizers_routes(server):
    tokens = server.post("/tokenize", {"prompt": f"é{END}", "add_special_tokens": False}).json
    assert tokens["tokens"] == [0xC3, 0xA9, 256]
    assert server.post("/detokenize", tokens).json == {"prompt": f"é{END}"}
    assert server.post("/detokenize", {"tokens": [0xC3]}).json == {"prompt": "\ufffd"}
    info = server.get("/tokenizer_info").json
    assert info == {"eos_token": END, "bos_token": None, "chat_template": TEMPLATE}


def test_a_model_without_a_template_still_completes(start, scripted, tmp_path):
    base = shutil.copytree(scripted, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with start(base, "--context", 64) as server:
        assert server.post(COMPLETIONS, {"prompt": "h"}).json["choices"][0]["text"] == HELLO
        answer = server.post("/v1/chat/completions", {"messages": user("h")})
        assert answer.status == 400 and "--chat-template" in answer.text


def test_every_token_of_a_synthetic_model_shows(start):
    config = ROOT / "configs/smollm2-135m-instruct.json"
    with start("--synthetic", config, "--layers", 1, "--context", 128) as server:
        request = {"messages": user("Hi"), "max_tokens": 8}
        reply = server.post("/v1/chat/completions", request).json
        assert len(reply["choices"][0]["message"]["content"]) == 8


@pytest.mark.parametrize("flags", [(), ("--temperature", 0)])
def test_a_filter_asks_for_sampling_unless_a_temperature_is_given(moerun, flags):
    model = CASE.with_name("qwen3_moe-mlx")
    with Server(moerun, model, "--device", "reference", "--context", 64, *flags) as server:

        def text(**fields):
            request = {"prompt": "Hello", "max_tokens": 24, "seed": 1} | fields
            return server.post(COMPLETIONS, request).json["choices"][0]["text"]

        greedy = text()
        for field in ({"top_k": 40}, {"top_p": 0.99}, {"min_p": 0.001}):
            sampled = text(temperature=1, **field)
            assert text(temperature=0, **field) == greedy != sampled
            assert text(**field) == (greedy if flags else sampled)
