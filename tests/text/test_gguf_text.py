"""What a GGUF file says of its text: its tokens, its template, and how it samples and stops."""

import json
import lzma
import subprocess

import pytest
from gguf_model import GgufModel
from test_tokenizer import TEXTS
from tokenizers import Tokenizer

NORMAL, UNKNOWN, SPECIAL, ADDED, PADDING, BYTE = range(1, 7)
PRE = {"gptoss": "gpt-4o", "llama2": "default", "llama3_1": "llama-bpe", "qwen3": "qwen2"}


def vocabulary_keys(document, pre):
    """What the converter keeps of a tokenizer.json."""
    model = document["model"]
    tokens = {id: (text, NORMAL) for text, id in model["vocab"].items()}
    for token in document["added_tokens"]:
        tokens[token["id"]] = token["content"], SPECIAL if token["special"] else ADDED
    listed = [tokens.get(id, (f"[PAD{id}]", PADDING)) for id in range(max(tokens) + 9)]
    texts, types = map(list, zip(*listed, strict=True))
    keys = {"pre": pre, "tokens": texts, "token_type": types}
    if model.get("byte_fallback"):
        # Llama's pieces are numbered by falling score, but for runs of spaces, which come last.
        types[0], types[3:259] = UNKNOWN, [BYTE] * 256
        scores = [-1e9 if not text.strip("▁") else -float(id) for id, text in enumerate(texts)]
        keys |= {"model": "llama", "scores": scores}
    else:
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        keys |= {"model": "gpt2", "merges": merges}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture
def run(moerun, tmp_path):
    def run(*words, status=0):
        result = subprocess.run([moerun, *words], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout if status == 0 else result.stderr

    return run


@pytest.fixture
def ids(run, tmp_path):
    def ids(file, text):
        (tmp_path / "text.txt").write_bytes(text.encode())
        return [int(word) for word in run("tokenize", file, "--text", "text.txt").split()]

    return ids


@pytest.mark.parametrize("name", PRE)
def test_ids_equal_those_of_the_makers_tokenizer(test_data, tmp_path, ids, name):
    source = lzma.decompress((test_data / f"tokenizers/{name}.tokenizer.json.xz").read_bytes())
    reference, document = Tokenizer.from_buffer(source), json.loads(source)
    keys = {"general.architecture": "llama"} | vocabulary_keys(document, PRE[name])
    file = GgufModel(keys).save(tmp_path / "vocabulary.gguf")
    added = [token["content"] for token in document["added_tokens"]]
    text = "".join(TEXTS[kind](added) for kind in ("special first", "ordinary", "shuffled"))
    text += "".join(f"a{' ' * count}b\n" for count in range(70))
    expected = reference.encode(text, add_special_tokens=False).ids
    assert ids(file, text) == expected


@pytest.fixture
def model(file_cases):
    return GgufModel.read(file_cases / "qwen3_moe-Q4_K_M/model.gguf")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def small_vocabulary(architecture, kind, tokens, **keys):
    keys |= {"model": kind, "tokens": list(tokens), "token_type": list(tokens.values())}
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return GgufModel({"general.architecture": architecture} | named)


@pytest.mark.parametrize(
    ("architecture", "expected"), [("llama", [2, 1]), ("granitemoe", [0, 0, 1])]
)
def test_granite_does_not_split_digits_first(ids, file, architecture, expected):
    tokens = dict.fromkeys(["Ġ", "1", "ĠĠ"], NORMAL)
    model = small_vocabulary(architecture, "gpt2", tokens, pre="refact", merges=["Ġ Ġ"])
    assert ids(model.save(file), "  1") == expected


@pytest.mark.parametrize(
    ("architecture", "kind", "keys", "expected"),
    [
        ("llama", "llama", {}, [0, 3, 5, 0, 4, 6]),
        ("llama", "llama", {"add_space_prefix": False}, [3, 5, 4, 6]),
        ("phimoe", "llama", {}, [0, 3, 5, 4, 6]),
        ("gemma4", "gemma4", {"merges": ["▁ a"]}, [1, 2, 5, 4, 6]),
        ("gemma4", "llama", {"merges": ["▁ a"]}, [1, 2, 5, 4, 6]),
    ],
)
def test_sentencepiece_and_its_kin(ids, file, architecture, kind, keys, expected):
    tokens = dict.fromkeys(["▁", "a", "b", "ab", "▁a"], NORMAL) | {
        "<|end|>": SPECIAL,
        "<0x21>": BYTE,
    }
    scores = [0.0, 0.0, 0.0, -1.0, -2.0, 0.0, 0.0]
    model = small_vocabulary(architecture, kind, tokens, scores=scores, **keys)
    assert ids(model.save(file), "ab<|end|> a!") == expected


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "viking", 'tokenizer.ggml.pre is "viking", but the supported pre-tokenizers are'),
        ("model", "bert", 'tokenizer.ggml.model is "bert"'),
        ("merges", ["ab"], "item 0 is no pair"),
        ("merges", ["a c"], '"ac", which is not in'),
        ("token_type", [1], "an entry for each of 259 tokens"),
        ("tokens", [1, 2], "a list of strings"),
    ],
)
def test_a_vocabulary_that_cannot_be_read(model, file, run, key, value, cause):
    model.keys[f"tokenizer.ggml.{key}"] = value
    said = run("generate", model.save(file), "-p", "Hi", status=1)
    assert cause in said and str(file) in said


def test_templates_and_the_tokens_that_they_name(model, file, run, tmp_path):
    model.keys["tokenizer.chat_template"] = (
        "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    )
    model.keys["tokenizer.chat_template.tool_use"] = "With {{ tools | length }}"
    request = {"messages": [{"role": "user", "content": "Hi"}]}

    def render(status=0, **fields):
        (tmp_path / "request.json").write_text(json.dumps(request | fields))
        return run(
            "tokenize", model.save(file), "--request", "request.json", "--render", status=status
        )

    assert render() == "<|endoftext|>Hi<|im_end|>"
    assert render(tools=[{}]) == "With 1"
    model.keys = {key: value for key, value in model.keys.items() if "template" not in key}
    assert "has no Jinja chat template: give one with --chat-template" in render(status=1)


@pytest.fixture
def continuation(moerun, model, file):
    def continuation(*flags):
        flags = ["--raw", "-p", "Hi", "-n", "6", "--device", "reference", *flags]
        return subprocess.check_output([moerun, "generate", model.save(file), *flags])

    return continuation


def test_sampling_defaults(model, continuation):
    greedy = continuation("--temperature", "0")
    sampled = continuation("--seed", "1", "--temperature", "4", "--top-k", "9", "--min-p", "0.25")
    assert continuation("--seed", "1") == greedy != sampled
    defaults = {"temp": 4.0, "top_k": 9, "min_p": 0.25}
    model.keys |= {f"general.sampling.{key}": value for key, value in defaults.items()}
    assert continuation("--seed", "1") == sampled


@pytest.mark.parametrize(
    ("text", "kind", "named", "other", "stops"),
    [
        ("<|any|>", SPECIAL, "", "", False),
        ("<|any|>", SPECIAL, "eos", "", True),
        ("<|any|>", SPECIAL, "eot", "", True),
        ("<|eot_id|>", SPECIAL, "", "", True),
        ("<|eot_id|>", ADDED, "", "", False),
        ("<|end|>", SPECIAL, "", "", True),
        ("<|end|>", SPECIAL, "", "<|return|>", False),
    ],
)
def test_stop_tokens(model, file, run, continuation, tmp_path, text, kind, named, other, stops):
    (tmp_path / "text.txt").write_text("Hi!")
    trace = run("trace", model.save(file), "--text", "text.txt", "--device", "reference")
    first = int(trace.splitlines()[-1].split("\t")[4].split(",")[0])  # The reply's first token.
    model.keys["tokenizer.ggml.tokens"][first] = text
    model.keys["tokenizer.ggml.token_type"][first] = kind
    if named:
        model.keys[f"tokenizer.ggml.{named}_token_id"] = first
    if other:
        model.keys["tokenizer.ggml.tokens"][257] = other
    assert (continuation().strip() == b"") == stops
