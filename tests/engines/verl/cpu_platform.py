"""A platform plugin that lets verl train on a CPU: Gloo for NCCL, and no GPU memory to manage."""

import os

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
    setattr(torch.cpu, name, lambda: 0)
torch.cpu.empty_cache = lambda: None


def init_process_group(backend=None, original=dist.init_process_group, **options):
    """verl names a backend for the CPU and one for its device, which is the CPU again."""
    if backend == "cpu:gloo,cpu:gloo":
        from torch.distributed.fsdp import _init_utils

        backend = "gloo"
        if os.getenv("TRAINER_IS_MEGATRON"):
            import cpu_megatron

            cpu_megatron.install(CpuPlatform)
        # FSDP1 refuses to broadcast from the CPU, although Gloo can.
        _init_utils._check_module_states_for_sync_module_states = lambda _: None
    original(backend, **options)


dist.init_process_group = init_process_group
