"""/v1/chat/completions, through the official client."""

import json

import openai
import pytest
from scripted_model import HELLO, THOUGHT
from serving import CHAT, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, openai_of):
    def create(messages, at=server, **fields):
        api = openai_of(at).chat.completions
        if request.param == "whole":
            return api.create(model="any", messages=messages, **fields)
        usage = {"include_usage": True}
        with api.stream(model="any", messages=messages, stream_options=usage, **fields) as stream:
            list(stream)
            return stream.current_completion_snapshot

    return create


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def test_characters_split_over_tokens_come_whole(ask):
    reply = ask(user("h"))
    assert reply.choices[0].message.content == HELLO
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == 6
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 6


def test_bytes_that_are_not_utf8_are_replaced(ask):
    assert ask(user("b")).choices[0].message.content == "bad \ufffd bytes \ufffd"


def test_reasoning_is_apart_from_content(ask):
    message = ask(user("r")).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, "It is four.")


def test_a_turn_with_tools(ask):
    choice = ask(user("c"), tools=TOOLS).choices[0]
    message = choice.message
    assert choice.finish_reason == "tool_calls"
    assert (message.reasoning_content, message.content) == ("I need a tool.", "Looking it up.")
    assert calls_of(message) == [("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"})]
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": c.id, "content": "h"} for c in message.tool_calls]
    reply = ask([*user("c"), message.model_dump(), *results], tools=TOOLS)
    assert reply.choices[0].message.content == HELLO
    assert reply.usage.prompt_tokens_details.cached_tokens >= 128


def test_parallel_calls_can_be_turned_off(ask):
    message = ask(user("c"), tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert calls_of(message) == [("weather", {"city": "Zürich"})]


def test_a_tool_choice_of_none_makes_no_call(ask):
    choice = ask(user("c"), tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "openai-gpt-oss-120b"])
def test_tools_under_a_published_template(ask, start, scripted, test_data, template):
    file = test_data / f"templates/{template}.jinja"
    with start(scripted, "--context", 4096, "--chat-template", file) as server:
        message = ask(user("Rain?"), at=server, tools=TOOLS).choices[0].message
        assert message.reasoning_content == "Weather, then."
        assert calls_of(message) == [("weather", {"city": "Oslo"})]
        assert not message.content
        if template.startswith("Qwen"):  # The limit comes between its call and its stop token.
            cut = ask(user("Rain?"), at=server, tools=TOOLS, max_tokens=2).choices[0]
            assert (calls_of(cut.message), cut.finish_reason) == (calls_of(message), "length")
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Dry"}
        reply = ask([*user("Rain?"), message.model_dump(), result], at=server, tools=TOOLS)
        assert reply.usage.prompt_tokens_details.cached_tokens > 128


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"max_tokens": 3}, "tick tock tick ", "length"),
        ({"max_tokens": 9, "max_completion_tokens": 1}, "tick ", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"stop": "k to"}, "tic", "stop"),
        ({"stop": ["never", "ock ti"]}, "tick t", "stop"),
        ({"stop": "tock x", "max_tokens": 2}, "tick tock ", "length"),
    ],
)
def test_limits_and_stop_strings(ask, fields, content, reason):
    choice = ask(user("e"), **fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == (content, reason)


@pytest.mark.parametrize("limit", [None, 10**12])
def test_a_reply_may_fill_the_context(ask, limit):
    reply = ask(user("e".rjust(4000)), max_tokens=limit)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.total_tokens == 4096 + 1  # The last token takes no place in it.


def test_a_prompt_is_never_cut(ask):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(user("h" * 5000))
    error = caught.value
    assert (error.type, error.code) == ("invalid_request_error", "context_length_exceeded")
    assert error.body["message"] == "prompt is too long: 5018 tokens > 4096 maximum"


def test_a_seed_repeats_a_reply_and_choices_differ(ask):
    def contents(**fields):
        reply = ask(user("h"), temperature=10, max_tokens=20, **fields)
        return [choice.message.content for choice in reply.choices]

    first, second = contents(seed=7, n=2)
    assert first != second
    assert contents(seed=7) == [first]
    assert contents() != contents()
    assert contents(extra_body={"top_k": 1}) == contents(extra_body={"min_p": 0.5}) == [HELLO]
    assert contents(top_p=0.001) == [HELLO]


def test_penalties_break_a_loop(ask):
    reply = ask(user("e"), max_tokens=3, presence_penalty=50)
    assert reply.choices[0].message.content == "tick tock \0"


def test_log_probabilities_carry_each_tokens_bytes(ask):
    scores = ask(user("h"), logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores) == HELLO.encode()
    for score in scores:
        assert score.logprob == score.top_logprobs[0].logprob
        assert score.top_logprobs[1].logprob == pytest.approx(-(384**0.5), abs=0.1)


def test_the_form_of_a_stream(server):
    request = {"messages": user("c"), "tools": TOOLS, "stream": True}
    answer = server.post(CHAT, request | {"stream_options": {"include_usage": True}})
    assert answer.headers.get_content_type() == "text/event-stream"
    assert answer.text.endswith("}\n\ndata: [DONE]\n\n")
    *chunks, last = answer.events
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 7
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert [call["index"] for call in calls] == [0, 1]
    assert all(chunk["choices"] for chunk in server.post(CHAT, request).events)


def test_nulls_unknown_fields_and_queries_are_ignored(server):
    names = "tools tool_choice response_format stop seed temperature max_tokens n stream_options"
    request = dict.fromkeys(names.split()) | {"messages": user("h"), "metadata": {"a": 1}}
    assert server.post(f"{CHAT}?v=1", request).json["choices"][0]["message"]["content"] == HELLO


def test_flags_are_defaults_that_a_request_overrides(start, scripted, given):
    flags = ["--system", "Be brief", "--think", "off", "-n", 4, "--stop", "world", "--stop", "ock"]
    with start(scripted, "--context", 256, *flags) as server:
        for variables in (None, {"enable_thinking": None}):
            seen = given(server, CHAT, {"messages": user("?"), "chat_template_kwargs": variables})
            assert (seen["messages"][0]["content"], seen["think"]) == ("Be brief", False)
        own = [{"role": "developer", "content": "Ramble"}, *user("?")]
        seen = given(server, CHAT, {"messages": own, "reasoning_effort": "high"})
        assert (seen["messages"][0]["content"], seen["think"]) == ("Ramble", True)

        for fields, content in [({}, "tick t"), ({"stop": []}, "tick tock " * 2)]:
            reply = server.post(CHAT, {"messages": user("e")} | fields).json
            assert reply["choices"][0]["message"]["content"] == content


def test_half_of_a_surrogate_pair_is_replaced(server, given):
    seen = given(server, CHAT, {"messages": user("\ud83d \ud83d\U0001f600\ude00 \\ud83d?")})
    assert seen["messages"][0]["content"] == "\ufffd \ufffd\U0001f600\ufffd \\ud83d?"


def test_older_ways_to_offer_tools_are_refused(server):
    answer = server.post(CHAT, {"messages": user("h"), "functions": [{"name": "f"}]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "functions")


def test_the_limit_wins_over_an_earlier_call(ask):
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]
    choice = ask(user("l"), tools=tools, max_tokens=2).choices[0]
    assert calls_of(choice.message) == [("read", {"path": "a.txt"})]
    assert choice.finish_reason == "length"
    assert ask(user("l"), tools=tools, max_tokens=4).choices[0].finish_reason == "tool_calls"


def test_the_last_message_is_continued_on_request(ask):
    messages = [*user("h"), {"role": "assistant", "content": "So e"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    reply = ask(messages, max_tokens=2, extra_body=fields)
    assert reply.choices[0].message.content == "tick tock "
    assert reply.usage.prompt_tokens == len("^userh$^assistantSo e")
