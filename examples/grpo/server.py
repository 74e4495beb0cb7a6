"""Runs `vllm serve` with weightsync's backend, on this host."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

FLAGS = [
    '--weight-transfer-config={"backend": "weightsync"}',
    # The first sync brings the weights.
    "--load-format=dummy",
    "--logprobs-mode=processed_logprobs",
    "--max-model-len=128",
    # The trainer needs the rest of the card.
    "--gpu-memory-utilization=0.3",
    "--host=127.0.0.1",
    # A line for each request would bury the trainer's own lines.
    "--disable-uvicorn-access-log",
]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serve(model: str) -> Iterator[str]:
    """Gives the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, f"--port={port}"]
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    with subprocess.Popen(command + FLAGS, env=variables, stdout=sys.stderr) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit("vLLM did not start")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
