"""Runs ctest and pytest side by side on a build, and ends with their total: run_tests.py BUILD."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree


def cases(report: Path) -> list[ElementTree.Element]:
    """The cases of a JUnit report. A runner that crashed leaves no report."""
    return list(ElementTree.parse(report).iter("testcase")) if report.exists() else []


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def with_verdict(counts: Counter[str], failed: bool) -> Counter[str]:
    """Makes sure that a run which failed outside any of its cases counts as a failure."""
    return counts | Counter(failed=int(failed))


def run_ctest(build: Path, reports: Path) -> Counter[str]:
    report = reports / "ctest.xml"
    flags = ["--output-on-failure", "--no-tests=error", "--output-junit", str(report)]
    status = subprocess.call(
        ["ctest", "--test-dir", build, *flags],
        env=os.environ | {"GTEST_OUTPUT": f"xml:{reports}/gtest/"},
    )
    counts: Counter[str] = Counter()
    for program in cases(report):
        inner = cases(reports / "gtest" / f"{program.get('name')}.xml") or [program]
        counts += with_verdict(Counter(map(outcome, inner)), outcome(program) == "failed")
    return with_verdict(counts, status != 0)


def run_pytest(build: Path, reports: Path) -> Counter[str]:
    report = reports / "pytest.xml"
    status = subprocess.call(
        [sys.executable, "-m", "pytest", f"--junitxml={report}"],
        env=os.environ | {"MOERUN_BINARY": str(build / "moerun")},
    )
    return with_verdict(Counter(map(outcome, cases(report))), status != 0)


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as reports, ThreadPoolExecutor(1) as pool:
        of_ctest = pool.submit(run_ctest, build, Path(reports))
        counts = run_pytest(build, Path(reports)) + of_ctest.result()
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
