"""`trace`: its input files, its rows and its logits."""

import numpy as np
import pytest
from commands import CASE, CPU, FLOAT_CASE, REFERENCE, as_windows_saves, rows_of


@pytest.fixture
def trace(run):
    return lambda *flags, **options: run("trace", CASE, *REFERENCE, *flags, **options)


def test_rows_describe_the_logits(trace, tmp_path):
    rows = rows_of(trace("--ids", CASE / "ids.txt", "--logits", "out.npy").stdout)
    ids = [int(word) for word in (CASE / "ids.txt").read_text().split()]
    logits = np.load(tmp_path / "out.npy")
    assert (logits.dtype, logits.shape) == (np.float32, (len(ids), 259))
    assert [row[:3] for row in rows] == [
        ["0", str(position), str(target)] for position, target in enumerate(ids[1:])
    ]
    for row, values in zip(rows, logits[:-1].astype(float), strict=True):
        best = np.argsort(-values, kind="stable")[:8]
        nll = np.log(np.exp(values).sum()) - values[int(row[2])]
        assert float(row[3]) == pytest.approx(nll, abs=1e-5)
        assert row[4] == ",".join(map(str, best))
        assert row[5] == ",".join(f"{value:.6f}" for value in values[best])


@pytest.mark.parametrize("device", [REFERENCE, CPU], ids=["reference", "cpu"])
def test_a_q8_cache_rounds_the_logits_a_little(run, tmp_path, device):
    def logits(cache_type):
        flags = ("--ids", FLOAT_CASE / "ids.txt", "--cache-type", cache_type, "--logits", "a.npy")
        run("trace", FLOAT_CASE, *device, *flags)
        return np.load(tmp_path / "a.npy")

    exact = logits("bf16")
    errors = np.linalg.norm(logits("q8") - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert 1e-3 < np.median(errors) < 0.03


def test_any_whitespace_separates_ids(trace, write):
    clean = trace("--ids", write("a", "5 6 7 8\n")).stdout
    assert trace("--ids", write("b", " 5\t6\n\n7  8")).stdout == clean


@pytest.mark.parametrize("batch", [(), ("--batch", 2)])
@pytest.mark.parametrize(("flag", "text"), [("--ids", "5 6\n\n7 8 9\n"), ("--text", "né\n\nici\n")])
def test_a_file_from_windows_gives_the_same_logits(trace, write, tmp_path, batch, flag, text):
    clean = trace(flag, write("a", text), *batch, "--logits", "a.npy").stdout
    saved = write("b", as_windows_saves(text))
    assert trace(flag, saved, *batch, "--logits", "b.npy").stdout == clean
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()


@pytest.mark.parametrize(
    ("flag", "text", "encoding"),
    [("--ids", "5 6", "utf-16"), ("--text", "ici", "utf-16"), ("--text", "né", "cp1252")],
)
def test_another_encoding_is_named_with_the_cure(trace, write, flag, text, encoding):
    message = trace(flag, write("mine.txt", text, encoding), status=1).stderr
    assert "mine.txt" in message and "Save the file as UTF-8" in message


def test_a_batch_comes_out_in_file_order(trace, write, tmp_path):
    lines = ["a long first line", "b", "two", "the fourth"]
    text = write("text", "\r\n".join(lines) + "\r\n\r\n")
    together = rows_of(trace("--text", text, "--batch", 3, "--logits", "all.npy").stdout)
    rows, logits = [], []
    for chunk, line in enumerate(lines):
        alone = trace("--text", write("line", line), "--logits", "one.npy").stdout
        rows += [[str(chunk), *row[1:]] for row in rows_of(alone)]
        logits.append(np.load(tmp_path / "one.npy"))
    assert together == rows
    assert np.array_equal(np.load(tmp_path / "all.npy"), np.concatenate(logits))


def test_ids_need_no_tokenizer(run, model):
    (model / "tokenizer.json").unlink()
    assert rows_of(run("trace", model, *CPU, "--ids", CASE / "ids.txt").stdout)


def test_a_synthetic_model_reads_bytes(run, write):
    flags = ("--synthetic", FLOAT_CASE / "config.json", "--layers", 1, *REFERENCE)
    rows = rows_of(run("trace", *flags, "--text", write("text", "abc")).stdout)
    assert [row[2] for row in rows] == ["98", "99"]


@pytest.mark.parametrize("ids", ["", "1 2 x", "1,2", "1 -1", "1 259", "1 99999999999", "1.0"])
def test_bad_ids_name_the_file_and_keep_earlier_logits(trace, write, tmp_path, ids):
    flags = ("--ids", write("mine.txt", ids), "--logits", write("out.npy", "earlier"))
    assert "mine.txt" in trace(*flags, status=1).stderr
    assert (tmp_path / "out.npy").read_text() == "earlier"


def test_the_context_in_use_chooses_phis_rope_factors(run, write):
    flags = ("trace", CASE.with_name("phimoe-mlx"), *CPU, "--ids", write("ids", "7 8 9 " * 20))
    contexts = [(), ("--context", 4096), ("--context", 4097)]
    unset, short, long = (rows_of(run(*flags, *context).stdout) for context in contexts)
    assert unset == short != long


def test_input_past_the_context_is_an_error(trace, write):
    assert len(rows_of(trace("--ids", write("ids", "1 2 3"), "--context", 3).stdout)) == 2
    assert "context" in trace("--ids", "ids", "--context", 2, status=1).stderr
    assert "context" in trace("--ids", write("ids", "1 " * 200_000), status=1).stderr


@pytest.mark.parametrize("path", ["no/such/out.npy", "/dev/full"])
def test_logits_that_cannot_be_written_are_an_error(trace, path):
    assert path in trace("--ids", CASE / "ids.txt", "--logits", path, status=1).stderr
