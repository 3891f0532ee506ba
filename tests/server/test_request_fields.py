"""A field that changes the answer is obeyed or refused by name, on every route."""

import pytest
from scripted_model import HELLO, token_ids
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, saying, user

CONVERSATIONS = [CHAT, RESPONSES, MESSAGES]

# A value that asks for something, and values that do not.
REFUSED = {
    "structural_tag": ({"type": "structural_tag"}, {}),
    "documents": ([{"title": "a", "text": "b"}], []),
    "bad_words": (["a"], []),
    "best_of": (2, 1),
    "typical_p": (0.9, 1.0),
    "mirostat": (2, 0),
    "dry_multiplier": (0.8, 0.0),
    "repeat_penalty": (1.1, 1),
    "modalities": (["text", "audio"], ["text"]),
    "truncation": ("auto", "disabled"),
    "truncate_prompt_tokens": (5, None),
    "chat_template": ("{{ messages }}", ""),
    "function_call": ({"name": "f"}, "auto"),
    "background": (True, False),
    "mcp_servers": ([{"type": "url"}], []),
    "include_stop_str_in_output": (True, False),
}


def said(server, path, request):
    answer = server.post(path, request).json
    if path == RESPONSES:
        return answer["output"][-1]["content"][0]["text"]
    if path == MESSAGES:
        return answer["content"][-1]["text"]
    choice = answer["choices"][0]
    return choice["text"] if path == COMPLETIONS else choice["message"]["content"]


def assert_refused(answer, *words):
    assert answer.status == 400, answer.text
    assert all(word in answer.json["error"]["message"] for word in words), answer.text


@pytest.mark.parametrize("path", [*APIS, f"{MESSAGES}/count_tokens"])
def test_what_is_not_obeyed_is_refused_unless_it_asks_for_nothing(server, path):
    for name, (asking, *harmless) in REFUSED.items():
        assert_refused(server.post(path, saying("h") | {name: asking}), f"'{name}'")
        for value in harmless:
            assert server.post(path, saying("h") | {name: value}).status == 200, (name, value)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *[(path, "n", 2) for path in (RESPONSES, MESSAGES)],
        *[(path, "top_logprobs", 2) for path in (COMPLETIONS, RESPONSES, MESSAGES)],
        *[(path, "add_generation_prompt", False) for path in CONVERSATIONS],
        (CHAT, "echo", True),
        (CHAT, "cache_salt", "x" * 1025),
        (CHAT, "cache_salt", 1),
        (COMPLETIONS, "continue_final_message", True),
        (RESPONSES, "include", ["message.output_text.logprobs"]),
        (RESPONSES, "prompt", {"id": "pmpt_1"}),
        (RESPONSES, "context_management", [{"type": "compaction"}]),
        (MESSAGES, "context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        (MESSAGES, "thinking", {"type": "sometimes"}),
        ("/tokenize", "with_pieces", True),
    ],
)
def test_what_one_route_cannot_do_is_refused_there(server, path, name, value):
    assert_refused(server.post(path, saying("h") | {name: value}), name)


@pytest.mark.parametrize("path", APIS)
def test_any_api_s_name_for_an_end_counts(server, path):
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"):
        assert said(server, path, saying("e") | {name: 2}) == "tick tock "
    for name in ("stop", "stop_sequences"):
        assert said(server, path, saying("e") | {name: ["ock"]}) == "tick t"
    assert said(server, path, saying("e", stop_token_ids=[token_ids()[b"tock "]])) == "tick "


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_any_api_s_name_for_thinking_counts(server, given, path):
    def seen(**fields):
        variables = given(server, path, saying("?", **fields))
        return variables["think"], variables["effort"]

    for thinks in (False, True):
        assert seen(enable_thinking=thinks) == seen(
            chat_template_kwargs={"enable_thinking": thinks}
        )
        assert seen(enable_thinking=thinks)[0] is thinks
    assert seen(thinking={"type": "disabled"})[0] is False
    low = {"effort": "low"}
    assert seen(reasoning_effort="low") == seen(reasoning=low) == seen(output_config=low)
    assert seen(reasoning=low)[1] == "low"


def test_verbosity_is_put_in_words(server, given):
    for path, fields in [(CHAT, {"verbosity": "low"}), (RESPONSES, {"text": {"verbosity": "low"}})]:
        system, question = given(server, path, saying("?", **fields))["messages"]
        assert "short" in system["content"] and question["content"] == "?"
    assert len(given(server, CHAT, saying("?", verbosity="medium"))["messages"]) == 1


def test_what_agents_send_stays_accepted(server):
    function = {"name": "f", "strict": True, "parameters": {"type": "object"}}
    for path, fields in {
        CHAT: {"tools": [{"type": "function", "function": function}], "store": False},
        RESPONSES: {
            "tools": [{"type": "function"} | function],
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "1",
        },
        MESSAGES: {
            "tools": [{"name": "f", "strict": True, "input_schema": {"type": "object"}}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        },
    }.items():
        assert said(server, path, saying("h", **fields)) == HELLO


DATA = "data:image/png;base64," + "A" * 6_000_000
ATTACHMENTS = [
    (CHAT, "text", {"type": "image_url", "image_url": {"url": DATA}}),
    (CHAT, "text", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
    (CHAT, "text", {"type": "file", "file": {"file_data": "AAAA"}}),
    (RESPONSES, "input_text", {"type": "input_image", "image_url": DATA}),
    (RESPONSES, "input_text", {"type": "input_file", "file_data": "AAAA"}),
    (MESSAGES, "text", {"type": "image", "source": {"type": "base64", "data": DATA}}),
    (MESSAGES, "text", {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
]


@pytest.mark.parametrize(
    ("path", "kind", "part"), ATTACHMENTS, ids=[part["type"] for *_, part in ATTACHMENTS]
)
def test_an_attachment_is_refused_only_in_the_user_s_last_message(server, given, path, kind, part):
    name = "input" if path == RESPONSES else "messages"
    asked = user([{"type": kind, "text": "What is the total on this receipt"}, part])
    assert_refused(server.post(path, {name: asked}), "reads only text")
    history = [*asked, {"role": "assistant", "content": "Sorry"}, *user("?")]
    assert "left out" in given(server, path, {name: history})["messages"][0]["content"]
