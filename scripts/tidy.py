"""Runs clang-tidy on C++ and CUDA sources in parallel: tidy.py BUILD JOBS FILE..."""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLAIN_FLAGS = ["-std=c++20", "-Isrc", "-Itests"]


def cuda_toolkit(build: Path) -> Path | None:
    """The toolkit that CMake found, if any."""
    cache = (build / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(/.*)$", cache, re.MULTILINE)
    return Path(nvcc[1]).resolve().parent.parent if nvcc else None


def read_commands(build: Path) -> dict[Path, str]:
    """By source. Those that are compiled together have their group's."""
    commands: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        files = [entry["file"]]
        if Path(entry["file"]).parent.name == "Unity":
            files = re.findall(r'^#include "(.*)"', Path(entry["file"]).read_text(), re.MULTILINE)
        commands |= {Path(file).resolve(): entry["command"] for file in files}
    return commands


def flags(source: Path, command: str | None, toolkit: Path | None) -> list[str] | None:
    """How clang-tidy can parse a source, given the build's command for it. None if it cannot."""
    if source.suffix == ".cpp" and command:
        # clang cannot read GCC's precompiled headers.
        words = shlex.split(re.sub(r" -Winvalid-pch -include \S+| -o \S+ -c \S+$", "", command))
        return ["--", *words[1:]]
    if toolkit is None:
        return None
    if source.suffix == ".cpp":
        return ["--", *PLAIN_FLAGS]
    # clang does not know nvcc's flags. Its pass for the host parses and checks kernels too.
    kept = [word for word in shlex.split(command or "") if word.startswith(("-D", "-I"))]
    cuda = ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90", f"--cuda-path={toolkit}"]
    return ["--", *PLAIN_FLAGS, *cuda, *kept]


def main() -> int:
    build, jobs = Path(sys.argv[1]), int(sys.argv[2])
    commands = read_commands(build)
    toolkit = cuda_toolkit(build)

    def check(source: Path) -> str:
        arguments = flags(source, commands.get(source.resolve()), toolkit)
        if arguments is None:
            return "left out for want of CUDA"
        run = subprocess.run(
            ["clang-tidy-22", "--quiet", source, *arguments], capture_output=True, text=True
        )
        if run.returncode == 0:
            return "clean"
        print(f"{source}:\n{run.stdout}{run.stderr}", flush=True)
        return "with findings"

    sources = sorted(map(Path, sys.argv[3:]))
    print(f"clang-tidy: checking {len(sources)} files", flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(check, sources))
    print("clang-tidy:", ", ".join(f"{results.count(r)} {r}" for r in sorted(set(results))))
    return int("with findings" in results)


if __name__ == "__main__":
    sys.exit(main())
