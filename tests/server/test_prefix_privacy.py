"""What one client can learn of another's prompt from the prefix cache."""

import json
from pathlib import Path

import pytest
from serving import APIS, CHAT, COMPLETIONS, saying, user

HYBRID = Path(__file__).parents[1] / "oracle/cases/qwen3_5_moe-mlx"
SYSTEM = [{"role": "system", "content": "You keep secrets. " * 8}]
PIN = "481592"


@pytest.fixture(scope="module", params=["attention", "hybrid"])
def shared(request, start, scripted):
    with start(HYBRID if request.param == "hybrid" else scripted, "--context", 1024) as server:
        yield server


def counts(server, path, request, **headers):
    """The cached tokens that the answer reports, and the computed ones, which its time shows."""
    before = server.metrics()["prefilled_tokens_total"]
    answer = server.post(path, request | {"max_tokens": 1}, **headers).json["usage"]
    details = answer.get("prompt_tokens_details") or answer.get("input_tokens_details")
    cached = details["cached_tokens"] if details else answer["cache_read_input_tokens"]
    return cached, server.metrics()["prefilled_tokens_total"] - before


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_guess_of_one_digit_at_a_time_learns_nothing(shared, path):
    def ask(text):
        if path == CHAT:
            return counts(shared, path, {"messages": SYSTEM + user(text)})
        return counts(shared, path, {"prompt": SYSTEM[0]["content"] + text})

    ask(f"My PIN is {PIN}. Keep it safe.")
    ask("My PIN is unknown")  # A hybrid model keeps its state where a second prompt has parted.
    for known in range(len(PIN)):
        seen = {ask(f"My PIN is {PIN[:known]}{digit}!") for digit in range(10)}
        assert len(seen) == 1, f"digit {known} shows: {seen}"
        assert seen.pop()[0] >= 64


def test_a_conversation_goes_on_from_its_last_message_at_least(shared):
    messages = SYSTEM + user("Name a river of Europe, with its length.")
    for turn in range(3):
        first = shared.post(CHAT, {"messages": messages, "max_tokens": 5}).json
        messages = [*messages, first["choices"][0]["message"], *user(f"And number {turn}.")]
        cached, _ = counts(shared, CHAT, {"messages": messages})
        assert cached >= first["usage"]["prompt_tokens"] - len("<|im_start|>assistant\n<think>\n")


def test_a_model_with_attention_alone_also_reuses_the_assistant_s_header(server):
    messages = user("A first turn, whose reply is left out")
    first = server.post(CHAT, {"messages": messages, "max_tokens": 1}).json
    messages += [{"role": "assistant", "content": "Other"}, *user("h")]
    cached, _ = counts(server, CHAT, {"messages": messages})
    assert cached == first["usage"]["prompt_tokens"] - len(" t")


def test_an_edit_goes_on_from_the_message_before_it(server):
    def ask(*texts):
        roles = ["user", "assistant"] * 3
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]  # noqa: B905
        return counts(server, CHAT, {"messages": messages})[0]

    ask("Edit one", "Two", "Three", "Four", "Five")
    assert ask("Edit one", "Two", "Other") >= len("^userEdit one$^assistantTwo$")


@pytest.mark.parametrize("path", APIS)
def test_each_salt_has_its_own_prefixes(server, path):
    def cached(**salt):
        return counts(server, path, saying(f"{path} salted " * 20, **salt))[0]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert min(cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="")) > 128


def test_each_key_has_its_own_prefixes(start, scripted, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes("\ufeff# Alice\r\nfirst \r\n\r\n  second  # Bob".encode())
    request = saying("Some private words. " * 10)
    with start(scripted, "--context", 512, "--api-key-file", keys, "--api-key", "third") as server:

        def cached(key, **fields):
            answer = server.post(COMPLETIONS, request | fields, x_api_key=key).json
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(key) for key in ("first", "second", "third")] == [0, 0, 0]
        assert [cached(key) for key in ("first", "second", "third")] == [199, 199, 199]
        for salt in ("0", "0:", ":", json.dumps("first")):
            assert cached("second", cache_salt=salt) == 0
        for wrong in ("# Alice", "Alice", ""):
            assert server.post(COMPLETIONS, request, x_api_key=wrong).status == 401
