"""A real server of two tensor-parallel workers, on the CPU, which starts with dummy weights."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from small_llama import PROMPT
from weightsync.integrations import Deadline, Driver, EngineError
from weightsync.integrations.sglang import Sglang

PATIENCE = 900
LOADER = "weightsync.integrations.sglang.load"
# The network namespace is ours, so any port is free.
URL = "http://127.0.0.1:30000"
KEY = "for-tests"
HEADERS = {"Authorization": f"Bearer {KEY}"}
FLAGS = [
    *("--device=cpu", "--dtype=float32", "--load-format=dummy", "--skip-tokenizer-init"),
    *("--attention-backend=torch_native", "--sampling-backend=pytorch", "--grammar-backend=none"),
    *("--disable-overlap-schedule", "--max-total-tokens=1024"),
    *("--tp-size=2", "--disable-custom-all-reduce", "--custom-weight-loader", LOADER),
    f"--admin-api-key={KEY}",
]


class Client:
    readiness = "/ready"

    def __init__(self, url=URL):
        self.url, self.key = url, KEY

    def call(self, path, body=None, method="POST"):
        return Sglang(self.url, headers=HEADERS).request(path, Deadline(PATIENCE), body, method)

    def drive(self, *endpoint, pause_mode="abort", unpack_experts=False, relay=None, **options):
        choices = {"pause_mode": pause_mode, "unpack_experts": unpack_experts, "relay": relay}
        engine = Sglang(self.url, name="engine", headers=HEADERS, **choices)
        return Driver([engine], *endpoint, **{"chunk_size": "64KiB"} | options)

    def answer(self):
        """The greedy tokens, and the version that comes with them."""
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        answer = self.call("/generate", {"input_ids": PROMPT, "sampling_params": sampling})
        return answer["output_ids"], answer["meta_info"]["weight_version"]

    def generate(self):
        return self.answer()[0]

    def probe(self, path):
        self.call(path, method="GET")

    def version(self):
        return self.call("/model_info", method="GET")["weight_version"]

    def name_version(self, version):
        self.call("/update_weight_version", {"new_version": version})

    def resume(self):
        self.call("/continue_generation", {})


@contextmanager
def serving(config, folder, *flags, port=30000, launcher=("-m", "sglang.launch_server")):
    client = Client(f"http://127.0.0.1:{port}")
    config.save_pretrained(folder)
    command = [sys.executable, *launcher, f"--model-path={folder}"]
    command.append(f"--port={port}")
    with subprocess.Popen([*command, *FLAGS, *flags], start_new_session=True) as process:
        try:
            deadline = Deadline(PATIENCE)
            while True:
                assert process.poll() is None, "SGLang did not start"
                with suppress(EngineError):
                    Sglang(client.url, headers=HEADERS).request(
                        "/server_info", deadline, method="GET"
                    )
                    break
                time.sleep(0.5)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
