"""Requests that are wrong or too large, and the largest that are not."""

import json

import pytest
from serving import (
    APIS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    saying,
    user,
)


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *[(path, "temperature", value) for path in APIS for value in (-1, "hot")],
        *[(path, "max_tokens", -1) for path in (CHAT, COMPLETIONS, MESSAGES)],
        (CHAT, "max_tokens", 1.5),
        (CHAT, "top_p", 2),
        (CHAT, "stream", "yes"),
        (CHAT, "seed", []),
        (CHAT, "n", 0),
        (CHAT, "stop", [1]),
        (CHAT, "messages", []),
        (CHAT, "messages", None),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
        (CHAT, "response_format", {"type": "json_schema"}),
        (COMPLETIONS, "prompt", [384]),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", ""),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "guided_json", {"type": "thing"}),
        (RESPONSES, "max_output_tokens", -1),
        (RESPONSES, "previous_response_id", "resp_1"),
        (RESPONSES, "text", {"format": {"type": "json_schema"}}),
        (RESPONSES, "input", [{"type": "item_reference", "id": "1"}]),
        (MESSAGES, "tool_choice", {"type": "any"}),
        (MESSAGES, "output_config", {"format": {"type": "json_schema"}}),
        (MESSAGES, "messages", [{"role": "tool", "content": "h"}]),
    ],
)
def test_a_bad_field_is_named(server, path, field, value):
    answer = server.post(path, saying("h") | {field: value})
    error = answer.json["error"]
    assert (answer.status, error["type"]) == (400, "invalid_request_error")
    assert field in error["message"]
    assert set(error) == {"message", "type"} | (set() if path == MESSAGES else {"param", "code"})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
    ],
)
def test_a_fault_in_a_conversation_is_the_error_s_param(server, fields, param):
    answer = server.post(CHAT, saying("h") | fields)
    assert (answer.status, answer.json["error"]["param"]) == (400, param)


def variants(value):
    """The value with each part of it in turn replaced by one of every type."""
    yield from (None, True, -1, "", [], [[]], {}, {"type": 1})
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: other} for other in variants(member))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variants(item))


def test_no_wrong_type_is_a_fault_of_the_server(server):
    call = {"id": "1", "call_id": "1", "name": "f", "arguments": "{}", "input": {}}
    blocks = [{"type": "tool_use"} | call, {"type": "thinking", "thinking": "a"}]
    parts = [{"type": "text", "text": "h"}]
    result = {"tool_use_id": "1", "call_id": "1", "content": parts, "output": parts}
    custom = {"type": "custom", "name": "f", "format": {"definition": "a"}, "input_schema": {}}
    shared = {"chat_template_kwargs": {"a": 1}, "tool_choice": {"type": "auto"}, "top_k": 1}
    requests = {
        CHAT: {
            "messages": [{"role": "assistant", "tool_calls": [{"function": call}]}, *user("h")],
            "tools": [{"type": "function", "function": call}],
            "stream_options": {"include_usage": True},
            "reasoning_effort": "low",
        },
        COMPLETIONS: {"prompt": [[1], "h"], "echo": True, "logprobs": 1, "n": 2, "stop": ["a"]},
        RESPONSES: {
            "input": [
                {"type": "additional_tools", "tools": [custom]},
                {"type": "reasoning", "summary": parts},
                {"role": "assistant", "content": parts},
                {"type": "function_call"} | call,
                {"type": "function_call_output"} | result,
            ],
            "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
            "reasoning": {"effort": "low"},
        },
        MESSAGES: {
            "system": parts,
            "messages": [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": [{"type": "tool_result"} | result]},
            ],
            "tools": [custom],
            "thinking": {"type": "enabled"},
        },
        "/tokenize": {"prompt": "h", "add_special_tokens": True},
        "/detokenize": {"tokens": [1]},
    }
    for path, request in requests.items():
        assert server.post(path, shared | request).status == 200
        for variant in variants(shared | request):
            assert server.post(path, variant).status in (200, 400), (path, variant)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"temperature": 1e999}', "not valid JSON"),
        (b"[" * 100_000, "100 levels"),
    ],
    ids=["empty", "binary", "huge", "deep"],
)
def test_a_bad_body_is_explained(server, body, why):
    answer = server.ask("POST", COMPLETIONS, body)
    assert answer.status == 400 and why in answer.json["error"]["message"]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


# The limits of docs/limits.md. A request's own object is a level, and it has `prompt` too.
@pytest.mark.parametrize(
    ("fields", "limit", "why"),
    [
        (lambda levels: {"unread": nested(levels - 1)}, 100, "100 levels"),
        (lambda count: {"unread": dict.fromkeys(range(count))}, 1024, "1024 members"),
        (lambda count: {"unread": [0] * (count - 3)}, 1 << 21, "2097152 JSON values"),
        (lambda count: {"stop": ["never"] * count}, 64, "64 strings"),
        (lambda length: {"stop": "x" * length}, 1024, "1024 bytes"),
        (lambda count: {"n": count}, 16, "'n' must be a whole number from 1 to 16"),
        (lambda count: {"logprobs": count}, 20, "'logprobs' must be a whole number from 0 to 20"),
        (lambda count: {"prompt": ["h"] * count, "max_tokens": 1}, 1024, "1024 choices"),
    ],
    ids=["levels", "members", "values", "stops", "stop", "n", "logprobs", "choices"],
)
def test_a_limit_is_reached_but_not_passed(server, fields, limit, why):
    assert server.post(COMPLETIONS, {"prompt": "h"} | fields(limit)).status == 200
    answer = server.post(COMPLETIONS, {"prompt": "h"} | fields(limit + 1))
    assert answer.status == 400 and why in answer.json["error"]["message"]


def test_a_body_may_fill_its_limit_and_a_larger_one_is_refused_before_it_is_sent(server):
    body = json.dumps(saying("h")).encode().ljust(32 << 20)
    assert server.ask("POST", MESSAGES, body).status == 200
    for length in (len(body) + 1, 1 << 40):
        answer = server.ask("POST", MESSAGES, None, Content_Length=str(length))
        assert (answer.status, answer.json["error"]["type"]) == (413, "request_too_large")


def test_arguments_in_a_string_have_a_limit_on_nesting_too(server):
    call = {"function": {"name": "f", "arguments": '{"a":' * 100_000}}
    messages = [{"role": "assistant", "tool_calls": [call]}, *user("h")]
    answer = server.post(CHAT, {"messages": messages})
    assert answer.json["error"]["code"] == "context_length_exceeded"  # They became text.
