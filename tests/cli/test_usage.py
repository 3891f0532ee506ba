"""What holds for every command: help, wrong usage, paths and output."""

import json
import re
import subprocess

import pytest
from commands import (
    CASE,
    CPU,
    FLOAT_CASE,
    REFERENCE,
    ROOT,
    rows_of,
)

COMMANDS = ["generate", "chat", "tokenize", "inspect", "trace", "compare", "bench", "tune"]
COMMANDS += ["serve", "pull", "list", "remove", "quantize"]


def test_help_and_version(run):
    assert all(command in run("--help").stdout for command in COMMANDS)
    assert "generate" in run(status=2).stderr
    assert re.fullmatch(r"moerun \d+\.\d+\.\d+\n", run("--version").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_the_manual_has_its_flags(run, command):
    text = run(command, "--help").stdout
    assert f"  moerun {command} " in text
    manual = (ROOT / "docs/commands.md").read_text()
    assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", manual))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("frobnicate", "frobnicate"),
        ("generate M", "--prompt"),
        ("generate M -p x -n 0", "-n"),
        ("generate M -p x --temperature nan", "--temperature"),
        ("generate M -p x --top-p 1.5", "--top-p"),
        ("generate M -p x --seed -1", "--seed"),
        ("generate M -p x --think maybe", "--think"),
        ("generate M -p x --raw --system y", "--system"),
        ("generate M -p x --device tpu", "--device"),
        ("generate M -p x --quantize q99", "--quantize"),
        ("generate M -p x -n -1", "leave it out"),
        ("generate M -p x -np 2", "leave it out"),
        ("generate M -p x -c", "needs a value"),
        ("chat M -ts 1,1", "--device cuda:0,cuda:1"),
        ("chat M --mirostat-lr=1", "--temperature"),
        ("serve M -md small.gguf", "--draft"),
        ("serve M -ctk q4_0", "bf16 or q8"),
        ("-m M -p x", "generate, chat or serve"),
        ("pull", "MODEL"),
        ("remove a/b --quantize ..", "--quantize"),
        ("chat", "MODEL"),
        ("chat M --raw", "--raw"),
        ("tokenize M", "--text or --request"),
        ("tokenize M --text a --render", "--render"),
        ("inspect", "MODEL or --synthetic"),
        ("inspect M --synthetic c.json", "--synthetic"),
        ("inspect M --layers 2", "--layers"),
        ("inspect M --context 99999999999", "--context"),
        ("inspect M --context 0k", "--context"),
        ("inspect M --context 4194304k", "--context"),
        ("inspect M --gpu-memory 10", "--gpu-memory"),
        ("inspect M --cache-type q4", "--cache-type"),
        ("chat M --draft 8", "auto, off, ngram or mtp"),
        ("bench M --accept 0.5", "--draft"),
        ("bench M --draft auto --accept 2", "--accept"),
        ("bench M --draft auto --repeat 0.5", "--accept"),
        ("inspect M --device cuda:0,cpu", "--device"),
        ("bench M --repeat 1.5", "--repeat"),
        ("trace M", "--text or --ids"),
        ("trace M --ids a --width 0", "--width"),
        ("trace M --ids a --unknown", "--unknown"),
        ("compare a.tsv", "B"),
        ("bench M -p 0 -n 0", "nothing to measure"),
        ("bench M -p 8,,9", "-p"),
        ("bench M --vs PATH=1", "PATH"),
        ("bench M --vs MOERUN_FUSED_MOE", "VAR=VALUE"),
    ],
)
def test_wrong_usage_exits_2(run, line, named):
    result = run(*line.split(), status=2)
    assert named in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-c 64 --temp 1 -s 7 -t -1", "--context 64 --temperature 1 --seed 7"),
        ("--ctx-size=0 --repeat-penalty 9 -sys -c", "--repetition-penalty 9 --system=-c"),
        ("-ctk q8_0 -ctv q8_0 --system -m", "--cache-type q8 --system=-m"),
        ("-ngl 99 --n-cpu-moe 8 -fa on -fa --jinja -b 512", ""),
    ],
)
def test_flags_of_llama_cpp_work(run, theirs, ours):
    common = ("-p", "Hi", *REFERENCE, "-n", 40)
    result = run("generate", *theirs.split(), "-m", CASE, *common)
    assert result.stdout == run("generate", CASE, *ours.split(), *common).stdout
    assert ("--gpu-memory" in result.stderr) == ("-ngl" in theirs)


def test_no_layers_on_the_gpu_means_the_cpu(run):
    assert run("inspect", "-m", CASE, "-ngl", 0).stdout.count("cpu: ") == 1
    assert "--device" in run("inspect", CASE, "-ngl", 0, *REFERENCE, status=2).stderr


def test_a_bad_variable_is_named(run):
    result = run("inspect", CASE, *CPU, status=1, env={"MOERUN_FUSED_MOE_MAX_DFF": "wide"})
    assert "MOERUN_FUSED_MOE_MAX_DFF" in result.stderr


def test_a_full_disk_is_an_error(moerun):
    with open("/dev/full", "w") as full:
        command = [moerun, "inspect", CASE, *REFERENCE]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "standard output" in result.stderr


def test_every_path_may_have_spaces_and_accents(run, write, model, tmp_path):
    (tmp_path / "mes données").mkdir()
    text = write("mes données/le récit.txt", "né ici")
    ids = write("mes données/les numéros.txt", run("tokenize", model, "--text", text).stdout)
    expected = run(
        "trace", CASE, *REFERENCE, "--text", write("plain", "né ici"), "--logits", "a.npy"
    )
    for source in (("--text", text), ("--ids", ids)):
        trace = run("trace", model, *REFERENCE, *source, "--logits", "mes données/ça.npy").stdout
        assert rows_of(trace) == rows_of(expected.stdout)
        assert (tmp_path / "mes données/ça.npy").read_bytes() == (tmp_path / "a.npy").read_bytes()
    saved = write("mes données/la trace à comparer.tsv", trace)
    assert "mismatches: 0\n" in run("compare", saved, saved, "--decided", 0).stdout

    template = "--chat-template", write("mes données/modèle.jinja", "({{ messages[0].content }})")
    request = write("mes données/requête.json", '{"messages": [{"role": "user", "content": "é"}]}')
    assert run("tokenize", model, "--request", request, "--render", *template).stdout == "(é)"
    reply = run("generate", CASE, *REFERENCE, "-n", 4, "--raw", "-p", "(é)").stdout
    assert run("generate", model, *REFERENCE, "-n", 4, "-p", "é", *template).stdout == reply
    assert run("chat", model, *REFERENCE, "-n", 4, *template, typed="é".encode()).stdout == reply

    line = run("bench", model.name, *REFERENCE, "-p", 2, "-n", 0, "--json").stdout
    assert json.loads(line)["model"] == model.name
    assert model.name in run("inspect", f"{model}/", *REFERENCE).stdout
    config = write("mes données/tête à tête.json", (FLOAT_CASE / "config.json").read_text())
    assert "tête à tête" in run("inspect", "--synthetic", config, *REFERENCE).stdout
