"""No requests within the limits exhaust the server. `make soak` sends them at their full size."""

import pytest
from loads import BUDGET_MIB, CONTEXT, LOADS, assert_serves, await_idle
from serving import CHAT, saying

SCALE = 0.2


@pytest.mark.parametrize("load", LOADS, ids=lambda load: load.__name__)
def test_a_load_stays_within_the_budget(start, scripted, load):
    with start(scripted, "--context", CONTEXT) as server:
        assert_serves(server)
        idle = server.memory_mib("VmHWM")
        load(server, SCALE)
        await_idle(server)
        assert server.grew_less(idle, BUDGET_MIB)


@pytest.mark.parametrize("stream", [False, True])
def test_only_a_whole_answer_is_limited_by_the_budget(start, scripted, stream):
    request = saying("e", n=16, logprobs=True, top_logprobs=20, max_tokens=500, stream=stream)
    with start(scripted, "--context", 1024, "--request-memory", 16) as server:
        answer = server.post(CHAT, request)
        await_idle(server)
    if stream:
        assert answer.text.count('"top_logprobs"') == 16 * 500
    else:
        assert answer.status == 413 and "--request-memory" in answer.text
