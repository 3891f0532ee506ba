"""The tuning file as a user meets it. The sweep itself takes too long, and has unit tests."""

import json
import re
import subprocess

import pytest
from commands import CASE, CPU

TUNED = {
    "fused_max_width": 0,
    "fused_max_tokens": 3,
    "gather_max_tokens": 8,
    "vector_max_tokens": 9,
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "moerun").mkdir()
    return tmp_path / "moerun/tuning.json"


@pytest.fixture
def portable(run):
    """Gives the result, or the message of a failure."""

    def portable(*args, status=0, **variables):
        result = run(*args, status=status, env={"MOERUN_KERNEL_TIER": "portable"} | variables)
        return result.stderr if status else result.stdout

    return portable


@pytest.fixture
def inspect(portable):
    return lambda **options: portable("inspect", CASE, "--device", "cpu", **options)


@pytest.fixture
def tuned(inspect, file):
    """Stores an entry for this CPU, as an editor on Windows would save it."""
    name = re.search(r"cpu: (.*, portable),", inspect())[1]
    text = json.dumps({"version": 1, "devices": {name: TUNED}}, indent=2)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")


def test_inspect_says_that_a_default_applied(inspect):
    assert re.search(r"fused_max_width +\d+ +default\n", inspect())


def test_inspect_says_that_a_tuned_value_or_a_variable_applied(inspect, tuned, file):
    text = inspect()
    assert str(file) in text
    assert all(re.search(f"{name} +{value} +tuned\n", text) for name, value in TUNED.items())
    assert re.search(r"1 token: +gather .*\n +8 tokens: +gather .*\n +512 tokens: +grouped", text)
    text = inspect(MOERUN_FUSED_MOE_MAX_DFF="9999")
    assert re.search(r"fused_max_width +9999 +MOERUN_FUSED_MOE_MAX_DFF\n", text)
    assert re.search(r"1 token: +fused", text)


def test_both_arms_of_a_benchmark_start_from_the_tuned_values(portable, tuned):
    flags = (*CPU, "-p", "8", "-n", "2", "--json")
    lines = portable("bench", CASE, *flags, "--vs", "MOERUN_FUSED_MOE_MAX_DFF=9999").splitlines()
    assert [json.loads(x)["moe_path"] for x in lines] == ["gather", "gather", "gather", "fused"]


def test_a_damaged_file_is_named_with_the_cure(inspect, file):
    file.write_text('{"version": 1, "dev')
    message = inspect(status=1)
    assert str(file) in message and "moerun tune" in message


def test_tune_refuses_at_once_what_it_could_not_finish(portable, tmp_path):
    assert "nothing to tune" in portable("tune", "--device", "reference", status=1)
    assert "absent/sweep.csv" in portable("tune", "--csv", tmp_path / "absent/sweep.csv", status=1)
    (tmp_path / "plain").touch()
    assert "plain/moerun" in portable("tune", status=1, XDG_CONFIG_HOME=str(tmp_path / "plain"))


@pytest.mark.parametrize(("threads", "named"), [(1, "1 thread"), (3, "3 threads")])
def test_tune_takes_the_threads_and_the_file_that_it_is_given(moerun, tmp_path, threads, named):
    csv = tmp_path / "mes durées.csv"
    command = [moerun, "tune", "--device", "cpu", "--threads", str(threads), "--csv", csv]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = process.stderr.readline()
        process.kill()
    assert re.fullmatch(f"tuning cpu: .*, {named}\n", line)
    assert csv.exists()
