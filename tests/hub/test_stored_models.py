"""`pull`, `list` and `remove`, with a mock hub and beside Python's client."""

import fcntl
import json
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hub_user import User
from huggingface_hub import scan_cache_dir
from mock_hub import MODEL, MockHub, digest
from serving import COMPLETIONS, Server, wait_until

CASE = Path(__file__).resolve().parents[1] / "oracle/cases/qwen3_moe-hf"
WEIGHTS = "model.safetensors"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]
Q8 = ("--quantize", "q8")
REPLY = ("--device", "reference", "--raw", "-p", "Hello", "-n", "24")


@pytest.fixture
def hub():
    server = MockHub({name: (CASE / name).read_bytes() for name in FILES})
    yield server
    server.close()


@pytest.fixture
def user(moerun, tmp_path, hub):
    return User(moerun, tmp_path, hub)


@pytest.fixture
def run(moerun, user):
    def run(*words, status=0, stdin=subprocess.DEVNULL, obeys_modes=False):
        command = [moerun, *words]
        if obeys_modes and os.geteuid() == 0:
            command = ["setpriv", "--bounding-set=-dac_override", *command]
        options = {"env": user.env, "cwd": user.home, "text": True, "timeout": 60}
        result = subprocess.run(command, stdin=stdin, capture_output=True, **options)
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def listed(run, user):
    """Without those of an Ollama that this machine may run as a service."""

    def listed():
        rows = map(json.loads, run("list", "--json").stdout.splitlines())
        return [row for row in rows if not (row["path"] or "").startswith(("/usr", "/var/lib"))]

    return listed


@pytest.fixture
def gguf(file_cases):
    return (file_cases / "qwen3_moe-Q4_K_M/model.gguf").read_bytes()


def stored_bytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


def assert_python_sees(user, count):
    scan = scan_cache_dir(user.cache)
    assert (len(scan.repos), scan.warnings) == (count, [])


def test_a_model_is_pulled_listed_and_removed(run, listed, user, hub):
    assert listed() == []
    for name in (MODEL, f"hf.co/{MODEL}", f"https://huggingface.co/{MODEL}"):
        assert run("pull", name).stdout == f"{user.folder}/snapshots/{hub.commit}\n"
    (row,) = listed()
    size = sum(map(len, hub.files.values())) + len(hub.commit)
    assert (row["name"], row["bytes"], row["format"]) == (MODEL, size, "bf16")
    assert run("list").stdout.splitlines()[1].split()[2:] == ["bf16", "huggingface", MODEL]
    assert "--yes" in run("remove", MODEL, status=1).stderr
    assert listed() == [row]
    run("remove", MODEL, "--yes")
    assert (listed(), stored_bytes(user.cache)) == ([], 0)
    assert_python_sees(user, 0)
    assert "not in the cache" in run("remove", MODEL, "--yes", status=1).stderr


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"\n", 1), (b"no\n", 1), (b"\4", 1)])
def test_remove_asks_on_a_terminal(run, user, answer, status):
    run("pull", MODEL)
    keyboard, terminal = os.openpty()
    os.write(keyboard, answer)
    assert f"Delete {MODEL} (" in run("remove", MODEL, stdin=terminal, status=status).stderr
    os.close(keyboard)
    os.close(terminal)
    assert user.folder.exists() == bool(status)


def test_a_stored_copy_gives_the_same_reply_without_the_floats_or_the_hub(run, listed, user, hub):
    expected = run("generate", MODEL, *Q8, *REPLY).stdout
    copy = Path(run("pull", f"hf.co/{MODEL}", *Q8).stdout.strip())
    assert "quantizing" not in run("pull", MODEL, *Q8).stderr
    rows = [(row["name"], row["quantize"]) for row in listed()]
    assert rows == [(MODEL, None), (MODEL, "q8")] and listed()[1]["bytes"] == stored_bytes(copy)
    assert_python_sees(user, 1)
    (user.folder / "blobs" / digest(WEIGHTS, hub.files[WEIGHTS])).write_bytes(b"")
    hub.requests.clear()
    assert run("generate", MODEL, *Q8, *REPLY).stdout == expected
    assert hub.requests == []
    run("remove", MODEL, *Q8, "--yes")
    assert not copy.exists() and len(listed()) == 1


def test_a_copy_is_never_taken_for_that_of_other_weights(run, hub):
    first = Path(run("pull", MODEL, *Q8).stdout.strip())
    old = run("generate", MODEL, *Q8, *REPLY).stdout
    hub.files["README.md"] = b"New"
    assert run("pull", MODEL, *Q8).stdout.strip() == str(first)
    config = json.loads(hub.files["config.json"]) | {"rms_norm_eps": 10.0}
    hub.files["config.json"] = json.dumps(config).encode()
    run("pull", MODEL)
    assert run("generate", MODEL, *Q8, *REPLY).stdout != old
    second = Path(run("pull", MODEL, *Q8).stdout.strip())
    assert list(first.parent.iterdir()) == [second]


def test_what_a_killed_pull_leaves_is_listed_and_mended(moerun, run, listed, user, hub):
    release = threading.Event()
    hub.faults[f"/lfs/{WEIGHTS}"] = [lambda whole: replace(whole, cut_at=9000, pause=release)]
    with subprocess.Popen([moerun, "pull", MODEL], env=user.env, stderr=subprocess.PIPE) as pull:
        wait_until(lambda: any(request.path == f"/lfs/{WEIGHTS}" for request in hub.requests))
        assert "another process" in run("remove", MODEL, "--yes", status=1).stderr
        pull.kill()
    release.set()
    assert [(row["name"], row["format"]) for row in listed()] == [(MODEL, None)]
    copy = Path(run("pull", MODEL, *Q8).stdout.strip())
    copy.rename(f"{copy}.partial-1")  # As after a kill during the quantizing.
    assert len(listed()) == 1
    run("pull", MODEL, *Q8)
    assert list(copy.parent.iterdir()) == [copy]


def test_what_a_killed_remove_leaves_goes_with_the_next_command(run, listed, user):
    run("pull", MODEL)
    (user.cache / ".locks/moerun-removed").mkdir()
    left = user.folder.rename(user.cache / ".locks/moerun-removed" / user.folder.name)
    assert listed() == []
    assert_python_sees(user, 0)
    run("pull", MODEL)
    assert not left.exists()


def test_remove_yields_to_a_download_by_python(run, user):
    run("pull", MODEL)
    with open(user.cache / ".locks" / user.folder.name / "0123.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process" in run("remove", MODEL, "--yes", status=1).stderr
    assert_python_sees(user, 1)


def test_a_blob_that_python_shares_goes_with_its_last_model(run, user, hub):
    run("pull", MODEL)
    link = user.folder / "blobs" / digest(WEIGHTS, hub.files[WEIGHTS])
    shared = user.cache / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    link.rename(shared)
    link.symlink_to(os.path.relpath(shared, link.parent))
    twin = shutil.copytree(user.folder, user.cache / "models--maker--twin", symlinks=True)
    links = [f"{folder.name}/blobs/{link.name}\n" for folder in (user.folder, twin)]
    shared.with_suffix(".refs").write_text("".join(links))
    run("remove", MODEL, "--yes")
    assert shared.exists()
    run("remove", "maker/twin", "--yes")
    assert stored_bytes(user.cache) == 0


def test_a_server_outlives_its_model(moerun, run, user, monkeypatch):
    run("pull", MODEL, *Q8)
    monkeypatch.setenv("HF_HUB_CACHE", str(user.cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Server(moerun, MODEL, *Q8, "--device", "cpu", "--threads", 1) as server:
        run("remove", MODEL, "--yes")
        answer = server.post(COMPLETIONS, {"prompt": "Hello", "max_tokens": 2})
        assert (answer.status, answer.json["model"]) == (200, MODEL)


def test_a_tag_removes_only_its_file(run, listed, user, hub, gguf):
    other = gguf[:-1] + bytes([gguf[-1] ^ 1])
    hub.files = {"a-Q4_K_M.gguf": gguf, "a-UD-Q4_K_XL.gguf": gguf, "a-Q8_0.gguf": other}
    names = [f"{MODEL}:{tag}" for tag in ("Q4_K_M", "Q8_0", "UD-Q4_K_XL")]
    assert "GGUF" in run("pull", names[0], *Q8, status=1).stderr
    assert not user.cache.exists()
    for name in names:
        run("pull", name)
    assert "Leave out --quantize" in run("pull", names[0], *Q8, status=1).stderr
    assert "not in the cache" in run("remove", f"{MODEL}:F16", "--yes", status=1).stderr
    for blobs in (2, 1, 0):  # The first and the last file share one.
        assert [(row["name"], row["format"]) for row in listed()] == [(n, "Q4_K") for n in names]
        run("remove", names.pop(0), "--yes")
        assert len(list(user.folder.glob("blobs/*"))) == blobs
        assert_python_sees(user, min(blobs, 1))


def test_a_tag_removes_the_file_that_list_gives_it(run, listed, user, hub, gguf):
    hub.files = {"a-Q4_K_M.gguf": gguf}
    run("pull", MODEL)
    hub.files = {"b-Q4_K_M.gguf": gguf}
    run("pull", MODEL)
    older, newer = sorted(listed(), key=lambda row: Path(row["path"]).name)
    assert newer["name"] == f"{MODEL}:Q4_K_M"
    assert "b-Q4_K_M.gguf" in run("remove", newer["name"], "--yes").stderr
    assert [row["path"] for row in listed()] == [older["path"]]
    begun = user.folder / "blobs/0123.incomplete"
    begun.write_bytes(b"Of another tag")
    run("remove", older["name"], "--yes")
    assert list(begun.parent.iterdir()) == [begun]


def test_files_that_cannot_be_deleted_stop_no_later_command(run, user):
    run("pull", MODEL)
    (user.folder / "blobs").chmod(0o555)
    assert "Delete it yourself" in run("remove", MODEL, "--yes", status=1, obeys_modes=True).stderr
    assert "warning: cannot delete" in run("pull", MODEL, obeys_modes=True).stderr
    (user.cache / ".locks/moerun-removed" / user.folder.name / "blobs").chmod(0o755)
    run("remove", MODEL, "--yes", obeys_modes=True)
    assert stored_bytes(user.cache) == 0


def test_other_programs_models_are_listed_and_left_alone(run, listed, user, gguf):
    ollama = user.home / ".ollama/models"
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12"}
    manifest = json.dumps({"layers": [layer]}).encode()
    studio = user.home / ".lmstudio/models/maker/tiny"
    files = {
        ollama / "blobs/sha256-12": gguf,
        ollama / "manifests/hf.co/maker/tiny/Q4": manifest,
        ollama / "manifests/registry.ollama.ai/library/tiny/1b": manifest,
        ollama / "manifests/registry.ollama.ai/library/cloud/latest": b'{"layers": []}',
        studio / "a.gguf": gguf,
        studio / "cut.gguf": gguf[:999],
        studio / "mmproj-a.gguf": gguf,
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    *whole, cut = listed()
    names = [f"{ollama}/manifests/hf.co/maker/tiny/Q4", "tiny:1b", f"{studio}/a.gguf"]
    assert [(row["name"], row["bytes"]) for row in whole] == [(name, len(gguf)) for name in names]
    assert cut["format"] is None and "cut.gguf" in cut["problem"]
    for name in names:
        assert "qwen3_moe" in run("inspect", name, "--device", "cpu").stdout
        run("remove", name, "--yes", status=1)
    assert all(path.exists() for path in files)


def test_a_folder_that_the_user_made_is_never_deleted(run, user):
    run("pull", MODEL)
    moved = user.folder.rename(user.home / "moved")
    user.folder.symlink_to(moved)
    assert "is a link" in run("remove", MODEL, "--yes", status=1).stderr
    own = shutil.copytree(CASE, user.home / "maker/own")
    for name in ("maker/own", own, ".", "..", "maker/..", "../x", ""):
        run("remove", name, "--yes", status=1)
    assert "moerun quantize" in run("pull", "maker/own", *Q8, status=1).stderr
    assert (own / WEIGHTS).exists() and any(moved.glob("blobs/*"))
