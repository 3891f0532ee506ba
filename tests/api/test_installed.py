"""The build, installed and then moved, and the C examples that are built against it."""

import re
import subprocess

import pytest
import scripted_model
from embedding import build_with_cmake, build_with_pkg_config, run


@pytest.fixture(scope="module")
def prefix(moerun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", moerun.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture(scope="module", params=[build_with_cmake, build_with_pkg_config])
def examples(request, prefix, tmp_path_factory):
    return request.param(prefix, tmp_path_factory.mktemp("examples"))


def test_the_library_exports_the_header_and_nothing_else(prefix):
    declared = re.findall(r"^\w.* (moerun_\w+)\(", (prefix / "include/moerun.h").read_text(), re.M)
    symbols = run("nm", "--dynamic", "--defined-only", prefix / "lib/libmoerun.so").splitlines()
    exported = [line.split()[2].partition("@")[0] for line in symbols if " A " not in line]
    assert "moerun_load" in declared
    assert sorted(exported) == sorted(declared)


def test_pkg_config_has_the_commands_version(prefix):
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    version = run("pkg-config", "--modversion", "moerun", env=search)
    assert run(prefix / "bin/moerun", "--version") == f"moerun {version}"


@pytest.mark.parametrize(
    ("cue", "answer", "reasoning"),
    [("h", scripted_model.HELLO, ""), ("r", "It is four.", scripted_model.THOUGHT)],
)
def test_generate_prints_the_reply_and_the_library_nothing(
    examples, scripted, cue, answer, reasoning
):
    command = [examples / "generate", scripted, cue]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (f"{answer}\n", reasoning)


def test_score_prints_each_tokens_log_probability(examples, scripted):
    rows = [row.split("\t") for row in run(examples / "score", scripted, "abc").splitlines()]
    assert [text for _, text in rows] == ["b", "c"]
    # The script gives another token a logit of the square root of the width.
    assert [float(value) for value, _ in rows] == pytest.approx([-(384**0.5)] * 2, abs=0.3)


@pytest.mark.parametrize(
    ("program", "text", "shown"),
    [("generate", "#h", ""), ("generate", "e", "tick tock "), ("score", "a#b", "")],
)
def test_logits_that_are_not_finite_fail_the_call(examples, tmp_path, program, text, shown):
    damaged = scripted_model.write(tmp_path / "my modèl", is_damaged=True)
    result = subprocess.run([examples / program, damaged, text], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, shown)
    assert "not finite" in result.stderr
