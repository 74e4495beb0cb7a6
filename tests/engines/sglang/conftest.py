"""Sets up the process, and so its servers, before SGLang is imported: a CPU, and no network."""

import os
import sys
import uuid
from pathlib import Path

import pytest

import loopback

loopback.isolate()
pytest.register_assert_rewrite(
    "engine_doctor", "engine_faults", "engine_lora", "engine_staging", "tiny_checkpoints"
)

_kernels = str(Path(__file__).parent / "no_kernels")
sys.path.insert(0, _kernels)
os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [_kernels, os.getenv("PYTHONPATH")])),
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    CUDA_VISIBLE_DEVICES="-1",
    # It would otherwise use the NCCL that comes with PyTorch.
    SGLANG_NCCL_SO_PATH=f"{_kernels}/absent.so",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",
)


@pytest.fixture
def endpoint():
    return f"test-{uuid.uuid4().hex[:16]}"
