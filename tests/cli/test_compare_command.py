"""`compare`, on traces that are written by hand and by `trace`."""

import numpy as np
import pytest
from commands import CASE, REFERENCE, as_windows_saves

DECIDED = "0\t0\t7\t1.0\t4,5\t2.300000,0.300000\n"
CLOSE = "0\t1\t8\t1.0\t4,5\t3.0,2.5\n"


@pytest.fixture
def compare(run, write):
    def compare(first, second, *flags, status):
        files = write("a.tsv", first), write("b.tsv", second)
        return run("compare", *files, *flags, status=status)

    return compare


def test_only_a_decided_mismatch_fails(compare):
    first = "# model\tx\n" + DECIDED + CLOSE
    second = DECIDED + CLOSE.replace("4,5", "5,4")
    result = compare(first, second, status=0)
    assert "decided: 1\ndecided mismatches: 0\n" in result.stdout
    assert "position 1" in compare(first, second, "--decided", 0.5, status=1).stdout
    assert "mismatches: 1\n" in compare(first, first.replace("4,5", "5,4"), status=1).stdout


def test_a_trace_may_pass_through_an_editor(run, write, compare):
    text = DECIDED + CLOSE
    clean = compare(text, text, status=0).stdout
    for saved in (as_windows_saves(text), text.replace("\n", " \t\n") + " \n", text.rstrip()):
        assert compare(saved, text, status=0).stdout == clean
    message = run("compare", "a.tsv", write("b.tsv", text, "utf-16"), status=1).stderr
    assert "b.tsv" in message and "UTF-8" in message


def test_nothing_decided_fails(compare):
    assert "decided" in compare(CLOSE, CLOSE, status=1).stderr


@pytest.mark.parametrize(
    "second",
    [
        "",
        DECIDED + CLOSE,
        DECIDED[:-12],
        DECIDED.replace("7", "9"),
        DECIDED.replace("2.300000", "nan"),
    ],
)
def test_a_damaged_or_unrelated_trace_is_named(compare, second):
    assert "b.tsv" in compare(DECIDED, second, status=1).stderr


def test_reads_what_trace_writes(run, compare):
    flags = ("trace", CASE, *REFERENCE, "--ids", CASE / "ids.txt")
    first, second = run(*flags).stdout, run(*flags, "--prefill", 9, "--width", 4).stdout
    assert "best tokens: 0\n" in compare(first, second, "--decided", 0.1, status=0).stdout


def test_logits_give_the_kl_divergence(run, tmp_path):
    trusted = np.array([[0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.3, 0.4]])
    other = np.array([[0.4, 0.3, 0.2, 0.1], [0.25, 0.3, 0.25, 0.2]])
    with np.errstate(divide="ignore", invalid="ignore"):
        np.save(tmp_path / "a.npy", np.log(trusted).astype("<f4") + 7)
        expected = np.nansum(trusted * np.log(trusted / other)) / 2
    np.save(tmp_path / "b.npy", np.log(other).astype("<f4"))
    lines = dict(line.split(": ") for line in run("compare", "a.npy", "b.npy").stdout.splitlines())
    assert float(lines["kl"]) == pytest.approx(expected, abs=2e-6)
    assert float(lines["equal best tokens"]) == 0.5
    assert "kl: 0.000000\n" in run("compare", "a.npy", "a.npy").stdout


@pytest.mark.parametrize(
    ("logits", "cause"),
    [
        (np.ones((2, 5), "<f4"), "a.npy has 2 x 4 logits, but b.npy has 2 x 5"),
        (np.ones((2, 4)), "b.npy must be a NumPy array"),
        (np.ones((2, 4, 1), "<f4"), "b.npy must be a NumPy array"),
        (np.ones((2, 4), "<f4", order="F"), "b.npy must be a NumPy array"),
        (np.full((2, 4), np.nan, "<f4"), "b.npy: the logits of row 0 are not finite"),
    ],
)
def test_logits_that_cannot_be_compared(run, tmp_path, logits, cause):
    np.save(tmp_path / "a.npy", np.ones((2, 4), "<f4"))
    np.save(tmp_path / "b.npy", logits)
    assert cause in run("compare", "a.npy", "b.npy", status=1).stderr
