"""What holds for every route: errors, access, the queue, and the life of the process."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import pytest
import scripted_model
from serving import read_until, user, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
APIS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]


def saying(cue, **fields):
    """A request that every API takes."""
    return {"messages": user(cue), "prompt": cue, "input": cue} | fields


@pytest.fixture(scope="module")
def narrow(start, scripted):
    """Runs one sequence, which with the cue "e" does not end, and lets three wait."""
    with start(scripted, "--parallel", 1, "--queue", 3) as server:
        yield server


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
        (CHAT, "stop", ["a"] * 65),
        (CHAT, "messages", []),
        (CHAT, "messages", None),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
        (CHAT, "response_format", {"type": "json_schema"}),
        (COMPLETIONS, "prompt", [384]),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", ""),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "suffix", "end"),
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
        (b"[" * 100_000, "nesting"),
        (b"{" + b",".join(b'"%d":0' % key for key in range(2000)) + b"}", "members"),
    ],
    ids=["empty", "binary", "huge", "deep", "wide"],
)
def test_a_bad_body_is_explained(server, body, why):
    answer = server.ask("POST", COMPLETIONS, body)
    assert answer.status == 400 and why in answer.json["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    answer = server.ask("POST", MESSAGES, None, Content_Length=str(1 << 40))
    assert (answer.status, answer.json["error"]["type"]) == (413, "request_too_large")


def test_routes_that_take_get(server, openai_of):
    assert [model.id for model in openai_of(server).models.list()] == ["scripted"]
    assert server.get("/health").json == {"status": "ok"}
    assert server.get("/v2/models").status == 404
    assert (server.get(CHAT).status, server.get(CHAT).headers["Allow"]) == (405, "POST")
    page = server.get("/")
    assert page.headers.get_content_type() == "text/html"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert not re.search("https?:|innerHTML", page.text)


def test_metrics_count_tokens_and_answers(server):
    before = server.metrics()
    server.post(COMPLETIONS, {"prompt": "counted h"})
    after = server.metrics()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] == 6
    name = 'responses_total{status="200"}'
    assert after[name] - before.get(name, 0) == 2


def test_the_key_guards_all_but_health_and_the_page(start, scripted, openai_of, anthropic_of):
    request = {"model": "any", "messages": user("h"), "max_tokens": 1}
    with start(scripted, "--context", 64, "--api-key", "secret") as server:
        assert openai_of(server, "secret").chat.completions.create(**request).choices
        assert anthropic_of(server, "secret").messages.create(**request).content
        with pytest.raises(openai.AuthenticationError):
            openai_of(server, "secretsecret").chat.completions.create(**request)
        with pytest.raises(anthropic.AuthenticationError):
            anthropic_of(server, "secre").messages.create(**request)
        paths = ["/", "/health", "/metrics", "/v1/models", "/tokenizer_info"]
        assert [server.get(path).status for path in paths] == [200, 200, 401, 401, 401]

        site = {"Origin": "https://chat.example", "Host": "llm.example"}
        assert "Authorization" in str(server.ask("OPTIONS", CHAT, **site).headers)
        answer = server.post(CHAT, request, Authorization="bearer secret", **site)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, "*")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "host.docker.internal:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "site.example:1", "Origin": "http://site.example:1"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
    ],
)
def test_without_a_key_other_sites_are_refused(server, headers, status):
    answer = server.post(CHAT, saying("h"), Content_Type="text/plain", **headers)
    assert answer.status == status and "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_and_keeps_the_prefix(narrow, stream):
    prompt = f"{stream} " * 100
    generated = narrow.metrics()["generated_tokens_total"]
    with narrow.begin(COMPLETIONS, {"prompt": prompt + "e", "stream": stream}):
        wait_until(lambda: narrow.metrics()["generated_tokens_total"] > generated)
    narrow.wait_for(requests_open=0, sequences_running=0)
    usage = narrow.post(COMPLETIONS, {"prompt": prompt + "h"}).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(prompt) - 64


def test_waiting_streams_get_pings_and_a_full_queue_refuses(narrow):
    with ExitStack() as stack:
        running = stack.enter_context(narrow.begin(CHAT, saying("e")))
        narrow.wait_for(sequences_running=1)
        chat, responses, messages = (
            stack.enter_context(narrow.begin(path, saying("h", stream=True)))
            for path in (CHAT, RESPONSES, MESSAGES)
        )
        narrow.wait_for(sequences_waiting=3)
        for path in APIS:
            answer = narrow.post(path, saying("h"))
            assert (answer.status, answer.json["error"]["type"]) == (429, "rate_limit_error")
        read_until(chat, b"\n: ping\n\n")
        read_until(responses, b'"response.in_progress","sequence_number":2')
        assert b"event: message_start" in read_until(messages, b"event: ping")
        running.close()
        read_until(chat, b"data: [DONE]")
        read_until(responses, b"event: response.completed")
        read_until(messages, b"event: message_stop")


def test_an_idle_server_uses_no_cpu(narrow):
    def ticks():
        fields = Path(f"/proc/{narrow.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    assert narrow.post(CHAT, saying("h")).status == 200
    time.sleep(0.5)
    before = ticks()
    time.sleep(1)
    assert ticks() - before <= 1  # Time that was already spent may round up.


def test_damaged_weights_fail_the_request_and_not_the_server(start, tmp_path):
    damaged = scripted_model.write(tmp_path / "damaged", strength=float("nan"))
    with start(damaged, "--context", 64) as server:
        answer = server.post(CHAT, saying("h"))
        assert answer.status == 500 and "not finite" in answer.text
        last = {path: server.post(path, saying("h", stream=True)).events[-1] for path in APIS}
        assert last[CHAT]["error"]["type"] == "server_error"
        assert last[RESPONSES]["type"] == "response.failed"
        assert last[MESSAGES]["type"] == "error"


def test_sigterm_tells_those_who_wait(start, scripted):
    with start(scripted) as server:
        connection = server.begin(CHAT, saying("e"))
        server.wait_for(sequences_running=1)
    with connection:
        assert read_until(connection, b"stopping").startswith(b"HTTP/1.1 503")


def test_a_server_that_is_loading_says_so_and_can_be_stopped(start, scripted, tmp_path):
    stuck = shutil.copytree(scripted, tmp_path / "stuck")
    os.mkfifo(stuck / "generation_config.json")
    with start(stuck, waits=False) as server:
        assert server.get("/health").status == server.post(CHAT, saying("h")).status == 503
        assert server.get("/").status == 200


def test_what_cannot_start_exits_with_the_reason(moerun, scripted, server, tmp_path):
    for arguments, status, why in [
        ([scripted, "--port", str(server.port)], 1, "in use"),
        ([tmp_path, "--port", "0"], 1, "config.json"),
        ([scripted, "--port", "0", "--chat-template", tmp_path / "absent"], 1, "absent"),
        ([scripted, "--port", "65536"], 2, "--port"),
        ([scripted, "--port", "0", "--api-key", ""], 2, "--api-key"),
    ]:
        result = subprocess.run([moerun, "serve", *arguments], capture_output=True, text=True)
        assert result.returncode == status and why in result.stderr


def test_the_benchmark_of_rates_runs(moerun, scripted):
    script = Path(__file__).parents[2] / "benchmarks/serve_rates.py"
    command = [sys.executable, script, moerun, scripted / "config.json", "--device", "reference"]
    command += ["--streams", "2", "--steps", "200", "--prefix", "300", "--context", "512"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    one, two, first_token = map(json.loads, lines)
    assert (one["streams"], two["streams"]) == (1, 2) and two["tokens_per_s"] > 0
    assert 300 <= first_token["cached_tokens"] < 350
