"""Runs `vllm serve` on loopback, forked from one process that has imported vLLM."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress

import vllm.entrypoints.cli.main
import vllm.entrypoints.cli.serve

from small_llama import PROMPT
from weightsync.integrations import Deadline, Driver, EngineError
from weightsync.integrations.vllm import Vllm

PATIENCE = 900
# The second fills whole blocks of the cache, so that a stale prefix would show.
PROMPTS = ["The capital of France is", "one two three four five six seven eight nine " * 4]
FLAGS = [
    *("--served-model-name=model", "--host=127.0.0.1", "--dtype=float32", "--enforce-eager"),
    *("--max-model-len=128", "--max-num-seqs=2", "--block-size=32", "--enable-prefix-caching"),
    *("--kv-cache-memory-bytes=33554432", '--compilation-config={"custom_ops": ["none"]}'),
]
SYNCED = ["--load-format=dummy", '--weight-transfer-config={"backend": "weightsync"}']

# This process may have built models of its own, whose process group a fork would inherit.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


def main(arguments, variables):
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update({"VLLM_SERVER_DEV_MODE": "1"} | variables)
    sys.argv = ["vllm", "serve", *arguments]
    vllm.entrypoints.cli.main.main()


class Server(Vllm):
    def call(self, path, body=None, method="POST"):
        return self.request(path, Deadline(PATIENCE), body, method)

    def get(self, path):
        return self.call(path, method="GET")

    def generate(self, prompt, tokens=6):
        """The greedy tokens and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        answer = self.call("/v1/completions", body | {"temperature": 0, "logprobs": 0})
        logprobs = answer["choices"][0]["logprobs"]
        return logprobs["tokens"], logprobs["token_logprobs"]

    def answers(self):
        return [self.generate(prompt) for prompt in PROMPTS]


class Client:
    """As `engine_faults` needs it."""

    readiness = "/health_generate"

    def __init__(self, url):
        self.server = Server(url)
        self.url, self.key = url, None

    def drive(self, *endpoint, pause_mode="abort", relay=None, **options):
        engine = Vllm(self.server.url, pause_mode=pause_mode, relay=relay)
        return Driver([engine], *endpoint, **options)

    def generate(self):
        body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        answer = self.server.call("/v1/completions", body | {"return_token_ids": True})
        return answer["choices"][0]["token_ids"]

    def probe(self, path):
        self.server.get(path)

    def version(self):
        return self.server.get("/weight_info")["weight_version"]

    def name_version(self, version):
        self.server.call("/update_weight_version", {"new_version": version})

    def resume(self):
        self.server.call("/resume")


@contextmanager
def serve(model, *flags, port=0, **variables):
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(model), f"--port={port}", *FLAGS, *flags]
    process = _context.Process(target=main, args=(arguments, variables))
    process.start()
    server = Server(f"http://127.0.0.1:{port}")
    try:
        deadline = Deadline(PATIENCE)
        while True:
            assert process.is_alive(), "vLLM did not start"
            with suppress(EngineError):
                server.request("/health", deadline, method="GET")
                break
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        process.join(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
