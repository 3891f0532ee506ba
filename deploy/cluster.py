#!/usr/bin/env python3
"""Starts replicas of each model, and the router smg in front of them, all on loopback.

Flags after `--` go to every `moerun serve`. Ctrl-C or SIGTERM stops them all.
"""

import argparse
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

HOST = "127.0.0.1"
ROUTER_SECONDS = 60  # For it to find the replicas.

# kubernetes/router.yaml has the same.
ROUTER_FLAGS = [
    "--policy=cache_aware",
    "--disable-tokenizer-autoload",
    "--disable-load-monitoring",
    "--history-backend=none",
    "--health-check-interval-secs=2",
    "--health-failure-threshold=2",
    "--worker-startup-check-interval=1",
    "--cb-timeout-duration-secs=5",  # Until a replica that failed is tried again.
    "--max-buffered-request-bytes=33554432",  # A larger request is not retried.
    "--log-level=error",
]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    words = sys.argv[1:]
    own_count = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--port", type=int, default=8080, help="the router's; 0 picks a free one")
    parser.add_argument(
        "--device", action="append", help="a replica of each model on it (default: auto, twice)"
    )
    parser.add_argument("--moerun", default="moerun", help="the program")
    parser.add_argument("--smg", default="smg", help="the router, from `pip install smg`")
    options = parser.parse_args(words[:own_count])
    for program in (options.moerun, options.smg):
        if not shutil.which(program):
            parser.error(f"there is no program {program}: see --moerun and --smg")
    serve_flags = words[own_count + 1 :]
    if "MOERUN_API_KEY" in os.environ or any(flag.startswith("--api-key") for flag in serve_flags):
        parser.error("these replicas take no key. Put a proxy that checks one before the router")
    return options, serve_flags


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server((HOST, wanted)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {wanted}: {error}")


def get(port: int, path: str) -> Any:
    """The JSON of a good answer, or else None."""
    connection = http.client.HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def start(stack: ExitStack, command: list[str], output: int) -> subprocess.Popen[str]:
    """In a session of its own, so that Ctrl-C does not cut off what it is answering."""
    process = subprocess.Popen(command, stdout=output, text=True, start_new_session=True)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def wait_for(process: subprocess.Popen[str], is_ready: Callable[[], object]) -> None:
    while not is_ready():
        if process.poll() is not None:
            sys.exit(f"a process ended with status {process.returncode}: {process.args!r}")
        time.sleep(0.1)


def start_replica(stack: ExitStack, command: list[str]) -> int:
    """Returns its port once it has loaded, so that the next one sees what memory is left."""
    replica = start(stack, [*command, "--host", HOST, "--port", "0"], subprocess.PIPE)
    assert replica.stdout
    line = replica.stdout.readline()
    if not line:
        sys.exit(replica.wait())
    port = int(line.rpartition(":")[2])
    wait_for(replica, lambda: get(port, "/health"))
    name = get(port, "/v1/models")["data"][0]["id"]
    print(f"replica of {name}: process {replica.pid} on http://{HOST}:{port}", flush=True)
    return port


def start_router(
    stack: ExitStack, smg: str, port: int, replicas: list[int]
) -> subprocess.Popen[str]:
    command = [smg, "launch", *ROUTER_FLAGS, f"--host={HOST}", f"--port={port}"]
    command += [f"--prometheus-host={HOST}", f"--prometheus-port={free_port()}", "--worker-urls"]
    command += [f"http://{HOST}:{replica}" for replica in replicas]
    router = start(stack, command, sys.stderr.fileno())
    deadline = time.monotonic() + ROUTER_SECONDS

    def has_all() -> bool:
        if time.monotonic() > deadline:
            sys.exit(f"the router did not find the replicas within {ROUTER_SECONDS} s")
        workers = (get(port, "/workers") or {}).get("workers", [])
        return sum(worker["is_healthy"] for worker in workers) == len(replicas)

    wait_for(router, has_all)
    return router


def main() -> int:
    options, serve_flags = parse_arguments()
    free_port(options.port)  # Before any model loads.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        replicas = [
            start_replica(stack, [options.moerun, "serve", model, "--device", device, *serve_flags])
            for model in options.models
            for device in options.device or ["auto", "auto"]
        ]
        port = free_port(options.port)
        router = start_router(stack, options.smg, port, replicas)
        print(f"listening on http://{HOST}:{port}", flush=True)
        return router.wait()


if __name__ == "__main__":
    sys.exit(main())
