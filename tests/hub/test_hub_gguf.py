"""OWNER/REPO:TAG, on a mock hub."""

import subprocess
from pathlib import Path

import pytest
from hub_user import WHOLE, User, downloads
from mock_hub import MODEL, MockHub

SPLIT = [f"UD-Q8_K_XL/Tiny-UD-Q8_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)]
NAMES = ["Tiny-BF16.gguf", "Tiny-F16.gguf", "Tiny-Q4_K_M.gguf", "Tiny-Q4_K_S.gguf", *SPLIT]
NAMES += [
    "Tiny-Q8_0.gguf",
    "Tiny-UD-Q5_K_M.gguf",
    "MTP-Q4_0.gguf",
    "MMPROJ-F16.gguf",
    "config.json",
]


@pytest.fixture
def hub():
    server = MockHub({name: name.encode() for name in NAMES})
    yield server
    server.close()


@pytest.fixture
def user(moerun, tmp_path, hub):
    return User(moerun.with_name("locate_model"), tmp_path, hub)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["Tiny-Q4_K_M.gguf"]),
        (":q4_k_s", ["Tiny-Q4_K_S.gguf"]),
        (":F16", ["Tiny-F16.gguf"]),
        (":Q5_K_M", ["Tiny-UD-Q5_K_M.gguf"]),
        (":Tiny-Q8_0.gguf", ["Tiny-Q8_0.gguf"]),
        (":UD-Q8_K_XL", SPLIT),
    ],
)
def test_a_tag_downloads_only_its_files(user, hub, tag, files):
    first = user.folder / "snapshots" / hub.commit / files[0]
    assert user.locate("all", MODEL + tag) == first
    assert user.locate("all", MODEL + tag) == first
    assert downloads(hub) == [Path(name).name for name in files]
    assert user.locate("all", MODEL + tag, HF_HUB_OFFLINE="1") == first


@pytest.mark.parametrize(
    ("absent", "chosen"), [(["Q4_K_M"], "Tiny-Q8_0"), (["Q4_K_M", "Q8_0"], "Tiny-BF16")]
)
def test_the_choice_without_a_tag(user, hub, absent, chosen):
    for tag in absent:
        del hub.files[f"Tiny-{tag}.gguf"]
    assert user.locate().stem == chosen


def test_safetensors_win_unless_there_is_a_tag(user, hub):
    hub.files |= WHOLE
    assert user.locate("all", f"{MODEL}:Q8_0").is_file()
    assert user.locate().is_dir()
    assert user.locate(HF_HUB_OFFLINE="1").is_dir()


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0"])
def test_an_unknown_tag_lists_the_files(user, hub, tag):
    said = user.refusal("all", f"{MODEL}:{tag}")
    assert f"no GGUF file with the tag {tag}. It has Tiny-BF16.gguf, " in said
    assert downloads(hub) == []


def test_a_missing_part_downloads_nothing(user, hub):
    del hub.files[SPLIT[1]]
    assert f"has no {SPLIT[1]}" in user.refusal("all", f"{MODEL}:Q8_K_XL")
    assert downloads(hub) == []


def test_a_file_of_an_earlier_commit_stays_usable_offline(user, hub):
    earlier = user.locate("all", f"{MODEL}:Q8_0")
    hub.files["README.md"] = b"New"
    user.locate("all", f"{MODEL}:F16")
    assert user.locate("all", f"{MODEL}:Q8_0", HF_HUB_OFFLINE="1") == earlier
    assert "no whole copy" in user.refusal("all", f"{MODEL}:BF16", HF_HUB_OFFLINE="1")


def test_a_header_is_checked_before_the_download(moerun, user, hub, file_cases):
    content = (file_cases / "qwen3_moe-Q4_K_M/model.gguf").read_bytes()
    hub.files = {"a-Q4_K_M.gguf": content, "a-Q5_0.gguf": content.replace(b"qwen3moe", b"deepsea4")}

    def inspect(tag):
        command = [moerun, "inspect", f"{MODEL}:{tag}"]
        return subprocess.run(command, env=user.env, capture_output=True, text=True)

    assert 'general.architecture is "deepsea4"' in inspect("Q5_0").stderr
    assert not user.cache.exists()
    assert inspect("Q4_K_M").stdout.startswith(f"model     {MODEL}:Q4_K_M\nfamily    qwen3_moe\n")
