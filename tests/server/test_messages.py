"""/v1/messages, through the official client and as Claude Code sends it."""

import anthropic
import pytest
from scripted_model import HELLO, THOUGHT
from serving import MESSAGES, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "description": "Looks outside", "input_schema": SCHEMA}]


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, anthropic_of):
    def create(messages, max_tokens=8000, **fields):
        api = anthropic_of(server).messages
        fields |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return api.create(**fields)
        with api.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def test_text(ask):
    message = ask(user("h"))
    assert [block.text for block in message.content] == [HELLO]
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 6)


def test_thinking_is_signed(ask):
    thinking, answer = ask(user("r"), thinking={"type": "adaptive"}).content
    assert (thinking.thinking, answer.text) == (THOUGHT, "It is four.")
    assert thinking.signature


def test_limits_and_stop_sequences(ask):
    assert ask(user("e"), max_tokens=2).stop_reason == "max_tokens"
    message = ask(user("e"), stop_sequences=["never", "ock"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "ock")
    assert message.content[0].text == "tick t"


def test_a_turn_with_tools(ask, server, anthropic_of):
    first = ask(user("c"), tools=TOOLS)
    calls = first.content[2:]
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert [call.input for call in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert first.stop_reason == "tool_use"

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "h"} for call in calls]
    turn = {"role": "assistant", "content": first.content}
    messages = [*user("c"), turn, {"role": "user", "content": results}]
    second = ask(messages, tools=TOOLS)
    assert second.content[0].text == HELLO
    count = anthropic_of(server).messages.count_tokens(model="any", messages=messages, tools=TOOLS)
    assert second.usage.cache_read_input_tokens >= 128
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == count.input_tokens


def test_parallel_calls_can_be_turned_off(ask):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    content = ask(user("c"), tools=TOOLS, tool_choice=choice).content
    assert [block.type for block in content] == ["thinking", "text", "tool_use"]


def test_an_overflow_has_the_form_that_agents_know(ask):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(user("h" * 5000))
    message = "prompt is too long: 5018 tokens > 4096 maximum"
    error = {"type": "invalid_request_error", "message": message}
    assert caught.value.body == {"type": "error", "error": error}


def test_what_claude_code_sends_reaches_the_template(server, given):
    blocks = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [
            text("Dry"),
            {"type": "image"},
            {"type": "tool_reference", "tool_name": "Edit"},
        ],
    }
    request = {
        "system": [text("x-anthropic-billing-header: cch=1f3a"), text("Code")],
        "messages": [
            *user("Rain"),
            {"role": "system", "content": [text("Reminder")]},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result, text("Well?")]},
        ],
        "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "max_tokens": 32000,
    }
    seen = given(server, f"{MESSAGES}?beta=true", request)
    system, question, turn, tool, last = seen["messages"]
    assert (system["content"], last["content"]) == ("Code", "Well?")
    assert question["content"].split() == ["Rain", "Reminder"]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm", "")
    assert turn["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}
    assert tool["role"] == "tool" and tool["content"].startswith("Dry\n[An image")
    assert tool["content"].endswith("\nAvailable tool: Edit")
    assert [tool["function"]["parameters"] for tool in seen["tools"]] == [SCHEMA]
    assert (seen["think"], seen["effort"]) == (True, "high")
    assert given(server, MESSAGES, request | {"thinking": {"type": "disabled"}})["think"] is False


def test_the_form_of_a_stream(server):
    answer = server.post(MESSAGES, {"messages": user("c"), "tools": TOOLS, "stream": True})
    events = answer.events
    names = [line[7:] for line in answer.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    assert (names[0], *names[-2:]) == ("message_start", "message_delta", "message_stop")
    assert events[0]["message"]["content"] == []
    for name in ("content_block_start", "content_block_stop"):
        assert [event["index"] for event in events if event["type"] == name] == [0, 1, 2, 3]


def test_a_document_of_plain_text_reaches_the_model(server, given):
    source = {"type": "text", "media_type": "text/plain", "data": "Notes"}
    request = {"messages": user([{"type": "document", "source": source}, text("Well?")])}
    seen = given(server, MESSAGES, request | {"max_tokens": 1})
    assert seen["messages"][0]["content"] == "Notes\nWell?"


def test_search_results_and_documents_of_blocks_reach_the_model(server, given):
    found = {
        "type": "search_result",
        "title": "Rivers",
        "source": "atlas",
        "content": [text("Nile")],
    }
    source = {"type": "content", "content": [text("One"), text("Two")]}
    document = {"type": "document", "title": "Notes", "source": source}
    seen = given(server, MESSAGES, {"messages": user([found, document, text("Well?")])})
    assert seen["messages"][0]["content"] == "Rivers\natlas\nNile\nNotes\nOne\nTwo\nWell?"


@pytest.mark.parametrize("kind", ["bash_20250124", "text_editor_20250728", "memory_20250818"])
def test_a_tool_of_anthropic_that_the_client_runs_is_refused(server, kind):
    answer = server.post(MESSAGES, {"messages": user("h"), "tools": [{"type": kind, "name": "a"}]})
    assert answer.status == 400 and kind in answer.text and "tools[0].type" in answer.text


def test_the_limit_wins_over_an_earlier_call(ask):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "write")]
    message = ask(user("l"), tools=tools, max_tokens=2)
    assert (message.content[0].name, message.stop_reason) == ("read", "max_tokens")


def test_a_full_context_is_told_from_the_limit(ask):
    assert ask(user("e".rjust(4040))).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(ask):
    message = ask([*user("h"), {"role": "assistant", "content": "So e"}], max_tokens=2)
    assert [block.text for block in message.content] == ["tick tock "]
    counts = message.usage
    assert counts.input_tokens + counts.cache_read_input_tokens == len("^userh$^assistantSo e")
    assert ask([*user("h"), {"role": "assistant", "content": ""}]).content[0].text == HELLO


def test_the_model_has_anthropic_s_fields(server, anthropic_of):
    models = anthropic_of(server).models
    assert [model.display_name for model in models.list()] == ["scripted"]
    model = models.retrieve("any")
    assert (model.type, model.lifecycle, model.max_input_tokens) == ("model", "active", 4096)
    assert model.created_at.year > 2020


def test_thinking_that_is_not_shown_still_comes_back(ask, server, given):
    first = ask(user("r"), thinking={"type": "adaptive", "display": "omitted"})
    assert first.content[0].thinking == ""
    turn = {"role": "assistant", "content": [block.model_dump() for block in first.content]}
    seen = given(server, MESSAGES, {"messages": [*user("r"), turn, *user("?")]})
    assert seen["messages"][1]["reasoning_content"] == THOUGHT


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "ab"), (None, "b"), ({"type": "thinking_turns", "value": 2}, "ab")]
)
def test_old_thinking_is_cleared_on_request(server, given, keep, kept):
    def turn(thought):
        blocks = [{"type": "thinking", "thinking": thought}, text("Done")]
        return [*user("Go"), {"role": "assistant", "content": blocks}]

    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    request = {"messages": [*turn("a"), *turn("b"), *user("?")], "context_management": edits}
    seen = given(server, MESSAGES, request)["messages"]
    assert "".join(message.get("reasoning_content", "") for message in seen) == kept
