"""What holds for every route: access, the queue, and the life of the process."""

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
from serving import (
    APIS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    read_until,
    saying,
    user,
    wait_until,
)


@pytest.fixture(scope="module")
def narrow(start, scripted):
    """Runs one sequence, which with the cue "e" does not end, and lets three wait."""
    with start(scripted, "--parallel", 1, "--queue", 3) as server:
        yield server


def test_routes_that_take_get(server, openai_of):
    assert [model.id for model in openai_of(server).models.list()] == ["scripted"]
    for name in ("scripted", "another/name"):
        assert openai_of(server).models.retrieve(name).id == "scripted"
    assert server.get("/v1/models/").status == 404
    assert server.get("/health").json == {"status": "ok"}
    assert server.get("/v2/models").status == 404
    assert (server.get(CHAT).status, server.get(CHAT).headers["Allow"]) == (405, "POST")
    page = server.get("/")
    assert page.headers.get_content_type() == "text/html"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert not re.search("https?:|innerHTML", page.text)
    for name in re.findall(r'(?:src|href)="(page/.*?)"', page.text):
        kind = "text/css" if name.endswith(".css") else "text/javascript"
        assert server.get(f"/{name}").headers.get_content_type() == kind
    assert server.get("/page/../page.cpp").status == 404


def test_the_model_may_have_an_alias(start, scripted):
    with start(scripted, "--context", 64, "--alias", "local") as server:
        assert server.get("/v1/models").json["data"][0]["id"] == "local"
        assert server.post(CHAT, saying("h")).json["model"] == "local"


def test_paths_may_have_spaces_and_accents(start, tmp_path):
    folder = scripted_model.write(tmp_path / "my modèl")
    template = (folder / "chat_template.jinja").rename(tmp_path / "le modèle.jinja")
    with start(folder, "--context", 64, "--chat-template", template) as server:
        reply = server.post(CHAT, saying("h")).json
    assert reply["model"] == "my modèl"
    assert reply["choices"][0]["message"]["content"] == scripted_model.HELLO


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
        paths = ["/", "/health", "/metrics", "/v1/models", "/v1/models/any", "/tokenizer_info"]
        assert [server.get(path).status for path in paths] == [200, 200, 401, 401, 401, 401]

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
    assert narrow.post(CHAT, saying("h")).status == 200
    time.sleep(0.5)
    before = narrow.cpu_seconds()
    time.sleep(1)
    assert narrow.cpu_seconds() - before < 0.015  # Time already spent may round up to a tick.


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
    command += ["--streams", "2", "--steps", "200", "--prefix", "300", "--prompt", "40"]
    command += ["--context", "512"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    one, two, deep, batch, first_token = map(json.loads, lines)
    assert deep["tokens_per_s"] > 0 and batch["tokens_per_s"] > 0
    assert (one["streams"], two["streams"]) == (1, 2) and two["tokens_per_s"] > 0
    assert 300 <= first_token["cached_tokens"] < 350
