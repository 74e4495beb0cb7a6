"""Sets up the process before vLLM is imported: no outside traffic, one thread, and our platform."""

import os
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "engine_doctor", "engine_faults", "engine_lora", "engine_staging", "tiny_checkpoints"
)

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # vLLM would otherwise look for a route to a public address, and listen on that interface.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    # The CPU is used even where there is a GPU.
    CUDA_VISIBLE_DEVICES="-1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    # A router of experts would otherwise be compiled, even in eager mode.
    TORCHDYNAMO_DISABLE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # With any value, data-parallel ranks may share a NUMA node.
    VLLM_CPU_SIM_MULTI_NUMA="0",
    VLLM_WORKER_MULTIPROC_METHOD="fork",
)

# vLLM finds platforms only by entry point.
_plugins = tempfile.TemporaryDirectory()
_metadata = Path(_plugins.name, "eager_cpu-0.dist-info")
_metadata.mkdir()
(_metadata / "METADATA").write_text("Name: eager-cpu\nVersion: 0\n")
(_metadata / "entry_points.txt").write_text("[vllm.platform_plugins]\neager = eager_entry:name\n")
Path(_plugins.name, "eager_entry.py").write_text("name = lambda: 'eager_cpu.EagerPlatform'\n")
_paths = [_plugins.name, str(Path(__file__).parent)]
sys.path += _paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *_paths]))


@pytest.fixture
def endpoint():
    return f"test-{uuid.uuid4().hex[:16]}"
