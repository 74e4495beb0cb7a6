"""Runs `vllm serve` on loopback with the probe in its workers, for the benchmark and the GPU tests.

EXTRA_VLLM_FLAGS adds flags to every server, such as an attention backend.
"""

from __future__ import annotations

import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightsync import Error
from weightsync.integrations import Deadline
from weightsync.integrations.vllm import Vllm

START_SECONDS = 600
CALL_SECONDS = 90
_STOP_SECONDS = 3

GRAPHS = ['--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
"""CUDA graphs without the time that compiling takes."""
SHARED_GPU = [f"--kv-cache-memory-bytes={256 << 20}", "--gpu-memory-utilization=0.02"]
"""With the cache's size given, the fraction is only a check at start."""

_FLAGS = [
    *("--served-model-name=model", "--host=127.0.0.1", "--skip-tokenizer-init"),
    *("--max-model-len=256", "--max-num-seqs=4", "--worker-extension-cls=probe.Probe"),
]
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # vLLM would otherwise look for a route to a public address, and listen on that interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts that share only a network.
_NODE_VARIABLES = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
# Below those that the kernel hands out, since vLLM binds its port long after we have chosen it.
_ports = iter(random.sample(range(20000, 30000), 10000))


def dummy_start(backend: str = "weightsync") -> list[str]:
    return ["--load-format=dummy", f"--weight-transfer-config={json.dumps({'backend': backend})}"]


def _free_port() -> int:
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def _node_flags(rank: int, workers: int, master_port: int) -> list[str]:
    return [
        *(f"--tensor-parallel-size={workers}", f"--nnodes={workers}", f"--node-rank={rank}"),
        *("--master-addr=127.0.0.1", f"--master-port={master_port}"),
        *("--distributed-executor-backend=mp", "--disable-custom-all-reduce"),
        *(["--headless"] if rank else []),
    ]


class Server:
    """It starts in the background, so that several can start side by side; then call `wait`.

    Several `workers` are tensor-parallel, and share the one GPU.
    """

    def __init__(
        self, model: Path, log: Path, flags: Sequence[str], workers: int = 1, **variables: str
    ) -> None:
        port, master_port = _free_port(), _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.pids: list[int] = []
        """The workers', once it has started."""
        self._client = Vllm(self.url)
        self._processes: list[subprocess.Popen[bytes]] = []
        paths = filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)])
        variables = {**os.environ, **_VARIABLES, **variables, "PYTHONPATH": os.pathsep.join(paths)}
        flags = [str(model), f"--port={port}", *_FLAGS, *flags]
        flags += shlex.split(os.getenv("EXTRA_VLLM_FLAGS", ""))
        if workers == 1:
            self._launch(flags, variables)
            return
        for rank in range(workers):
            node = _NODE_VARIABLES | {"NCCL_HOSTID": f"node-{rank}"}
            self._launch(flags + _node_flags(rank, workers, master_port), variables | node)

    def _launch(self, flags: list[str], variables: dict[str, str]) -> None:
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *flags]
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # A group of its own lets `stop` reach workers that outlive their server.
            process = subprocess.Popen(command, env=variables, process_group=0, **streams)
        self._processes.append(process)

    def wait(self, seconds: float = START_SECONDS) -> None:
        end = time.monotonic() + seconds
        while not self._answers("/health", None, "GET"):
            has_ended = any(process.poll() is not None for process in self._processes)
            if has_ended or time.monotonic() > end:
                what = "ended as it started" if has_ended else f"did not start in {seconds} s"
                # A worker's error comes long before the end, which is the server's own traceback.
                errors = re.findall(r"\w+Error: .*", self.log.read_text(errors="replace"))
                cause = "\n".join(dict.fromkeys(errors)) or self.log_tail()
                raise RuntimeError(f"vLLM {what}; from {self.log}:\n{cause}")
            time.sleep(0.25)
        self.pids = [worker["pid"] for worker in self.probe("install")]

    def _answers(self, path: str, body: Any, method: str) -> bool:
        try:
            self._client.request(path, Deadline(10), body, method)
        except Error:
            return False
        return True

    def is_responsive(self) -> bool:
        return self._answers("/collective_rpc", {"method": "probe_counts"}, "POST")

    def log_tail(self, lines: int = 60) -> str:
        found = self.log.read_text(errors="replace").splitlines()
        return "\n".join([line for line in found if 'HTTP/1.1" 200' not in line][-lines:])

    def post(self, path: str, body: Any = None) -> Any:
        return self._client.request(path, Deadline(CALL_SECONDS), body)

    def get(self, path: str) -> Any:
        return self._client.request(path, Deadline(CALL_SECONDS), method="GET")

    def probe(self, name: str, *arguments: str) -> list[Any]:
        """Each worker's answer to a method of `probe.Probe`."""
        return self.post("/collective_rpc", {"method": f"probe_{name}", "args": arguments})[
            "results"
        ]

    def generate(self, prompt: list[int]) -> tuple[list[int], list[float]]:
        """The greedy tokens and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "temperature": 0}
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        choice = self.post("/v1/completions", body)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def stop(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            # The GPU's memory is free for the next server only once the workers have gone too.
            end = time.monotonic() + _STOP_SECONDS
            with suppress(ProcessLookupError):
                while time.monotonic() < end:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.poll()
                    time.sleep(0.05)
