"""/v1/responses, through the official client and as Codex sends it."""

import json

import openai
import pytest
from scripted_model import HELLO, THOUGHT
from serving import RESPONSES, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
READ = {"type": "function", "name": "read", "description": "Reads", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"}
CODEX_TOOLS = [
    {"type": "namespace", "name": "mcp__files", "description": "Files", "tools": [READ]},
    {"type": "custom", "name": "patch", "description": "Edits", "format": GRAMMAR},
    {"type": "web_search"},
]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, openai_of):
    def create(text, **fields):
        api = openai_of(server).responses
        if request.param == "whole":
            return api.create(model="any", input=text, **fields)
        with api.stream(model="any", input=text, **fields) as stream:
            return stream.get_final_response()

    return create


def test_text(ask):
    response = ask("h")
    assert (response.status, response.output_text) == ("completed", HELLO)
    assert response.usage.output_tokens == 6
    assert response.usage.total_tokens == response.usage.input_tokens + 6


def test_reasoning(ask):
    response = ask("r")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, "It is four.")
    assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_a_reply_that_is_cut_says_so(ask):
    response = ask("e", max_output_tokens=2)
    assert (response.status, response.output_text) == ("incomplete", "tick tock ")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_turn_with_tools(ask):
    output = ask("c", tools=TOOLS).output
    assert [item.type for item in output] == ["reasoning", "message"] + ["function_call"] * 2
    assert [json.loads(call.arguments)["city"] for call in output[2:]] == ["Zürich", "Oslo"]
    items = [{"role": "user", "content": "c"}, *(item.model_dump() for item in output)]
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "h"}
        for call in output[2:]
    ]
    response = ask(items, tools=TOOLS)
    assert response.output_text == HELLO
    assert response.usage.input_tokens_details.cached_tokens >= 128


def test_calls_return_to_their_namespace_and_kind(ask):
    read, patch = ask("n", tools=CODEX_TOOLS).output
    assert (read.type, read.namespace, read.name) == ("function_call", "mcp__files", "read")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a\n-b")


def test_what_codex_sends_reaches_the_template(server, given):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    call = {"call_id": "1", "namespace": "mcp__files", "name": "read", "arguments": '{"a": 1}'}
    items = [
        message("developer", "input_text", "Sandboxed"),
        message("user", "input_text", "Fix it"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        message("assistant", "output_text", "On it"),
        {"type": "web_search_call", "status": "completed"},
        {"type": "function_call"} | call,
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "Done?"},
    ]
    request = {"instructions": "Code", "input": items, "tools": CODEX_TOOLS}
    seen = given(server, RESPONSES, request | {"reasoning": {"effort": "low", "summary": "auto"}})
    system, question, turn, image, done = seen["messages"]
    assert system["content"].split() == ["Code", "Sandboxed"]
    assert question["content"] == "Fix it"
    assert (turn["reasoning_content"], turn["content"]) == ("Hm", "On it")
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "mcp__files__read", "arguments": {"a": 1}},
        {"name": "patch", "arguments": {"input": "+a"}},
    ]
    assert "image" in image["content"] and done["tool_call_id"] == "2"
    read, patch = (tool["function"] for tool in seen["tools"])
    assert read == {"name": "mcp__files__read", "description": "Reads", "parameters": SCHEMA}
    assert "start: LINE+" in patch["parameters"]["properties"]["input"]["description"]
    assert seen["effort"] == "low"


def test_tools_and_agents_may_speak_in_items(server, given):
    def items(cue):
        newer = CODEX_TOOLS[0] | {"tools": [READ | {"description": "Newer"}]}
        lists = [{"type": "additional_tools", "tools": tools} for tools in (CODEX_TOOLS, [newer])]
        return [*lists, {"type": "agent_message", "content": [{"type": "input_text", "text": cue}]}]

    seen = given(server, RESPONSES, {"input": items("?")})
    assert seen["messages"] == [{"role": "user", "content": "?"}]
    assert [tool["function"]["description"] for tool in seen["tools"]] == ["Newer", "Edits"]
    output = server.post(RESPONSES, {"input": items("n")}).json["output"]
    assert [item["type"] for item in output] == ["function_call", "custom_tool_call"]


def test_the_form_of_a_stream(server):
    answer = server.post(RESPONSES, {"input": "c", "tools": TOOLS, "stream": True})
    events = answer.events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert answer.text.startswith("event: response.created\ndata: ")
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    assert all(e["item_id"] == output[e["output_index"]]["id"] for e in events if "delta" in e)
    assert [event["type"] for event in events if event.get("output_index") == 2] == [
        "response.output_item.added",
        "response.function_call_arguments.delta",
        "response.function_call_arguments.done",
        "response.output_item.done",
    ]


def test_an_overflow_fails_inside_a_stream(server, openai_of):
    answer = server.post(RESPONSES, {"input": "h" * 5000, "stream": True})
    last = answer.events[-1]
    assert (answer.status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as caught:
        openai_of(server).responses.create(model="any", input="h" * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_the_limit_wins_over_an_earlier_call(ask):
    tools = [{"type": "function", "name": name, "parameters": {}} for name in ("read", "write")]
    response = ask("l", tools=tools, max_output_tokens=2)
    assert (response.output[0].name, response.status) == ("read", "incomplete")


def test_an_event_from_outside_needs_no_call(server, given):
    def items(cue):
        event = {"type": "function_call_output", "name": "timer", "output": f"Time is up{cue}"}
        return [*user("Go"), event]

    assert server.post(RESPONSES, {"input": items("")}).status == 200
    seen = given(server, RESPONSES, {"input": items("?")})
    assert "Time is up" in seen["messages"][-1]["content"]


def test_results_without_ids_answer_the_calls_in_order(server, given):
    calls = [
        {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in "12"
    ]
    results = [{"type": "function_call_output", "output": text} for text in ("One", "Two?")]
    seen = given(server, RESPONSES, {"input": [*user("Go"), *calls, *results]})
    pairs = [(message["tool_call_id"], message["content"]) for message in seen["messages"][2:]]
    assert pairs == [("1", "One"), ("2", "Two?")]


@pytest.mark.parametrize(
    ("field", "entry"),
    [
        ("tools", {"type": "apply_patch"}),
        ("tools", {"type": "local_shell"}),
        ("tools", {"type": "shell", "environment": {"type": "local"}}),
        ("tools", {"type": "tool_search", "execution": "client"}),
        ("input", {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}}),
        ("input", {"type": "shell_call_output", "call_id": "1", "output": []}),
        ("input", {"type": "apply_patch_call_output", "call_id": "1"}),
    ],
)
def test_a_tool_of_openai_that_the_client_runs_is_refused(server, field, entry):
    answer = server.post(RESPONSES, {"input": "h"} | {field: [entry]})
    assert (answer.status, answer.json["error"]["param"]) == (400, f"{field}[0].type")


def test_an_update_sets_the_effort_or_is_refused(server, given):
    def request(**update):
        items = [{"type": "configuration_update"} | update, *user("?")]
        return {"input": items, "reasoning": {"effort": "high"}}

    plain = {"format": {"type": "text"}}
    seen = given(server, RESPONSES, request(reasoning={"effort": "low"}, text=plain))
    assert seen["effort"] == "low"
    for name, update in [
        ("text.format", {"text": {"format": {"type": "json_schema"}}}),
        ("tools", {"tools": {"remove": [{"name": "f"}]}}),
    ]:
        assert (
            server.post(RESPONSES, request(**update)).json["error"]["param"] == f"input[0].{name}"
        )


def test_earlier_reasoning_is_dropped_on_request(server, given):
    thought = {"type": "reasoning", "summary": [{"text": "Hm"}]}
    items = [*user("Go"), thought, {"role": "assistant", "content": "Done"}, *user("?")]
    for context, is_kept in [("all_turns", True), ("current_turn", False)]:
        seen = given(server, RESPONSES, {"input": items, "reasoning": {"context": context}})
        assert ("reasoning_content" in seen["messages"][1]) == is_kept
