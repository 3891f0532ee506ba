"""A request whose logits are not finite fails, and no other does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import scripted_model
from scripted_model import HELLO
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, saying

SCORING = [
    (CHAT, {"logprobs": True, "top_logprobs": 2}),
    (COMPLETIONS, {"logprobs": 2}),
    (COMPLETIONS, {"logprobs": 2, "echo": True}),
]


@pytest.fixture(scope="module")
def damaged(start, tmp_path_factory):
    folder = scripted_model.write(tmp_path_factory.mktemp("models") / "damaged", is_damaged=True)
    with start(folder, "--context", 1024) as server:
        yield server


def cached_tokens(server, prompt):
    reply = server.post(COMPLETIONS, {"prompt": prompt}).json
    assert reply["choices"][0]["text"] == HELLO
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("cue", "drawn"), [("#h", 0), ("e", 2)], ids=["prompt", "reply"])
@pytest.mark.parametrize(("path", "fields"), [*((path, {}) for path in APIS), *SCORING])
def test_the_request_fails_and_nothing_is_drawn(damaged, path, fields, cue, drawn):
    before = damaged.metrics()["generated_tokens_total"]
    answer = damaged.post(path, saying(cue, **fields))
    assert answer.status == 500 and "not finite" in answer.json["error"]["message"]

    stream = damaged.post(path, saying(cue, stream=True, **fields))
    last = stream.events[-1]
    assert last.get("type") == {RESPONSES: "response.failed", MESSAGES: "error"}.get(path)
    assert "not finite" in last.get("response", last)["error"]["message"]
    assert ("tock" in stream.text) == (drawn > 0) and "[DONE]" not in stream.text
    assert damaged.metrics()["generated_tokens_total"] - before == 2 * drawn


def test_the_cache_keeps_what_came_before_and_nothing_of_the_bad_request(damaged):
    good, more = "good " * 30, "more " * 30
    assert cached_tokens(damaged, good + "h") == 0
    assert damaged.post(COMPLETIONS, {"prompt": good + more + "#h"}).status == 500
    assert cached_tokens(damaged, good + more + "h") == len(good) // 64 * 64
    damaged.wait_for(requests_open=0, sequences_running=0, sequences_waiting=0, cache_pages_used=0)


def test_requests_that_arrive_together_do_not_fail_together(damaged):
    prompts = ["same " * 100 + end for end in ("#h", "h", "e", "ah")] * 4
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda text: damaged.post(COMPLETIONS, {"prompt": text}), prompts))
    assert [answer.status for answer in answers] == [500, 200, 500, 200] * 4
    assert {answer.json["choices"][0]["text"] for answer in answers[1::2]} == {HELLO}
