"""Real replicas behind smg, as deploy/cluster.py starts them. `-s` shows the counts."""

import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from itertools import cycle
from pathlib import Path

import pytest
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client, user, wait_until

ROOT = Path(__file__).resolve().parents[2]
MODEL = os.environ.get("MOERUN_CLUSTER_MODEL", "ibm-granite/granite-3.1-1b-a400m-instruct")
TOPICS = ["Tides", "Bread", "Comets", "Chess", "Owls", "Glass"]
TOPICS += ["Jazz", "Maps", "Rust", "Salt", "Whales", "Zinc"]
FOLLOW_UPS = ["Why is that?", "Give an example.", "Sum it up."]
CLIENTS = 6


class Router(Client):
    def post(self, path, body):
        return super().post(path, body, Content_Type="application/json")


@dataclass
class Replica:
    name: str
    pid: int
    client: Client


@contextmanager
def cluster(moerun, *models, devices=("cpu", "cpu")):
    command = [sys.executable, ROOT / "deploy/cluster.py", *models, "--port", "0"]
    command += ["--moerun", moerun, "--smg", Path(sys.executable).with_name("smg")]
    command += [f"--device={device}" for device in devices]
    command += ["--", "--quantize", "q4m", "--threads", "1", "--context", "1k", "--log", "off"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            replicas = []
            while found := re.match(
                r"replica of (.+): process (\d+) on .*:(\d+)", line := process.stdout.readline()
            ):
                replicas.append(Replica(found[1], int(found[2]), Client(int(found[3]))))
            assert line.startswith("listening on"), line
            yield Router(int(line.rpartition(":")[2])), replicas
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not any(Path(f"/proc/{replica.pid}").exists() for replica in replicas)


@pytest.fixture(scope="module")
def pulled(moerun):
    subprocess.run([moerun, "pull", MODEL, "--quantize", "q4m"], check=True)
    return MODEL


def request_for(path, messages, tokens):
    if path == RESPONSES:
        return {"model": MODEL, "input": messages, "max_output_tokens": tokens, "temperature": 0}
    request = {"model": MODEL, "max_tokens": tokens, "temperature": 0}
    if path == COMPLETIONS:
        return request | {"prompt": "".join(message["content"] + "\n" for message in messages)}
    return request | {"messages": messages}


def turn_of(path, answer):
    """The reply's text, the prompt's tokens, and how many of them were cached."""
    usage = answer["usage"]
    if path == MESSAGES:
        cached = usage["cache_read_input_tokens"]
        return answer["content"][0]["text"], usage["input_tokens"] + cached, cached
    if path == RESPONSES:
        cached = usage["input_tokens_details"]["cached_tokens"]
        return answer["output"][0]["content"][0]["text"], usage["input_tokens"], cached
    choice = answer["choices"][0]
    text = choice["message"]["content"] if path == CHAT else choice["text"]
    return text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def converse(router, path, topic):
    """For each follow-up, whether all of the prompt before it came from a cache."""
    messages = user(f"{topic} is what I study, through {path}. Tell me one surprising fact on it.")
    hits, last_prompt = [], None
    for follow_up in [*FOLLOW_UPS, ""]:
        answer = router.post(path, request_for(path, messages, 6))
        assert answer.status == 200, answer.text
        text, prompt, cached = turn_of(path, answer.json)
        if last_prompt:
            # A system message that all share is no hit. The last token may merge with the reply.
            hits.append(cached >= last_prompt - 1)
        last_prompt = prompt
        messages = [*messages, {"role": "assistant", "content": text}, *user(follow_up)]
    return hits


def generated(replicas):
    return [replica.client.metrics()["generated_tokens_total"] for replica in replicas]


def test_follow_ups_come_from_a_cache(moerun, pulled):
    with cluster(moerun, pulled) as (router, replicas), ThreadPoolExecutor(len(TOPICS)) as pool:
        for path in APIS:
            before = generated(replicas)
            talks = [pool.submit(converse, router, path, topic) for topic in TOPICS]
            hits = [hit for talk in talks for hit in talk.result()]
            shares = [now - then for now, then in zip(generated(replicas), before, strict=True)]
            print(f"{path}: {sum(hits)} of {len(hits)} follow-ups cached; tokens drawn: {shares}")
            assert sum(hits) >= 0.9 * len(hits) and all(shares)


def stream(router, path, number):
    """One of "whole", "cut" after its answer had begun, and "refused"."""
    messages = user(f"{number}, {number + 1}, {number + 2}: count on from there, for a long time.")
    try:
        answer = router.post(path, request_for(path, messages, 16) | {"stream": True})
    except (OSError, HTTPException):
        return "cut"
    if answer.status != 200:
        return f"refused with {answer.status}: {answer.text}"
    is_whole = re.search(r"data: \[DONE]|event: (message_stop|response.completed)", answer.text)
    return "whole" if is_whole and '"error":{' not in answer.text else "cut"


def open_requests(replica):
    metrics = replica.client.metrics()
    return metrics["sequences_running"] + metrics["sequences_waiting"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_replica_ends_under_load(moerun, pulled, number):
    outcomes, is_over = [], threading.Event()

    def keep_asking(client):
        for count, path in zip(range(50), cycle(APIS[client % 4 :] + APIS[: client % 4])):
            if not is_over.is_set():
                outcomes.append(stream(router, path, 1000 * client + 7 * count))

    with cluster(moerun, pulled) as (router, replicas), ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(CLIENTS)]
        try:
            wait_until(lambda: len(outcomes) >= CLIENTS)
            victim = max(replicas, key=open_requests)
            wait_until(lambda: open_requests(victim) > 0)
            answering = victim.client.metrics()["requests_open"]
            os.kill(victim.pid, number)
            enough = len(outcomes) + 3 * CLIENTS
            wait_until(lambda: len(outcomes) >= enough)
        finally:
            is_over.set()
        for client in clients:
            client.result()
    lost = [outcome for outcome in outcomes if outcome != "whole"]
    print(f"{number.name}: {len(lost)} of {len(outcomes)} lost; it was answering {answering:.0f}")
    assert lost == ["cut"] * len(lost)
    assert len(lost) <= (answering if number == signal.SIGKILL else 0)


def test_one_address_serves_several_models(moerun):
    cases = [ROOT / f"tests/oracle/cases/{family}-hf" for family in ("mixtral", "qwen3_moe")]
    with cluster(moerun, *cases, devices=["cpu"]) as (router, replicas):
        listed = {model["id"] for model in router.get("/v1/models").json["data"]}
        assert listed == {case.name for case in cases}
        for path in APIS:
            for replica in replicas:
                before = generated([replica])
                request = request_for(path, user("Hi"), 2) | {"model": replica.name}
                assert router.post(path, request).status == 200
                wait_until(lambda replica=replica, before=before: generated([replica]) > before)
        assert (
            router.post(CHAT, request_for(CHAT, user("Hi"), 2) | {"model": "other"}).status == 404
        )
