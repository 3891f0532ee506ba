"""What `make package` left in dist, installed outside the checkout and run on a real model."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from embedding import build_with_cmake, build_with_pkg_config, examples_in, run

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
SYSTEM_LIBRARIES = r"lib(c|m|gcc_s)\.so\.\d|ld-linux.*"


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def snippets(language):
    page = (ROOT / "docs/library.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    run("tar", "-xf", built("*.tar.gz"), "-C", folder, "--strip-components=1")
    return folder


def new_environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", requirement)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("wheel"), built("*.whl"))


def check_command(prefix):
    assert "Paris" in run(prefix / "bin/moerun", "generate", MODEL, "-n32", "-p", QUESTION)


def check_python(environment):
    check_command(environment)
    examples = shutil.copytree(ROOT / "examples/python", Path("examples"))
    python = environment / "bin/python"
    assert "Paris" in run(python, examples / "chat.py", MODEL, typed=QUESTION)
    assert "Paris" in run(python, examples / "next_token.py", MODEL, "The capital of France is")


def test_the_tarball_runs_and_needs_only_the_c_runtime(prefix):
    check_command(prefix)
    for path in ["bin/moerun", "lib/libmoerun.so"]:
        headers = run("objdump", "-p", prefix / path)
        assert "GLIBC_2.36" not in headers
        needed = re.findall(r"NEEDED +(\S+)", headers)
        assert "libc.so.6" in needed
        assert [name for name in needed if not re.fullmatch(SYSTEM_LIBRARIES, name)] == []


@pytest.mark.parametrize("build", [build_with_cmake, build_with_pkg_config])
def test_the_c_examples_build_against_the_tarball(prefix, tmp_path, build):
    build(prefix, tmp_path)
    assert "Paris" in run(tmp_path / "generate", MODEL, QUESTION)
    scores = run(tmp_path / "score", MODEL, "The capital of France is Paris")
    logprob, token = scores.splitlines()[-1].split("\t")
    assert token == " Paris"
    assert -3 < float(logprob) < 0


def test_the_c_snippets_of_the_manual_run(prefix):
    (program,), (commands,) = snippets("c"), snippets("sh")
    Path("hello.c").write_text(program)
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    assert "Paris" in run("sh", "-ec", commands, env=env)
    Path("CMakeLists.txt").write_text(*snippets("cmake"))
    run("cmake", "-B", "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "build")
    assert "Paris" in run("build/hello")


def test_the_wheel_runs_in_a_new_environment(environment):
    check_python(environment)
    assert any(environment.glob("lib/*/site-packages/moerun/py.typed"))


def test_the_python_snippets_of_the_manual_run(environment):
    assert "Paris" in run(environment / "bin/python", "-c", "\n".join(snippets("python")))


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("debootstrap"), reason="needs root and debootstrap"
)
def test_the_deb_runs_in_a_fresh_root(tmp_path):
    def in_root(command):
        return run(ROOT / "scripts/try-fresh-debian", tmp_path / "root", f"cd /; {command}")

    in_root("apt-get update")
    shutil.copy(built("*.deb"), tmp_path / "root")
    in_root("apt-get install -y ./moerun_*.deb")
    assert "Paris" in in_root(f"moerun generate {MODEL} -n32 -p '{QUESTION}'")
    in_root("apt-get install -y --no-install-recommends gcc libc6-dev pkgconf")
    source = examples_in(Path("/usr")) / "c/generate.c"
    in_root(f"cc {source} $(pkg-config --cflags --libs moerun) -o generate")
    assert "Paris" in in_root(f"./generate {MODEL} '{QUESTION}'")


def test_pip_builds_the_last_commit(tmp_path):
    check_python(new_environment(tmp_path / "environment", f"git+{ROOT.as_uri()}"))
