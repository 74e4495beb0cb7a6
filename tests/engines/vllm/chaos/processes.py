"""The job's layout, and processes that are killed and started again."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

TRAINER = "tcp://127.0.0.1:7000"
RELAYS = {"site": "tcp://127.0.0.1:7001", "rack": "tcp://127.0.0.1:7002"}
UPSTREAMS = {"site": TRAINER, "rack": RELAYS["site"]}
PORTS = {"near": 8000, "far": 8001, "farthest": 8002}
RELAY_OF = {"far": RELAYS["site"], "farthest": RELAYS["rack"]}
BEHIND = {"site": ["far", "farthest"], "rack": ["farthest"]}
FROM_CHECKPOINT = "far"
"""It answers as soon as it has started. The others start with dummy weights."""

context = multiprocessing.get_context("forkserver")
_MODELS = ["transformers.models.llama.modeling_llama", "vllm.model_executor.models.llama"]
context.set_forkserver_preload(["serving", "chaos.trainer", *_MODELS])


def url_of(engine):
    return f"http://127.0.0.1:{PORTS[engine]}"


def run_engine(name, model):
    import serving
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # vLLM would otherwise start a process to look at the class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    flags = [*serving.FLAGS, *serving.SYNCED, "--skip-tokenizer-init", "--enable-scale-out"]
    flags += [f"--port={PORTS[name]}", "--disable-uvicorn-access-log"]
    if name == FROM_CHECKPOINT:
        flags.append("--load-format=auto")
    if name not in RELAY_OF:
        flags.append(f"--tensor-parallel-size={os.getenv('TEST_WORKERS', '1')}")
    serving.main([str(model), *flags], {})


def run_relay(name):
    flags = ["--from", UPSTREAMS[name], "--endpoint", RELAYS[name], "--name", name]
    flags += ["--security", "none", "--chunk-size", "16KiB"]
    flags += ["--transport", "tcp"] if name == "site" else ["--from-transport", "tcp"]
    subprocess.run([sys.executable, "-m", "weightsync", "relay", *flags], check=True)


def _run_in_group(log, target, arguments):
    def die_with_supervisor():
        multiprocessing.parent_process().join()
        os.killpg(0, signal.SIGKILL)

    os.setpgrp()
    threading.Thread(target=die_with_supervisor, daemon=True).start()
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    target(*arguments)


class Supervised:
    """A process and all that it starts."""

    def __init__(self, log, target, *arguments):
        self._log = log
        self._arguments = log, target, arguments
        self._process = self._restart = None

    def start(self):
        process = context.Process(target=_run_in_group, args=self._arguments)
        process.start()
        self._process = process

    def start_after(self, seconds):
        self._restart = threading.Timer(seconds, self.start)
        self._restart.start()

    def await_start(self):
        if self._restart:
            self._restart.join()

    def check(self):
        if process := self._process:
            assert process.is_alive(), f"a process has ended by itself; see {self._log}"

    def kill(self):
        self.await_start()
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # One that has only just been forked has no group yet.
            process.kill()
            process.join()
