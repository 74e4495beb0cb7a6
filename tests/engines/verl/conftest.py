"""verl runs on a platform for the CPU, and its vLLM servers as they do in vLLM's tests."""

import os
import runpy
from pathlib import Path

import loopback

loopback.isolate()
# It owns the folder that vLLM finds the platform in.
_vllm = runpy.run_path(str(Path(__file__).parents[1] / "vllm" / "conftest.py"))
# Ray hands out GPUs by number, whether they exist or not, and nothing here uses one.
del os.environ["CUDA_VISIBLE_DEVICES"]
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Ray then names its node 127.0.0.1.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    # It would otherwise start a process for each CPU that it is told of.
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    VERL_USE_EXTERNAL_MODULES="cpu_platform",
    VERL_PLATFORM="cpu",
    # verl lists its FSDP engine only under the names of accelerators.
    VERL_ENGINE_DEVICE="cuda",
    # At INFO, verl's trainer passes its logger an argument that does not exist.
    VERL_LOGGING_LEVEL="WARN",
    # verl builds models on the meta device, for which transformers fails to choose kernels.
    USE_HUB_KERNELS="NO",
    PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]]),
)
