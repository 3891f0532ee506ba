"""What someone who embeds an installed moerun does."""

import os
import shlex
import subprocess
from pathlib import Path

CFLAGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
CFLAGS += shlex.split(os.environ.get("CFLAGS", ""))


def run(
    *command: str | Path,
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    typed: str = "",
) -> str:
    """The command's standard output. `env` adds to the environment."""
    result = subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, input=typed, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def examples_in(prefix: Path) -> Path:
    return prefix / "share/doc/moerun/examples"


def build_with_cmake(prefix: Path, folder: Path) -> Path:
    """Builds the installed C examples in the folder."""
    source = examples_in(prefix) / "c"
    run("cmake", "-S", source, "-B", folder, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)
    return folder


def build_with_pkg_config(prefix: Path, folder: Path) -> Path:
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "moerun", env=search))
    for source in (examples_in(prefix) / "c").glob("*.c"):
        run("cc", *CFLAGS, source, *flags, f"-Wl,-rpath,{prefix}/lib", "-o", folder / source.stem)
    return folder
