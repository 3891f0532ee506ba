"""Downloads from a mock hub, through a small program that prints what locate_model returns."""

import fcntl
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import termios
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hub_user import (
    HALF,
    INDEX,
    SHARD,
    SHARDS,
    STORED_SHARD,
    TEXT,
    UNREAD,
    WHOLE,
    User,
    downloads,
    index_of,
)
from mock_hub import MODEL, MockHub, Response, digest


@pytest.fixture
def hub():
    server = MockHub(UNREAD | WHOLE)
    yield server
    server.close()


@pytest.fixture
def user(moerun, tmp_path, hub):
    home = tmp_path / "Zoë's home"
    home.mkdir()
    return User(moerun.with_name("locate_model"), home, hub)


@pytest.fixture
def held_shard(hub):
    """Stops the first shard half way, until the event is set and the connection drops."""
    release = threading.Event()
    hub.faults[STORED_SHARD] = [lambda r: replace(r, cut_at=HALF, pause=release)]
    yield release
    release.set()


def contents(snapshot):
    return {path.name: path.read_bytes() for path in snapshot.iterdir()}


def shard_offsets(hub):
    return [request.offset for request in hub.requests if request.path == STORED_SHARD]


def wait_for_half(user):
    deadline = time.monotonic() + 30
    while not (user.partial().exists() and user.partial().stat().st_size == HALF):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rewrite(old, new):
    return lambda response: replace(response, body=response.body.replace(old, new))


def test_downloads_what_is_read_into_the_standard_layout(user, hub):
    snapshot = user.locate()
    assert snapshot == user.folder / "snapshots" / hub.commit
    assert contents(snapshot) == WHOLE
    for name, content in WHOLE.items():
        assert os.readlink(snapshot / name) == f"../../blobs/{digest(name, content)}"
    assert (user.folder / "refs/main").read_text() == hub.commit
    assert not list(user.cache.rglob("*.incomplete"))


@pytest.mark.parametrize("case", ["granitemoe-hf", "gpt_oss-mlx"])
def test_an_id_gives_the_logits_of_its_folder(moerun, user, hub, case):
    folder = Path(__file__).resolve().parents[1] / "oracle/cases" / case
    hub.files = contents(folder)

    def trace(model):
        command = [moerun, "trace", model, "--ids", folder / "ids.txt", "--device", "reference"]
        lines = subprocess.check_output(command, env=user.env, text=True).splitlines()
        return [line for line in lines if not line.startswith("#")]

    expected = trace(folder)
    assert len(expected) > 10
    assert trace(MODEL) == expected


def test_a_model_of_one_file(user, hub):
    hub.files = UNREAD | TEXT | {"model.safetensors": b"weights"}
    assert contents(user.locate()) == TEXT | {"model.safetensors": b"weights"}


def test_a_single_file_wins_over_a_stale_index(user, hub):
    hub.files = TEXT | {"model.safetensors": b"weights", INDEX: WHOLE[INDEX]}
    assert contents(user.locate()) == TEXT | {"model.safetensors": b"weights"}
    assert user.locate(HF_HUB_OFFLINE="1").name == hub.commit


@pytest.mark.parametrize("index", [{}, {INDEX: index_of("model-00001-of-00014.safetensors")}])
def test_shards_without_an_index_or_with_a_stale_one(user, hub, index):
    whole = TEXT | {name: WHOLE[name] for name in SHARDS} | index
    hub.files = whole | {"consolidated.safetensors": b"", "model/old.safetensors": b""}
    assert contents(user.locate()) == whole
    assert user.locate(HF_HUB_OFFLINE="1").name == hub.commit


def test_an_index_that_names_a_subfolder(user, hub):
    vision = "optiq/optiq_vision.safetensors"
    hub.files |= {INDEX: index_of(*SHARDS, vision), vision: b"tower"}
    assert (user.locate() / vision).read_bytes() == b"tower"
    assert user.locate(HF_HUB_OFFLINE="1").name == hub.commit


def test_a_repository_that_git_hashes_with_sha256(user, hub):
    hub.git_hash = "sha256"
    assert contents(user.locate()) == WHOLE


def test_a_listing_with_null_for_lfs(user, hub):
    hub.faults[hub.commit] = [rewrite(b'"type": "file"', b'"lfs": null, "type": "file"')] * 9
    assert contents(user.locate()) == WHOLE


def test_a_template_in_a_subfolder(user, hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"{{ tools }}"
    assert (user.locate("text") / name).read_bytes() == b"{{ tools }}"


def test_a_second_run_is_silent_and_downloads_nothing(user, hub):
    first = user.locate()
    hub.requests.clear()
    assert user.locate() == first
    assert (downloads(hub), user.said) == ([], "")


def test_a_new_commit_downloads_what_changed(user, hub):
    user.locate()
    hub.files["config.json"] = b'{"new": 1}'
    hub.requests.clear()
    assert contents(user.locate()) == WHOLE | {"config.json": b'{"new": 1}'}
    assert downloads(hub) == ["config.json"]
    assert user.locate(HF_HUB_OFFLINE="1").name == hub.commit


def test_text_alone_is_not_a_whole_model(user, hub):
    assert contents(user.locate("text")) == TEXT
    assert contents(user.locate("text", HF_HUB_OFFLINE="1")) == TEXT
    assert "HF_HUB_OFFLINE" in user.refusal(HF_HUB_OFFLINE="1")
    assert contents(user.locate()) == WHOLE


def test_newer_text_does_not_hide_the_whole_model(user, hub):
    whole = user.locate()
    hub.files["README.md"] = b"edited"
    assert user.locate("text") != whole
    assert user.locate(HF_HUB_OFFLINE="1") == whole


def test_a_missing_shard_is_noticed_offline(user):
    (user.locate() / SHARDS[1]).resolve().unlink()
    assert "no whole copy" in user.refusal(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("name", [SHARD, INDEX])
def test_a_cut_blob_is_replaced(user, name):
    os.truncate(user.locate() / name, 5)
    assert contents(user.locate()) == WHOLE


@pytest.mark.parametrize(
    ("name", "value"),
    [("HF_HUB_OFFLINE", "true"), ("HF_HUB_OFFLINE", "ON"), ("TRANSFORMERS_OFFLINE", "1")],
)
def test_offline_makes_no_request(user, hub, name, value):
    snapshot = user.locate(HF_HUB_OFFLINE="0")
    hub.requests.clear()
    assert user.locate(**{name: value}) == snapshot
    assert hub.requests == []


def test_an_unreachable_hub_leaves_the_cache_usable(user, hub):
    snapshot = user.locate("text")
    hub.close()
    assert user.locate("text") == snapshot
    assert "Using the cached copy" in user.said
    assert f"cannot get {hub.url}" in user.refusal()


def test_python_reads_our_cache(user, hub):
    snapshot = user.locate()
    code = f"print(hf_hub_download(M, {SHARD!r}), scan_cache_dir().warnings)"
    assert user.python(code, HF_HUB_OFFLINE="1") == f"{snapshot / SHARD} []"
    hub.requests.clear()
    assert user.python("print(snapshot_download(M))") == str(snapshot)
    assert set(downloads(hub)) == {Path(name).name for name in UNREAD}


def test_we_read_pythons_cache(user, hub):
    snapshot = Path(user.python("print(snapshot_download(M))"))
    hub.requests.clear()
    assert user.locate(HF_HUB_OFFLINE="1") == user.locate() == snapshot
    assert downloads(hub) == []


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c/"}, "c"),
        ({"HF_HOME": "h", "HUGGINGFACE_HUB_CACHE": "old"}, "old"),
        ({"HF_HUB_CACHE": "$HOME/${A}_$A/$UNSET/${A/$", "A": "$a"}, "$a_$a/$UNSET/${A/$"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_the_place_of_the_cache(user, hub, env, cache):
    snapshot = user.home / user.locate("text", HF_ENDPOINT=f"{hub.url}/", **env)
    assert snapshot.parents[2] == user.home / cache
    assert contents(snapshot) == TEXT


def test_a_cache_that_cannot_be_written_is_named(user):
    (user.home / "file").touch()
    assert "file/hub" in user.refusal(HF_HOME="file")


def test_a_killed_download_resumes(user, hub, held_shard):
    process = user.start()
    wait_for_half(user)
    process.kill()
    process.communicate()
    assert "no whole copy" in user.refusal(HF_HUB_OFFLINE="1")
    assert contents(user.locate()) == WHOLE
    assert shard_offsets(hub) == [0, HALF]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_dropped_connection_resumes(user, hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    hub.faults[STORED_SHARD] = [lambda r: replace(r, cut_at=HALF)]
    assert contents(user.locate()) == WHOLE
    assert shard_offsets(hub) == [0, HALF]


def test_a_silent_connection_is_given_up(user, hub, held_shard):
    assert contents(user.locate(HF_HUB_DOWNLOAD_TIMEOUT="1")) == WHOLE
    assert shard_offsets(hub) == [0, HALF]


def test_a_busy_server_is_asked_again(user, hub):
    hub.faults["/revision/main"] = [lambda _: Response(503, b"busy")]
    hub.faults[STORED_SHARD] = [lambda _: Response(429, b"slow down")]
    assert contents(user.locate()) == WHOLE


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_pause_that_the_hub_asks_for_is_kept(user, hub, header):
    times = []

    def note_time(response):
        times.append(time.monotonic())
        return Response(429, b"slow down", header) if len(times) == 1 else response

    hub.faults[STORED_SHARD] = [note_time] * 2
    assert contents(user.locate()) == WHOLE
    assert times[1] - times[0] >= 1
    assert "Waiting 1 s" in user.said


@pytest.mark.parametrize(("status", "pause"), [(403, "0"), (429, "86400")])
def test_the_hubs_reason_for_a_refusal_is_shown(user, hub, status, pause):
    headers = {"X-Error-Message": "Egress limit\x1b reached", "Retry-After": pause}
    hub.faults[STORED_SHARD] = [lambda _: Response(status, b"", headers)]
    assert f"HTTP {status}: Egress limit reached" in user.refusal()


def test_a_download_that_filled_the_disk_resumes(user, hub):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (HALF, HALF))

    said = user.refusal(prepare=limit_files)
    assert f"cannot write {user.partial()}" in said
    assert "Make room" in said
    assert contents(user.locate()) == WHOLE
    assert shard_offsets(hub) == [0, HALF]


@pytest.mark.parametrize(("size", "offsets"), [(HALF, [HALF, 0]), (2 * HALF, [0]), (3 * HALF, [0])])
def test_a_wrong_partial_file_is_dropped(user, hub, size, offsets):
    user.partial().parent.mkdir(parents=True)
    user.partial().write_bytes(bytes(size))
    assert contents(user.locate()) == WHOLE
    assert shard_offsets(hub) == offsets


@pytest.mark.parametrize(("name", "path"), [(SHARD, STORED_SHARD), ("config.json", "/config.json")])
def test_a_corrupted_file_is_not_kept(user, hub, name, path):
    hub.faults[path] = [lambda r: replace(r, body=r.body[::-1])]
    assert f"{name} does not match its checksum" in user.refusal()
    assert not list(user.folder.glob(f"blobs/{digest(name, WHOLE[name])}*"))
    assert contents(user.locate()) == WHOLE


def test_a_file_longer_than_listed_is_refused(user, hub):
    hub.faults[STORED_SHARD] = [lambda r: replace(r, body=r.body * 2)]
    assert f"{SHARD} is longer than" in user.refusal()


def test_a_model_larger_than_the_disk_is_refused_before_its_download(user, hub):
    hub.faults[hub.commit] = [rewrite(b": %d," % (2 * HALF), b": %d," % 10**18)] * 9
    assert "set HF_HOME" in user.refusal()
    assert shard_offsets(hub) == []


def test_two_processes_download_each_file_once(user, hub, held_shard):
    first = user.start()
    wait_for_half(user)
    second = user.start()
    assert any("Waiting for another process" in line for line in second.stderr)
    held_shard.set()
    assert contents(user.finish(first)) == contents(user.finish(second)) == WHOLE
    assert shard_offsets(hub) == [0, HALF]
    assert downloads(hub).count(SHARDS[1]) == 1


def test_two_processes_that_both_get_the_lock_spoil_nothing(user, held_shard):
    first = user.start()
    wait_for_half(user)
    shutil.rmtree(user.cache / ".locks")
    assert contents(user.locate()) == WHOLE
    held_shard.set()
    assert contents(user.finish(first)) == WHOLE


def test_waits_for_pythons_lock(user, hub):
    from huggingface_hub.utils import WeakFileLock

    lock = user.cache / ".locks" / user.folder.name / f"{digest(SHARD, WHOLE[SHARD])}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = user.start()
        assert any("Waiting for another process" in line for line in process.stderr)
        assert shard_offsets(hub) == []
    assert contents(user.finish(process)) == WHOLE


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_the_token_goes_to_the_hub_alone(user, hub, source):
    hub.gate_token = "hf_secret"
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text("hf_secret\r\n" if source == "file" else "hf_old")
    assert contents(user.locate(**{"HF_TOKEN": "", source: "hf_secret"})) == WHOLE
    assert {(r.host, r.token) for r in hub.requests} == {
        (hub.url, "hf_secret"),
        (hub.storage_url, None),
    }


def test_an_expired_token_does_not_block_a_public_model(user, hub):
    hub.expired_token = "hf_old"
    for files in (TEXT | {"model.safetensors": b"weights"}, WHOLE):
        hub.files, hub.requests = files, []
        assert contents(user.locate(HF_TOKEN="hf_old")) == files
        assert user.said.count("the hub refuses your token") == 1
        assert [request.token for request in hub.requests].count("hf_old") == 1
    assert "your token is valid" in user.refusal("all", "maker/private", HF_TOKEN="hf_old")


def test_the_token_can_be_withheld(user, hub):
    user.locate(HF_TOKEN="hf_secret", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert {request.token for request in hub.requests} == {None}


def test_a_link_to_the_next_page_cannot_change_the_host(user, hub):
    link = {"Link": f'<{hub.storage_url}/elsewhere?recursive=true&cursor=5>; rel="next"'}
    hub.faults[hub.commit] = [lambda r: replace(r, headers=link)]
    assert contents(user.locate("text")) == TEXT
    assert {request.host for request in hub.requests} == {hub.url}


def test_a_gated_model_says_what_to_do(user, hub):
    hub.gate_token = "hf_secret"
    said = user.refusal(HF_TOKEN="hf_wrong")
    assert f"Ask for access at {hub.url}/{MODEL}" in said
    assert "hf_wrong" not in said


def test_masked_hashes_mean_a_gated_model(user, hub):
    hub.faults[hub.commit] = [rewrite(digest(SHARD, WHOLE[SHARD]).encode(), b"*" * 64)] * 9
    assert "gated" in user.refusal()


def test_an_unknown_id_says_what_to_do(user):
    said = user.refusal("all", "maker/typo")
    assert "there is no folder maker/typo" in said
    assert "Check the spelling" in said
    assert "HF_TOKEN" in said
    assert not user.cache.exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", SHARDS[1]])
def test_a_model_that_lacks_a_file_downloads_no_weights(user, hub, name):
    del hub.files[name]
    assert f"has no {name}" in user.refusal()
    assert shard_offsets(hub) == []


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (TEXT | {"pytorch_model.bin": b""}, "pytorch_model.bin is PyTorch's format"),
        (TEXT, "has no model.safetensors"),
    ],
)
def test_a_model_without_safetensors(user, hub, files, cause):
    hub.files = files
    assert cause in user.refusal()
    assert downloads(hub) == []


@pytest.mark.parametrize("name", ["../../../escaped", "sub/../../escaped", ".."])
def test_a_shard_cannot_leave_the_folder(user, hub, name):
    hub.files[INDEX] = index_of(name)
    assert "not a file in the model's folder" in user.refusal()
    assert downloads(hub) == [INDEX]


def test_a_shards_name_cannot_change_the_address(user, hub):
    hub.files = TEXT | {"model?a=#.safetensors": b"weights"}
    assert "not a plain file name" in user.refusal()
    assert downloads(hub) == []


def test_a_listed_name_cannot_leave_the_folder(user, hub):
    hub.files["../../../escaped/config.json"] = b"{}"
    assert contents(user.locate("text")) == TEXT
    assert not list(user.home.rglob("escaped"))


@pytest.mark.parametrize("part", ["commit", "blob"])
def test_a_hash_cannot_leave_the_folder(user, hub, part):
    honest = hub.commit if part == "commit" else digest("tokenizer.json", TEXT["tokenizer.json"])
    fault = rewrite(honest.encode(), b"../../escaped".ljust(40, b"0"))
    hub.faults["/revision/main" if part == "commit" else hub.commit] = [fault] * 9
    assert "where a hash should be" in user.refusal()
    assert not user.cache.exists()


@pytest.mark.parametrize("body", [b"<html>Log in to the Wi-Fi</html>", b"[]", b'{"sha": 1}'])
def test_an_answer_that_is_not_the_hubs(user, hub, body):
    hub.faults["/revision/main"] = [lambda _: Response(body=body)]
    assert f"{hub.url}/api/models/{MODEL}" in user.refusal()


def test_a_folder_wins_over_an_id(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    assert user.locate() == Path(MODEL)
    assert hub.requests == []


@pytest.mark.parametrize("path", ["typo", "./a", "../a", "/no/such", "a/b/c", "a/b/", "my a/b", ""])
def test_a_missing_folder_is_not_taken_for_an_id(user, hub, path):
    assert f"there is no folder {path}, and it is not a Hugging Face id" in user.refusal(
        "all", path
    )
    assert hub.requests == []


def test_a_file_is_not_a_model(user):
    (user.home / "model.safetensors").touch()
    assert "give the folder" in user.refusal("all", "model.safetensors")


def test_progress_in_a_log_is_plain_lines(user):
    user.locate()
    assert f"Downloading 600.1 kB of {MODEL}" in user.said
    assert f"{SHARD} 100% of 300.0 kB" in user.said
    assert "[" not in user.said
    assert len(user.said.splitlines()) <= len(WHOLE) + 2


@pytest.mark.parametrize("columns", [80, 120])
def test_progress_on_a_terminal_is_a_bar_that_fits(user, columns):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    user.finish(user.start(stderr=terminal))
    fcntl.fcntl(screen, fcntl.F_SETFL, os.O_NONBLOCK)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    frames = [frame for frame in shown.split("\r") if frame.startswith(SHARD)]
    assert "[ " in frames[0]
    assert "#] 100%" in frames[-1]
    assert max(map(len, frames)) < columns


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"model_type": "bert"}, "model_type"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "quant_method"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(moerun, hub, tmp_path, config, field):
    hub.files["config.json"] = json.dumps(config).encode()
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
    result = subprocess.run(
        [moerun, "inspect", MODEL], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert field in result.stderr
    assert not [request for request in hub.requests if "safetensors" in request.path]


def test_a_model_larger_than_the_memory_is_refused_before_its_weights(moerun, user, hub):
    case = Path(__file__).parents[1] / "oracle/cases/qwen3_moe-hf"
    hub.files["config.json"] = (case / "config.json").read_bytes()
    hub.faults[hub.commit] = [rewrite(b": %d," % (2 * HALF), b": %d," % 10**15)] * 9
    command = [moerun, "generate", MODEL, "-p", "Hi", "--device", "cpu"]
    result = subprocess.run(command, env=user.env, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"need about \d{7}.00 GB, .* free. Try --quantize q4m, which", result.stderr)
    assert shard_offsets(hub) == []
