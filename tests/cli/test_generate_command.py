"""`generate`: sampling, stopping and the template."""

import json
import os
import re
import signal
import subprocess

import pytest
from commands import CASE, RATES, REFERENCE, as_windows_saves, edit_json, rows_of, token_counts

PROMPT = "Hello there"


@pytest.fixture
def generate(run, model):
    def generate(*flags, prompt=PROMPT, **options):
        return run("generate", model, *REFERENCE, "-p", prompt, *flags, **options)

    return generate


@pytest.fixture
def greedy_ids(run, write):
    """The best continuation of the raw prompt, by `trace`."""
    ids = run("tokenize", CASE, "--text", write("prompt", PROMPT)).stdout.split()
    for _ in range(8):
        trace = run("trace", CASE, *REFERENCE, "--ids", write("ids", " ".join([*ids, "0"])))
        ids.append(rows_of(trace.stdout)[-1][4].split(",")[0])
    return [int(token) for token in ids[-8:]]


def test_a_greedy_reply_follows_the_logits(generate, greedy_ids):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{CASE}/tokenizer.json")
    result = generate("--raw", "-n", 8)
    assert result.stdout == tokenizer.decode(greedy_ids, skip_special_tokens=False) + "\n"
    assert token_counts(result) == (len(PROMPT), 7)


def test_a_stop_token_ends_the_reply_unseen(generate, model, greedy_ids):
    count = greedy_ids.index(greedy_ids[-1])
    expected = generate("--raw", "-n", count).stdout
    edit_json(model / "generation_config.json", eos_token_id=[greedy_ids[-1]])
    assert generate("--raw").stdout == expected


def test_a_stop_string_ends_the_reply(generate):
    flags = ("-n", 200, "--temperature", 1, "--seed", 3)
    whole = generate(*flags).stdout
    stop = re.search(r"[!-~]{2}", whole[3:]).group()
    result = generate(*flags, "--stop", "[no,such]", "--stop", stop)
    assert result.stdout == whole[: whole.index(stop)] + "\n"
    assert token_counts(result)[1] < 199


@pytest.mark.parametrize("flag", ["--top-k=40", "--top-p=0.99", "--min-p=0.001"])
def test_a_filter_asks_for_sampling(generate, flag):
    flags = ("-n", 24, "--seed", 1, flag)
    greedy = generate("-n", 24).stdout
    assert generate(*flags).stdout == generate(*flags, "--temperature", 1).stdout != greedy
    assert generate(*flags, "--temperature", 0).stdout == greedy


def test_a_config_may_hold_pythons_infinity(generate, model):
    expected = generate("-n", 8).stdout
    edit_json(model / "config.json", note='Infinity \\" Infinity\\', limit=[0.0, float("inf")])
    assert generate("-n", 8).stdout == expected


def test_says_when_quantizing_leaves_the_experts(generate):
    assert "stays q4: q2 applies only" in generate("-n", 1, "--quantize", "q2").stderr
    assert "warning" not in generate("-n", 1, "--quantize", "q4").stderr


def test_sampling_defaults_come_from_the_checkpoint(generate, model):
    greedy = generate("-n", 24).stdout
    sampled = generate("-n", 24, "--temperature", 1.5, "--top-k", 40, "--seed", 1).stdout
    assert sampled != greedy
    edit_json(model / "generation_config.json", do_sample=True, temperature=1.5, top_k=40)
    assert generate("-n", 24, "--seed", 1).stdout == sampled
    assert generate("-n", 24, "--seed", 2).stdout != sampled
    for flag in ("--temperature=0", "--top-k=1", "--top-p=0.0001", "--min-p=1"):
        assert generate("-n", 24, flag).stdout == greedy


@pytest.mark.parametrize("kind", ["repetition", "presence", "frequency"])
def test_a_penalty_changes_the_reply(generate, kind):
    assert generate("-n", 60, f"--{kind}-penalty", 50).stdout != generate("-n", 60).stdout


@pytest.mark.parametrize("prompt", ["[a, b]", "--raw", "{}", "%%", "é {{ 1 }} ", "a\r\nb", ""])
def test_the_template_gets_the_messages_as_typed(generate, write, prompt):
    template = write(
        "t.jinja",
        "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ enable_thinking }}",
    )
    flags = ("--chat-template", template, "--system", "Be brief", "--think", "off")
    chat = generate("-n", 6, *flags, prompt=prompt)
    raw = generate("-n", 6, "--raw", prompt=f"system=Be brief;user={prompt};False")
    assert (chat.stdout, token_counts(chat)) == (raw.stdout, token_counts(raw))


@pytest.mark.parametrize(
    ("flags", "typed", "whole"),
    [
        ("", "in\n", "in"),
        ("--file a", "", "é\nfile"),
        ("--file a", "in", "é\nfile\n\nin"),
        ("--file - --file a", "in\n", "in\n\né\nfile"),
        ("-p ask --file a --file -", "in", "é\nfile\n\nin\n\nask"),
        ("-p ask", "unread", "ask"),
    ],
)
def test_the_prompt_may_come_from_files_and_standard_input(run, write, flags, typed, whole):
    write("a", as_windows_saves("é\nfile\n"))
    echo = "--chat-template", write("t", "{{ raise_exception('<' + messages[0].content + '>') }}")
    result = run(
        "generate", CASE, *REFERENCE, *echo, *flags.split(), typed=typed.encode(), status=1
    )
    assert f"<{whole}>" in result.stderr


def test_a_file_that_is_no_text_is_named_before_the_model_is_sought(run, write):
    names = [
        write("wide", "Hi", "utf-16"),
        write("old", "é", "latin-1"),
        "absent",
        ".",
        "/dev/zero",
    ]
    for name in names:
        assert f" {name}" in run("generate", "M", "--file", name, status=1).stderr


def test_only_a_reply_that_was_cut_off_is_marked(generate, greedy_ids, model):
    assert "cut off: it reached the limit of 8 tokens" in generate("--raw", "-n", 8).stderr
    edit_json(model / "generation_config.json", eos_token_id=[greedy_ids[-1]])
    assert "cut off" not in generate("--raw", "-n", 8).stderr


def test_the_context_bounds_prompt_and_reply(generate):
    assert "context" in generate("--raw", "--context", 10, status=1).stderr
    result = generate("--raw", "--context", 14)
    assert "context" in result.stderr
    assert token_counts(result) == (11, 3)


def test_an_empty_raw_prompt_is_an_error(generate):
    assert "empty" in generate("--raw", prompt="", status=1).stderr


@pytest.fixture
def endless(moerun, endless_model):
    """A reply that has begun, and has no stop token."""
    command = [moerun, "generate", endless_model, *REFERENCE, "-p", "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert os.read(process.stdout.fileno(), 1)
            yield process
        finally:
            process.kill()


def test_a_schema_holds_the_answer(generate, write):
    schema = write("schema.json", '{"properties": {"a": {"const": 1}}, "required": ["a"]}')
    assert json.loads(generate("--schema", schema, "-n", 200).stdout) == {"a": 1}


def test_ctrl_c_ends_the_reply_cleanly(endless):
    endless.send_signal(signal.SIGINT)
    rest, errors = endless.communicate(timeout=30)
    assert endless.returncode == 0
    assert rest.endswith(b"\n")
    assert RATES.search(errors.decode())


def test_a_closed_pipe_ends_the_reply_cleanly(endless):
    endless.stdout.close()
    assert endless.wait(timeout=30) == 0
    assert RATES.search(endless.stderr.read().decode())
