"""The unit and the manifests, before their own checkers. Nothing here starts a container."""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import yaml
from smg.router_args import RouterArgs

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def arguments_in(manifest):
    workload = next(yaml.safe_load_all((DEPLOY / "kubernetes" / manifest).read_text()))
    return workload["spec"]["template"]["spec"]["containers"][0]["args"]


def test_systemd_accepts_the_unit(moerun, tmp_path):
    unit = tmp_path / "moerun.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/usr/bin/moerun", str(moerun)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_manifests_fit_the_schemas_of_kubernetes():
    program = Path(sys.executable).with_name("kubernetes-validate")
    subprocess.run([program, "--strict", *DEPLOY.glob("kubernetes/*.yaml")], check=True)


def test_the_router_has_the_flags_that_are_tested():
    tested = runpy.run_path(DEPLOY / "cluster.py")["ROUTER_FLAGS"]
    flags = arguments_in("router.yaml")
    assert flags[: len(tested)] == tested
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    assert parser.parse_args(flags).service_discovery


def test_a_replica_has_flags_that_moerun_takes(moerun):
    """With --help, all values are read and nothing starts."""
    command = [moerun, *arguments_in("replicas.yaml"), "--help"]
    known = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"{flag.partition('=')[0]} " in known for flag in command[3:-1])
