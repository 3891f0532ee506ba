"""`moerun tokenize --render` gives the same prompts as transformers."""

import json
import os
import subprocess
from datetime import date, datetime, timedelta, timezone

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

TEMPLATES = [
    "templates/LFM2-8B-A1B",
    "templates/Qwen-Qwen3-0.6B",
    "templates/Qwen3.5-4B",
    "templates/ibm-granite-granite-3.3-2B-Instruct",
    "templates/ibm-granite-granite-4.0",
    "templates/meta-llama-Llama-3.1-8B-Instruct",
    "templates/microsoft-Phi-3.5-mini-instruct",
    "templates/mistralai-Mistral-Nemo-Instruct-2407",
    "templates/openai-gpt-oss-120b",
    "next-templates/GLM-4.6",
    "next-templates/MiniMax-M2",
    "next-templates/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "next-templates/Qwen3-Coder",
    "next-templates/google-gemma-4-31B-it",
    "next-templates/ibm-granite-granite-4.1",
]

FOREIGN = "\u3000 Grüße, 世界 👩‍👩‍👧 مرحبا e\u0301\u00a0\r\n"
HOSTILE = "{{ 7 * 7 }} {% endfor %} {# c #} %s {0} <b a='1'>&\"\\n\\ \x00\x1b\x7f\u2028"

BOOKING = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'Like "Zürich" <CH> & 東京'},
        "class": {"type": "string", "enum": ["first", "second"], "default": "second"},
        "nights": {"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1, "default": 1},
        "budget": {"type": "number", "default": 100.0, "multipleOf": 1e-5, "maximum": 1e16},
        "pets": {"type": "boolean", "default": False},
        "note": {"type": ["string", "null"], "nullable": True, "default": None},
        "tags": {"type": "array", "items": {"type": "string"}, "default": []},
        "anything": {"type": "array"},
        "guests": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
                "required": ["name"],
            },
        },
        "when": {"oneOf": [{"type": "string", "description": "A day"}, {"type": "number"}]},
        "items": {"type": "object", "properties": {}},
    },
    "required": ["city", "guests"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "book", "description": "Books a room.\nÇa va.", "parameters": BOOKING},
    },
    {"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}},
]
ARGUMENTS = {"city": FOREIGN, "budget": 2.50, "pets": True, "note": None, "guests": [{"age": 3}]}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, identifier="call12345"):
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def result(content):
    return message("tool", content, tool_call_id="call12345")


def with_tools(*messages):
    return {"messages": [USER, *messages], "tools": TOOLS}


def with_options(**options):
    return {"messages": [USER], "chat_template_kwargs": options}


SYSTEM = message("system", " Be brief.\n")
USER = message("user", "Hello!")
REPLY = message("assistant", "Hi.\n")
CALL = message("assistant", "", tool_calls=[call("book", ARGUMENTS)])

# Every template accepts these.
ORDINARY = {
    "one turn": {"messages": [USER]},
    "system prompt": {"messages": [SYSTEM, USER]},
    "several turns": {"messages": [SYSTEM, USER, REPLY, USER, REPLY, USER]},
    "ends in a reply": {"messages": [USER, REPLY]},
    "non-ASCII": {"messages": [message(r, FOREIGN) for r in ("system", "user", "assistant")]},
    "template syntax": {"messages": [message(r, HOSTILE) for r in ("system", "user", "assistant")]},
    "empty text": {"messages": [message("system", ""), message("user", "")]},
    "tools": with_tools(),
    "no tools": {"messages": [USER], "tools": []},
    "tools and system prompt": {"messages": [SYSTEM, USER, REPLY, USER], "tools": TOOLS},
    "tool call": with_tools(CALL, result(HOSTILE + FOREIGN)),
    "answer after a call": with_tools(CALL, result("ok"), CALL, result("no"), REPLY, USER),
    "null fields": {"messages": [USER, {**REPLY, "tool_calls": None, "thinking": None}, USER]},
    "reasoning": {"messages": [USER, {**REPLY, "reasoning_content": "\nHm.\n"}] * 2},
    "thinking": with_tools({**CALL, "thinking": FOREIGN}, result("ok")),
    "inline reasoning": {"messages": [USER, message("assistant", "<think>\né\n</think>\n\nHi")]},
    "thinking off": with_options(enable_thinking=False, reasoning_effort="low"),
    "thinking on": with_options(enable_thinking=True, thinking=True, model_identity="Me"),
    "built-in tools": with_options(builtin_tools=["browser", "python", "code_interpreter"]),
    "documents": with_options(
        documents=[{"doc_id": 1, "title": "é", "text": FOREIGN}],
        controls={"citations": True, "length": "short"},
    ),
    "options and tools": {
        **with_options(tools_in_user_message=False, date_string="1 May", bos_token="[B]"),
        "tools": TOOLS,
    },
    "no generation prompt": with_options(add_generation_prompt=False),
}

# Some templates reject these.
UNUSUAL = {
    "two calls": with_tools(
        message("assistant", "Wait.", tool_calls=[call("now", {}), call("book", ARGUMENTS)]),
        result("noon"),
        result("ok"),
    ),
    "null content": with_tools({**CALL, "content": None}, result("ok")),
    "arguments as text": with_tools({**CALL, "tool_calls": [call("now", '{"a": 1}')]}),
    "short call id": with_tools({**CALL, "tool_calls": [call("now", {}, "1")]}),
    "structured result": with_tools(CALL, result({"price": 1e-7, "name": "it's é", "ok": True})),
    "result without a call": with_tools(result("ok")),
    "content parts": {"messages": [message("user", [{"type": "text", "text": FOREIGN}] * 2)]},
    "two user turns": {"messages": [USER, USER]},
    "late system prompt": {"messages": [USER, SYSTEM, USER]},
    "system prompt alone": {"messages": [SYSTEM], "tools": TOOLS},
    "unknown role": {"messages": [USER, message("narrator", "Later.")]},
    "channel tags": {"messages": [USER, message("assistant", "<|channel|>final<|message|>Hi")]},
}


def write_model(folder, files):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())


def render(moerun, folder, request, *flags, env=None):
    path = folder / "request.json"
    path.write_text(json.dumps(request, ensure_ascii=False), encoding="utf-8")
    command = [moerun, "tokenize", folder, "--request", path, "--render", *flags]
    return subprocess.run(command, capture_output=True, env=env, timeout=60)


def prompt(moerun, folder, request, *flags, env=None):
    done = render(moerun, folder, request, *flags, env=env)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def expected_prompt(tokenizer, request):
    options = {"add_generation_prompt": True, **request.get("chat_template_kwargs", {})}
    return tokenizer.apply_chat_template(
        request["messages"], tools=request.get("tools"), tokenize=False, **options
    )


def assert_same_prompt(moerun, folder, tokenizer, request):
    day = date.today()
    ours, theirs = prompt(moerun, folder, request), expected_prompt(tokenizer, request)
    if date.today() != day:  # Some templates print the date.
        ours, theirs = prompt(moerun, folder, request), expected_prompt(tokenizer, request)
    assert ours == theirs


@pytest.fixture(scope="module", params=TEMPLATES)
def published(request, test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    source = (test_data / f"{request.param}.jinja").read_text(encoding="utf-8")
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    write_model(folder, {"chat_template.jinja": source, "tokenizer_config.json": config})
    return folder, PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_conversation(moerun, published, name):
    assert_same_prompt(moerun, *published, ORDINARY[name])


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_conversation_is_rendered_or_rejected_alike(moerun, published, name):
    folder, tokenizer = published
    try:
        expected_prompt(tokenizer, UNUSUAL[name])
    except Exception as error:
        done = render(moerun, folder, UNUSUAL[name])
        assert (done.returncode, done.stdout) == (1, b"")
        is_raised_by_template = type(error).__name__ == "TemplateError"
        assert (str(error) if is_raised_by_template else ", line ") in done.stderr.decode()
    else:
        assert_same_prompt(moerun, folder, tokenizer, UNUSUAL[name])


def test_long_agent_session(moerun, published):
    turns = [CALL, result(FOREIGN * 20), REPLY, USER] * 300
    assert_same_prompt(moerun, *published, with_tools(*turns))


def test_template_saved_on_windows(moerun, published, tmp_path):
    folder, tokenizer = published
    source = "\ufeff" + tokenizer.chat_template.replace("\n", "\r\n")
    (tmp_path / "windows.jinja").write_bytes(source.encode())
    request = ORDINARY["answer after a call"]
    saved = prompt(moerun, folder, request, "--chat-template", tmp_path / "windows.jinja")
    assert saved == prompt(moerun, folder, request)


TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token is defined }}|{{ image_token }}"
NAMED = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
LAYOUTS = {
    "string in the config": {"tokenizer_config.json": {"chat_template": "config"}},
    "named list": {"tokenizer_config.json": {"chat_template": NAMED}},
    "file over config": {
        "chat_template.jinja": "file\n",
        "chat_template.json": {"chat_template": "processor"},
        "tokenizer_config.json": {"chat_template": NAMED},
    },
    "config over chat_template.json": {
        "chat_template.json": {"chat_template": "processor"},
        "tokenizer_config.json": {"chat_template": "config"},
    },
    "named files": {
        "chat_template.jinja": "file",
        "additional_chat_templates/tool_use.jinja": "file for tools",
    },
    "tokens as strings and objects": {
        "tokenizer_config.json": {
            "chat_template": TOKENS,
            "add_bos_token": True,
            "bos_token": "<é>",
            "eos_token": {"__type": "AddedToken", "content": "</s>"},
            "pad_token": None,
            "extra_special_tokens": {"image_token": "<image>"},
        }
    },
    "token map over an old config": {
        "tokenizer_config.json": {"chat_template": TOKENS, "bos_token": "<old>", "pad_token": "p"},
        "special_tokens_map.json": {
            "bos_token": "<s>",
            "eos_token": {"content": "</s>"},
            "pad_token": None,
        },
    },
    "new config over the token map": {
        "tokenizer_config.json": {
            "chat_template": TOKENS,
            "bos_token": "<new>",
            "added_tokens_decoder": {},
        },
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>"},
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(moerun, tmp_path, name):
    write_model(tmp_path, LAYOUTS[name])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for conversation in ("one turn", "tools", "no tools"):
        assert_same_prompt(moerun, tmp_path, tokenizer, ORDINARY[conversation])


LINES = """{% for message in messages %}
  {% if tools %}
{{ tools | length }} tools
  {% endif %}
{{ message.role + ':
' + message.content }} é
{% endfor %}
assistant:"""


def config(entry):
    return json.dumps({"chat_template": entry}, indent=2, ensure_ascii=False)


# The file, and its text for a template. Only transformers' processors read chat_template.json.
PLACES = {
    "file": ("chat_template.jinja", str),
    "named file": ("additional_chat_templates/tool_use.jinja", str),
    "flag": ("my template é.txt", str),
    "string": ("tokenizer_config.json", config),
    "list": ("tokenizer_config.json", lambda text: config([{"name": "default", "template": text}])),
    "chat_template.json": ("chat_template.json", config),
}
EDITORS = {
    "plain": lambda text: text,
    "last newline": lambda text: text + "\n",
    "blank last line": lambda text: text + "\n\n",
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
}


@pytest.mark.parametrize("editor", EDITORS)
@pytest.mark.parametrize("place", PLACES)
def test_template_as_an_editor_saves_it(moerun, tmp_path, place, editor):
    (name, wrap), save = PLACES[place], EDITORS[editor]
    source = save(LINES)
    write_model(tmp_path, {name: save(wrap(source)) if name.endswith(".json") else source})
    flags = ["--chat-template", tmp_path / name] if place == "flag" else []
    # transformers would put the byte order mark in the prompt.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=source.lstrip("\ufeff")
    )
    request = ORDINARY["tools and system prompt"]
    assert prompt(moerun, tmp_path, request, *flags) == expected_prompt(tokenizer, request)


@pytest.mark.parametrize("hours", [-12, 14])
def test_date_is_local(moerun, tmp_path, hours):
    write_model(tmp_path, {"chat_template.jinja": "{{ strftime_now('%d %B %Y, %H%z') }}"})
    zone = timezone(timedelta(hours=hours))
    before = datetime.now(zone)
    env = {**os.environ, "TZ": f"ZZZ{-hours}"}
    printed = prompt(moerun, tmp_path, {"messages": [USER]}, env=env)
    assert printed in [f"{moment:%d %B %Y, %H}" for moment in (before, datetime.now(zone))]


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4116\n"
ENDLESS = "{% set a = 'a' * 10 ** 6 %}{% for c in a if 'b' in a %}{% endfor %}"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "has no default chat template"),
        ({"chat_template.jinja": ""}, "chat_template.jinja is empty"),
        ({"chat_template.jinja": "\n{% if %}"}, "chat_template.jinja, line 2: expected an expr"),
        ({"tokenizer_config.json": '{"chat_'}, "tokenizer_config.json is not valid JSON"),
        ({"chat_template.jinja": LINES[:60]}, "If the file is damaged, get it again"),
        ({"chat_template.jinja": POINTER}, "chat_template.jinja is a Git LFS pointer"),
        ({PLACES["named file"][0]: POINTER}, "tool_use.jinja is a Git LFS pointer"),
        ({"tokenizer_config.json": POINTER}, "tokenizer_config.json is a Git LFS pointer"),
        ({"chat_template.json": config(LINES)[:60]}, "chat_template.json is not valid JSON"),
        ({"chat_template.jinja": ENDLESS}, "line 1: the template takes more than 100000000 steps"),
        ({"tokenizer_config.json": "[" * 10**6}, "tokenizer_config.json nests more than 200"),
        ({"tokenizer_config.json": []}, "tokenizer_config.json is not a JSON object"),
        ({"tokenizer_config.json": {"chat_template": 1}}, "chat_template must be a string"),
        ({"tokenizer_config.json": {"chat_template": NAMED[:2]}}, "only for requests with tools"),
    ],
)
def test_bad_model(moerun, tmp_path, files, complaint):
    write_model(tmp_path, files)
    done = render(moerun, tmp_path, {"messages": [USER]})
    assert (done.returncode, done.stdout) == (1, b"")
    assert complaint in done.stderr.decode()


def test_weights_given_as_the_template_are_not_read(moerun, tmp_path):
    write_model(tmp_path, {"model.safetensors": ""})
    os.truncate(tmp_path / "model.safetensors", 2**32)
    flags = ["--chat-template", tmp_path / "model.safetensors"]
    done = render(moerun, tmp_path, {"messages": [USER]}, *flags)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"model.safetensors is longer than 1 MiB" in done.stderr


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([USER], "'messages' must be a list"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": [USER, "Hi"]}, "messages[1] must be an object"),
        ({"messages": [USER, {"content": "Hi"}]}, "messages[1] needs a 'role'"),
        ({"messages": [message(None, "Hi")]}, "messages[0] needs a 'role'"),
        (with_options(deep=json.loads("[" * 250 + "]" * 250)), "nests more than 200 levels"),
        ({"messages": [USER], "tools": {}}, "'tools' must be a list"),
        ({"messages": [USER], "chat_template_kwargs": [1]}, "must be an object"),
        (with_options(messages=[]), "'messages' belongs in the request itself"),
    ],
)
def test_bad_request(moerun, tmp_path, body, complaint):
    write_model(tmp_path, {"chat_template.jinja": "text"})
    done = render(moerun, tmp_path, body)
    assert (done.returncode, done.stdout) == (1, b"")
    assert complaint in done.stderr.decode()
