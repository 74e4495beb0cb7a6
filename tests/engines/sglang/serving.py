"""A real server of two tensor-parallel workers, on the CPU, which starts with dummy weights."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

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
    *("--disable-overlap-schedule", "--max-total-tokens=1024", "--skip-server-warmup"),
    *("--tp-size=2", "--disable-custom-all-reduce", "--custom-weight-loader", LOADER),
    f"--admin-api-key={KEY}",
]


def call(path, body=None, method="POST"):
    return Sglang(URL, headers=HEADERS).request(path, Deadline(PATIENCE), body, method)


@contextmanager
def serving(config, folder):
    config.save_pretrained(folder)
    paths = [str(Path(__file__).parent / "no_kernels"), os.getenv("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "-1",
        # It would otherwise use the NCCL that comes with PyTorch.
        "SGLANG_NCCL_SO_PATH": str(folder / "absent.so"),
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    }
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={folder}", *FLAGS]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            deadline = Deadline(PATIENCE)
            while True:
                assert process.poll() is None, "SGLang did not start"
                with suppress(EngineError):
                    Sglang(URL, headers=HEADERS).request("/server_info", deadline, method="GET")
                    break
                time.sleep(0.5)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def drive(pause_mode="abort", unpack_experts=False, **options):
    engine = Sglang(
        URL, name="engine", headers=HEADERS, pause_mode=pause_mode, unpack_experts=unpack_experts
    )
    return Driver([engine], f"test-{uuid.uuid4().hex[:16]}", chunk_size="64KiB", **options)


def generate():
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    answer = call("/generate", {"input_ids": PROMPT, "sampling_params": sampling})
    return answer["output_ids"], answer["meta_info"]["weight_version"]
