"""The log, ids, histograms, draining, keys from the environment, origins and the cap on replies."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from scripted_model import token_ids
from serving import APIS, CHAT, COMPLETIONS, read_until, saying, wait_until

HISTOGRAMS = ["time_to_first_token_seconds", "time_per_output_token_seconds", "queue_seconds"]


def logged(server, count):
    """The lines after the one that says that the server is ready."""

    def lines():
        return server.log.partition("ready:")[2].splitlines()[1:]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def test_each_request_has_one_line_without_its_text_or_key(start, scripted):
    with start(scripted, "--api-key", "sesame", "--log", "json") as server:
        answer = server.post(COMPLETIONS, {"prompt": "private h"}, x_api_key="sesame")
        server.post(f"{CHAT}?private", saying("private"), x_api_key="private")
        server.get("/v1/models/private", x_api_key="sesame")
        server.get("/private")
        endless = json.dumps({"prompt": "e", "stream": True})
        with server.connect() as connection:
            head = f"POST {COMPLETIONS} HTTP/1.1\r\nx-api-key: sesame\r\n"
            connection.sendall(f"{head}Content-Length: {len(endless)}\r\n\r\n{endless}".encode())
            read_until(connection, b"tock")
        good, *others, left = lines = [json.loads(line) for line in logged(server, 5)]
        assert not re.search("private|sesame", server.log)
    assert (good["id"], good["route"]) == (answer.headers["x-request-id"], COMPLETIONS)
    assert [good[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [9, 0, 6]
    assert 0 <= good["queue_ms"] <= good["first_token_ms"] <= good["total_ms"]
    assert [line["status"] for line in lines] == [200, 401, 200, 404, 499]
    assert [line["route"] for line in others] == [CHAT, "/v1/models/", "-"]
    assert left["completion_tokens"] >= 2 and len({line["id"] for line in lines}) == 5


def test_the_log_is_plain_by_default_and_can_be_off(start, scripted):
    with start(scripted, "--context", 64) as server:
        kept = server.get("/health", x_request_id="router-1.a").headers["x-request-id"]
        new = server.get("/health", x_request_id="a status=500").headers["x-request-id"]
        first, second = logged(server, 2)
    assert kept == "router-1.a" and f" id={kept} route=/health status=200 total_ms=" in first
    assert re.fullmatch("req_[0-9a-f]{24}", new) and new in second
    with start(scripted, "--context", 64, "--log", "off") as server:
        server.get("/health")
        server.process.terminate()
        server.process.wait()
        assert not logged(server, 0)


def test_a_log_that_nobody_reads_stalls_no_request(moerun, scripted):
    command = [moerun, "serve", scripted, "--device", "cpu", "--context", "64", "--port", "0"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2])
            next(line for line in process.stderr if line.startswith("ready:"))
            with socket.create_connection(("127.0.0.1", port), 20) as connection:
                for _ in range(2000):  # Three times what a pipe holds.
                    connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                    read_until(connection, b'"ok"}')
            process.terminate()
            assert process.wait(10) == 0
        finally:
            process.kill()


def test_histograms_count_each_generation(server):
    before = server.metrics()
    for path in APIS:
        server.post(path, saying("h"))
    after = server.metrics()
    for name in HISTOGRAMS:
        assert after[f"{name}_count"] - before[f"{name}_count"] == len(APIS)
        assert after[f"{name}_sum"] > before[f"{name}_sum"]
        buckets = [count for key, count in after.items() if key.startswith(f"{name}_bucket")]
        assert buckets == sorted(buckets) and buckets[-1] == after[f"{name}_count"]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, of Debian's prometheus")
def test_prometheus_accepts_the_metrics(server):
    server.post(CHAT, saying("h"))
    text = server.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_sigterm_lets_open_requests_end(start, scripted):
    with start(scripted, "--parallel", 1) as server:
        endless = server.begin(CHAT, saying("e"))
        server.wait_for(sequences_running=1)
        with server.begin(CHAT, saying("h")) as waiting:
            server.wait_for(sequences_waiting=1)
            server.process.terminate()
            wait_until(lambda: server.get("/health").status == 503)
            assert server.post(CHAT, saying("h")).status == 503
            endless.close()
            answer = read_until(waiting, b'"usage"')
            assert answer.startswith(b"HTTP/1.1 200") and b"Connection: close" in answer
        assert server.process.wait(5) == 0


@pytest.mark.parametrize(
    ("drain", "signals"),
    [(0.3, [signal.SIGTERM]), (0, [signal.SIGTERM]), (600, [signal.SIGINT]), (600, [15, 15])],
    ids=["late", "no time", "Ctrl-C", "twice"],
)
def test_those_that_cannot_end_are_told(start, scripted, drain, signals):
    with start(scripted, "--drain", drain) as server:
        connections = [server.begin(CHAT, saying("e", n=copies)) for copies in (1, 2)]
        server.wait_for(sequences_running=3)
        for count, number in enumerate(signals):
            wait_until(lambda count=count: count == 0 or server.get("/health").status == 503)
            server.process.send_signal(number)
        for connection in connections:
            with connection:
                assert read_until(connection, b"stopping").startswith(b"HTTP/1.1 503")
        assert server.process.wait(5) == 0


def test_the_key_may_come_from_the_environment(start, scripted, monkeypatch):
    monkeypatch.setenv("MOERUN_API_KEY", "#outer\n")
    for flags, right, wrong in [((), "#outer", ""), (("--api-key", "own"), "own", "#outer")]:
        with start(scripted, "--context", 64, *flags) as server:
            assert server.get("/v1/models", Authorization=f"Bearer {right}").status == 200
            assert server.get("/v1/models", Authorization=f"Bearer {wrong}").status == 401


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"\n# None yet\n", "has no key"), ("key".encode("utf-16"), "UTF-8"), (None, "keys.txt")],
)
def test_a_server_never_starts_open_for_lack_of_a_key(moerun, scripted, tmp_path, content, why):
    keys = tmp_path / "keys.txt"
    if content:
        keys.write_bytes(content)
    command = [moerun, "serve", scripted, "--port", "0"]
    for flags, variables, words in [
        (["--api-key-file", keys], {}, why),
        ([], {"MOERUN_API_KEY": ""}, "MOERUN_API_KEY"),
    ]:
        result = subprocess.run(
            command + flags, env=os.environ | variables, capture_output=True, text=True, timeout=60
        )
        assert (result.returncode, result.stdout) == (1, "") and words in result.stderr


def test_an_allowed_origin_needs_no_key(moerun, start, scripted):
    flags = ["--allow-origin", "https://Chat.example:443/", "--allow-origin", "http://localhost:3"]
    with start(scripted, "--context", 64, *flags) as server:
        for origin in ("https://chat.example", "http://localhost:3"):
            for answer in (
                server.ask("OPTIONS", CHAT, Origin=origin),
                server.post(CHAT, saying("h"), Origin=origin),
            ):
                assert answer.status in (200, 204) and answer.headers["Vary"] == "Origin"
                assert answer.headers["Access-Control-Allow-Origin"] == origin
        for origin in ("http://chat.example", "https://chat.example.org", "null"):
            answer = server.post(CHAT, saying("h"), Origin=origin)
            assert answer.status == 403 and "Access-Control-Allow-Origin" not in answer.headers
    for wrong in ("*", "chat.example", "https://chat.example/page", "https://*.example"):
        command = [moerun, "serve", scripted, "--allow-origin", wrong]
        assert subprocess.run(command, capture_output=True, timeout=60).returncode == 2


def test_the_server_s_limit_caps_a_request_s(start, scripted):
    with start(scripted, "--context", 64, "-n", 3) as server:
        for asked, drawn in [(None, 3), (2, 2), (40, 3)]:
            for path in APIS:
                usage = server.post(path, saying("e", max_tokens=asked)).json["usage"]
                assert usage.get("completion_tokens", usage.get("output_tokens")) == drawn


def test_drafts_are_counted_and_change_no_text(start, server, scripted):
    body = {"prompt": "e", "max_tokens": 60, "logprobs": 1}
    with start(scripted, "--context", 128, "--log", "json") as drafting:
        answer = drafting.post(COMPLETIONS, body).json
        line, metrics = json.loads(logged(drafting, 1)[0]), drafting.metrics()
    details = answer["usage"]["completion_tokens_details"]
    kept = details["accepted_prediction_tokens"]
    drafts = kept + details["rejected_prediction_tokens"]
    assert kept > 30 and answer["usage"]["completion_tokens"] == 60
    assert (line["draft_tokens"], line["kept_draft_tokens"]) == (drafts, kept)
    assert (metrics["draft_tokens_total"], metrics["kept_draft_tokens_total"]) == (drafts, kept)
    with start(scripted, "--context", 128, "--draft", "off") as plain:
        expected = plain.post(COMPLETIONS, body).json
    assert "completion_tokens_details" not in expected["usage"]
    assert answer["choices"][0]["text"] == expected["choices"][0]["text"]
    for path in APIS:
        usage = server.post(path, saying("e", max_tokens=40, max_output_tokens=40)).json["usage"]
        assert "accepted_prediction_tokens" in json.dumps(usage), path


def test_drafts_after_a_stop_string_do_not_count_as_kept(server):
    prompt = [token_ids()[piece] for piece in (b"tick ", b"tock ")] * 20
    usage = server.post(COMPLETIONS, {"prompt": prompt, "stop": "tock tick"}).json["usage"]
    details = usage["completion_tokens_details"]
    assert (usage["completion_tokens"], details["accepted_prediction_tokens"]) == (3, 2)
    assert details["rejected_prediction_tokens"] > 0


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe", "llama4"])
def test_drafts_change_no_bit_on_a_cpu(start, family):
    """The reply goes from five pages to six, where attention is split in three and not two."""
    model = Path(__file__).parents[1] / f"oracle/cases/{family}-mlx"
    body = {"prompt": [70, 71, 71, 70, 71] * 60, "max_tokens": 60, "logprobs": 1}
    body |= {"logit_bias": {"70": 50, "71": 50}, "temperature": 2, "seed": 1}
    answers = []
    for mode in ("off", "ngram"):
        with start(model, "--context", 512, "--draft", mode) as server:
            answers.append(server.post(COMPLETIONS, body).json)
    assert all(answers[1]["usage"]["completion_tokens_details"].values())
    assert answers[0]["choices"] == answers[1]["choices"]
