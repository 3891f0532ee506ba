"""The fixtures that every suite shares."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure(config: pytest.Config) -> None:
    """Keeps every program that a test starts away from the user's own tuning file."""
    folder = tempfile.TemporaryDirectory(prefix="moerun-config-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name


@pytest.fixture(scope="session")
def moerun() -> Path:
    """The program under test."""
    program = Path(os.environ.get("MOERUN_BINARY") or ROOT / "build/moerun").resolve()
    if not program.is_file():
        pytest.fail(f"{program} is missing: run `make build`, or set MOERUN_BINARY", pytrace=False)
    return program


@pytest.fixture(scope="session")
def test_data() -> Path:
    """Real tokenizers and chat templates, which are not ours to ship."""
    folder = os.environ.get("MOERUN_TEST_DATA")
    if not folder:
        pytest.skip("set MOERUN_TEST_DATA to a folder that holds tokenizers/ and templates/")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def file_cases(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The oracle's cases in GGUF and in makers' quantized formats."""
    folder = tmp_path_factory.mktemp("file-cases")
    shutil.unpack_archive(ROOT / "tests/oracle/files/cases.tar.xz", folder)
    return folder


@pytest.fixture(scope="session")
def family_cases(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The oracle's cases of the families that its folder `cases` lacks."""
    folder = tmp_path_factory.mktemp("family-cases")
    shutil.unpack_archive(ROOT / "tests/oracle/families.tar.xz", folder)
    return folder


@pytest.fixture(scope="session")
def gpu(moerun: Path) -> None:
    """Skips the test unless the program can use a CUDA device."""
    config = ROOT / "configs/smollm2-135m-instruct.json"
    probe = subprocess.run(
        [moerun, "inspect", "--synthetic", config, "--device", "cuda"],
        capture_output=True,
        text=True,
    )
    if probe.returncode != 0:
        pytest.skip(f"needs a CUDA device: {probe.stderr.strip()}")
