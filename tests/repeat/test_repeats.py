"""A greedy or seeded request that is sent again to an idle server gets the same tokens.

It needs only pytest and the program. The weights are synthetic, so close logits are common, and a
value that is rounded otherwise soon changes a token.
"""

import random
from pathlib import Path

import pytest
from serving import COMPLETIONS, Server

CONFIGS = Path(__file__).parents[2] / "configs"
CASES = Path(__file__).parents[1] / "oracle/cases"
REQUESTS, TOKENS = 16, 200

# On a GPU, four layers at real shapes. On a CPU, the oracle's tiny ones.
MODELS = {
    "attention": ("qwen3-30b-a3b", "qwen3_moe-hf"),
    "windowed": ("gpt-oss-20b", "gpt_oss-hf"),
    "hybrid": ("qwen3.5-35b-a3b", "qwen3_5_moe-hf"),
}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def model(request, moerun, device):
    real, tiny = MODELS[request.param]
    flags = [CASES / tiny / "config.json", "--threads", 1]
    if device == "cuda":
        flags = [CONFIGS / f"{real}.json", "--layers", 4]
    # A context this long gives a windowed layer its rings.
    with Server(moerun, "--synthetic", *flags, "--device", device, "--context", 8192) as server:
        yield server


def prompts(seed):
    """They share more or less of a text, and some end at the edges of a page."""
    draw = random.Random(seed)
    text = draw.choices(range(128), k=400)
    lengths = [63, 64, 65, 128, 129, *draw.sample(range(2, 400), REQUESTS - 5)]
    shared = [draw.choice([0, length // 2, length]) for length in lengths]
    return [
        text[:common] + draw.choices(range(128), k=length - common)
        for length, common in zip(lengths, shared, strict=True)
    ]


def complete(server, prompt, fields):
    """The text, and whether all of the prompt but its last token was cached."""
    answer = server.post(COMPLETIONS, {"prompt": prompt, "max_tokens": TOKENS} | fields).json
    assert answer["usage"]["completion_tokens"] == TOKENS
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["text"], cached == len(prompt) - 1


def test_greedy_requests_repeat_after_each_other(model):
    greedy = {"temperature": 0}
    firsts = [complete(model, prompt, greedy)[0] for prompt in prompts(1)]
    seconds = [complete(model, prompt, greedy) for prompt in prompts(1)]
    same = sum(second == (first, True) for first, second in zip(firsts, seconds, strict=True))
    assert len(set(firsts)) > REQUESTS // 2
    assert same == REQUESTS, f"{same} of {REQUESTS} repeated from the cache"


def test_a_seeded_request_repeats_at_once(model):
    for seed, prompt in enumerate(prompts(2)[:6]):
        fields = {"temperature": 0.7, "seed": seed}
        text, _ = complete(model, prompt, fields)
        assert complete(model, prompt, fields) == (text, True)
