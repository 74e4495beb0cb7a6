"""Lets PyPI's vLLM, which is built for CUDA, run without a GPU. A GPU needs none of this.

As a program it stands in for the command `vllm`:

    python examples/grpo/on_cpu.py serve MODEL --max-model-len 1024
"""

import atexit
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def name_platform() -> str:
    return "cpu_platform.SamplingPlatform"


def set_up() -> None:
    """For this process and those that it starts. Call it before vLLM is imported."""
    # vLLM finds platforms only by entry point.
    plugins = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, plugins, ignore_errors=True)
    package = Path(plugins, "on_cpu-0.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Name: on-cpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\nc = on_cpu:name_platform\n")
    paths = [plugins, str(HERE), str(HERE.parents[1] / "tests/engines/vllm")]
    sys.path += paths
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *paths])),
        TORCHDYNAMO_DISABLE="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_NO_USAGE_STATS="1",
        # vLLM would otherwise listen on the interface that leads to the internet.
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )


if __name__ == "__main__":
    set_up()
    runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
