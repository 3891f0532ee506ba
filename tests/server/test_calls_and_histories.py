"""Slips in a model's calls, and odd histories, give the same results in all three APIs."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import scripted_model
from scripted_model import END, TEMPLATE
from serving import CHAT, MESSAGES, RESPONSES

PARAMETERS = {
    "read": {"path": "string", "lines": "integer"},
    "write": {"path": "string", "text": "string"},
    "run": {"cmd": "string"},
}
SCHEMAS = {
    name: {"type": "object", "properties": {key: {"type": kind} for key, kind in keys.items()}}
    for name, keys in PARAMETERS.items()
}
TOOLS = {
    CHAT: [{"function": {"name": name, "parameters": it}} for name, it in SCHEMAS.items()],
    RESPONSES: [{"type": "function", "name": n, "parameters": it} for n, it in SCHEMAS.items()],
    MESSAGES: [{"name": name, "input_schema": it} for name, it in SCHEMAS.items()],
}


@pytest.fixture(params=[CHAT, RESPONSES, MESSAGES])
def api(request):
    return request.param


def said(role, text):
    return [{"role": role, "content": text}]


def called(api, *calls):
    """Each call is an id, a name and the text of its arguments."""
    if api == RESPONSES:
        keys = ("type", "call_id", "name", "arguments")
        return [dict(zip(keys, ("function_call", *call), strict=True)) for call in calls]
    if api == MESSAGES:
        uses = [
            {"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in calls
        ]
        return [{"role": "assistant", "content": uses}]
    listed = [{"id": i, "function": {"name": name, "arguments": a}} for i, name, a in calls]
    return [{"role": "assistant", "tool_calls": listed}]


def answered(api, call, text):
    if api == RESPONSES:
        return [{"type": "function_call_output", "call_id": call, "output": text}]
    if api == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": call, "content": text}
        return [{"role": "user", "content": [result]}]
    return [{"role": "tool", "tool_call_id": call, "content": text}]


def post(server, api, history, limit=20, **fields):
    fields["input" if api == RESPONSES else "messages"] = history
    fields["max_output_tokens" if api == RESPONSES else "max_tokens"] = limit
    return server.post(api, {"tools": TOOLS[api], "temperature": 0} | fields)


def reply(server, api, cue, limit=20):
    """The reasoning, the content and the calls."""
    answer = post(server, api, said("user", cue), limit).json
    if api == CHAT:
        message = answer["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or []]
        texts = [message.get(key) or "" for key in ("reasoning_content", "content")]
    elif api == RESPONSES:
        items = answer["output"]
        calls = [item for item in items if item["type"] == "function_call"]
        texts = [
            "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
            for kind in ("reasoning", "message")
        ]
    else:
        blocks = answer["content"]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        calls = [use | {"arguments": json.dumps(use["input"])} for use in uses]
        texts = ["".join(block.get(key, "") for block in blocks) for key in ("thinking", "text")]
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.fixture(scope="module")
def serve(start, tmp_path_factory):
    @contextmanager
    def serve_scripts(template, scripts, special=()):
        scripts = {"h": ["Hello", END]} | scripts
        special = [*scripted_model.SPECIAL, *special]
        with patch.multiple(scripted_model, SCRIPTS=scripts, SPECIAL=special, TEMPLATE=template):
            folder = scripted_model.write(tmp_path_factory.mktemp("models") / "scripted")
        with start(folder, "--context", 8192) as server:
            yield server

    return serve_scripts


def lines(words):
    return words.replace(" ", "\n")


READ = lines("<tool_call> <function=read> <parameter=path> a.txt </parameter> ")
RUN = lines("<function=run> <parameter=cmd> ls </parameter> </function> </tool_call>")
WRITE = lines("<tool_call> <function=write> <parameter=path> a.txt ")
CLOSE = lines("</function> </tool_call>")
RAN = ("run", {"cmd": "ls"})
DELETE = '<tool_call>\n{"name": "delete_file", "arguments": {"path": "a.txt"}}\n</tool_call>'

# By cue: what the model writes, and then the reasoning, content and calls.
REPLIES = {
    "1": (
        WRITE + lines("<parameter=text> hi </parameter> ") + CLOSE,
        ("", "", [("write", {"path": "a.txt", "text": "hi"})]),
    ),
    "2": (f"{READ}</function>\n<tool_call>\n{RUN}", ("", "", [("read", {"path": "a.txt"}), RAN])),
    "3": (
        f"{READ}<parameter=lines>\n20\n{CLOSE}",
        ("", "", [("read", {"path": "a.txt", "lines": 20})]),
    ),
    "4": (f"I will look.\n\n{RUN}", ("", "I will look.", [RAN])),
    "5": (f"<think>\nList it.\n<tool_call>\n{RUN}\n</think>\n\n", ("List it.", "", [RAN])),
    "6": (
        '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}}\n</tool_call>',
        ("", "", [RAN]),
    ),
    "7": (DELETE, ("", DELETE, [])),
}
CUT = WRITE + lines("</parameter> <parameter=text> h")


@pytest.fixture(scope="module")
def qwen(serve):
    scripts = {cue: [text, END] for cue, (text, _) in REPLIES.items()}
    with serve(TEMPLATE, scripts | {"8": [f"{READ}{CLOSE}\n", CUT, "more", END]}) as server:
        yield server


@pytest.mark.parametrize("cue", REPLIES)
def test_a_call_with_a_slip(qwen, api, cue):
    assert reply(qwen, api, cue) == REPLIES[cue][1]


def test_a_call_that_is_cut_off_is_content(qwen, api):
    assert reply(qwen, api, "8", limit=2) == ("", CUT, [("read", {"path": "a.txt"})])


HARMONY = [
    '<|channel|>commentary to=functions.write json<|message|>{"path":"t.py","text":"END = \'<|',
    "end|>'\"}",
    "<|call|>",
]
THINKING = ["<think>", "The tag is </", "think>, so cut there.\n", "</think>", "\n\nDone.", END]
PYTHON = ["<|tool_call_start|>", "[run(cmd='grep 'main' a.c')]", "<|tool_call_end|>", END]


@pytest.mark.parametrize(
    ("sign", "script", "special", "expected"),
    [
        ("", THINKING, THINKING[0:4:3], ("The tag is </think>, so cut there.", "Done.", [])),
        (
            "<|channel|>",
            HARMONY,
            [],
            ("", "", [("write", {"path": "t.py", "text": "END = '<|end|>'"})]),
        ),
        (PYTHON[0], PYTHON, PYTHON[0:3:2], ("", "", [("run", {"cmd": "grep 'main' a.c"})])),
    ],
    ids=["spelled reasoning tag", "spelled end of a message", "unescaped quotes"],
)
def test_other_markups(serve, sign, script, special, expected):
    template = TEMPLATE.replace("<tool_call>", sign) if sign else TEMPLATE
    with serve(template, {"1": script}, special) as server:
        for api in TOOLS:
            assert reply(server, api, "1") == expected


SCALE = """{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}\
{{ raise_exception('No such effort') }}{% endif %}"""


@pytest.fixture(scope="module")
def published(serve, test_data):
    """Qwen3.5's template with Qwen3.8's efforts. A prompt that has SHOW comes back in an error."""
    source = (test_data / "templates" / "Qwen3.5-4B.jinja").read_text()
    shown = "{{ raise_exception(text | tojson) if 'SHOW' in text else text }}"
    with serve(f"{SCALE}{{% set text %}}{source}{{% endset %}}{shown}", {}) as server:
        yield server


def assert_shows(server, api, history, *parts):
    assert post(server, api, history, limit=1).status == 200
    marked = json.loads(json.dumps(history).replace(parts[-1], f"{parts[-1]} SHOW"))
    prompt = post(server, api, marked).json["error"]["message"]
    places = [prompt.index(part) for part in parts]
    assert places == sorted(places)


READ_A, READ_B = ("1", "read", '{"path": "a.txt"}'), ("2", "read", '{"path": "b.txt"}')


def test_results_follow_the_order_of_their_calls(published, api):
    history = said("user", "Read") + called(api, READ_A, READ_B)
    history += answered(api, "2", "text of b") + answered(api, "1", "text of a")
    assert_shows(published, api, history, "a.txt", "b.txt", "text of a", "text of b")


def test_a_history_needs_no_user(published, api):
    history = said("system", "Summary") + called(api, READ_A) + answered(api, "1", "text of a")
    assert_shows(published, api, history, "Summary", "a.txt", "text of a")


def test_a_result_may_answer_no_call(published):
    event = {"type": "function_call_output", "name": "timer", "output": "Time is up"}
    assert_shows(published, RESPONSES, [*said("user", "Go"), event], "Go", "Time is up")


@pytest.mark.parametrize("api", [CHAT, RESPONSES])  # Messages has arguments as objects.
def test_past_arguments_may_be_cut_off(published, api):
    history = said("user", "Read") + called(api, ("1", "read", '{"path": "a.t'))
    history += answered(api, "1", "Bad arguments")
    assert_shows(published, api, history, "<function=read>", "a.t", "Bad arguments")


def test_an_effort_that_the_template_lacks(published, api):
    effort = {
        CHAT: {"reasoning_effort": "high"},
        RESPONSES: {"reasoning": {"effort": "high"}},
        MESSAGES: {"output_config": {"effort": "high"}},
    }
    assert post(published, api, said("user", "Hi"), limit=1, **effort[api]).status == 200


def test_the_template_completes_no_special_token(published):
    def count(name):
        history = said("user", "Hi") + called(CHAT, ("1", name, json.dumps({name: 1})))
        return post(published, CHAT, history, limit=1).json["usage"]["prompt_tokens"]

    assert count("<|im_end|") == count("<|im_and|")
