"""The Makefile and its scripts, on a tiny stand-in for the project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Without the make that may be running this test.
ENV = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MODEL", "PROMPT"))}
ENV["LC_ALL"] = "C"


def run(command, folder, **env):
    return subprocess.run(command, cwd=folder, env=ENV | env, capture_output=True, text=True)


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    "text", ["""It's "$5", $HOME, $(shell touch made) `touch made` \\n # 100%; é\nmore""", "-n $("]
)
def test_a_prompt_stays_text(tmp_path, text):
    write_script(tmp_path / "build/moerun", 'printf "%s\\0" "$@"')
    make = ["make", "-f", ROOT / "Makefile", "--assume-old=build", "run"]
    as_arguments = run([*make, f"MODEL={text}", f"PROMPT={text}"], tmp_path)
    as_variables = run(make, tmp_path, MODEL=text, PROMPT=text)
    expected = ["generate", text, "--quantize", "q4m", "-p", text, ""]
    assert as_arguments.stdout.split("\0") == expected
    assert as_variables.stdout.split("\0") == expected
    assert not (tmp_path / "made").exists()


GTEST_REPORT = (
    "<testsuites><testcase/><testcase/><testcase><skipped/></testcase>"
    '<testcase status="notrun"/></testsuites>'
)
WRITE_REPORT = f"to=${{GTEST_OUTPUT#xml:}}; mkdir -p $to; echo '{GTEST_REPORT}' >$to/unit.xml"


@pytest.mark.parametrize(
    ("unit", "python", "total"),
    [
        (WRITE_REPORT, "def test(): pass", "3 passed, 0 failed, 2 skipped"),
        (WRITE_REPORT, "def test(): assert False", "2 passed, 1 failed, 2 skipped"),
        (WRITE_REPORT, "import os; os._exit(3)", "2 passed, 1 failed, 2 skipped"),
        (f"{WRITE_REPORT}; exit 1", "def test(): pass", "3 passed, 1 failed, 2 skipped"),
        ("exit 1", "def test(): pass", "1 passed, 1 failed, 0 skipped"),
    ],
    ids=["green", "pytest fails", "pytest dies", "unit fails at exit", "unit dies"],
)
def test_the_total_counts_every_failure(tmp_path, unit, python, total):
    write_script(tmp_path / "build/unit", unit)
    (tmp_path / "build/CTestTestfile.cmake").write_text("add_test(unit ./unit)")
    (tmp_path / "test_it.py").write_text(python)
    result = run([sys.executable, ROOT / "scripts/run_tests.py", "build"], tmp_path)
    assert result.stdout.endswith(f"{total}\n")
    assert result.returncode == (0 if " 0 failed" in total else 1)


def install(folder):
    """Runs the installer on a system whose programs are those in `folder`."""
    for program in ["bash", "env"]:
        (folder / program).symlink_to(shutil.which(program))
    return run([ROOT / "scripts/install-packages", "lint"], folder, PATH=str(folder))


@pytest.fixture
def system(tmp_path):
    """A system that lacks one linter."""
    for program in ["clang-format-22", "clang-tidy-22"]:
        write_script(tmp_path / program, "")
    write_script(tmp_path / "apt-get", 'echo "$@" >>calls')
    write_script(tmp_path / "sudo", 'exec "$@"')
    return tmp_path


def test_only_what_is_missing_is_installed(system):
    assert install(system).returncode == 0
    assert (system / "calls").read_text().endswith("--no-remove shellcheck\n")


def test_nothing_is_installed_if_nothing_is_missing(system):
    write_script(system / "shellcheck", "")
    assert install(system).returncode == 0
    assert not (system / "calls").exists()


def test_another_system_is_told_what_to_install(system):
    (system / "apt-get").unlink()
    result = install(system)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1:] == ["  program shellcheck (Debian's shellcheck)"]
