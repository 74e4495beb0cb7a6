"""The platform of this project's tests of vLLM, with a kernel for sampling in plain PyTorch."""

from typing import Any

import torch
from eager_cpu import EagerPlatform


def sample(
    logits: torch.Tensor,
    rows: torch.Tensor,
    temperatures: torch.Tensor,
    _seeds: torch.Tensor,
    _positions: torch.Tensor,
    applies_temperature: bool,
    *_: object,
) -> torch.Tensor:
    """The largest logit after Gumbel noise, of which a temperature of 0 adds none."""
    scale = temperatures[rows, None] if applies_temperature else temperatures[rows, None] > 0
    return (logits - scale * torch.empty_like(logits).exponential_().log()).argmax(-1)


class SamplingPlatform(EagerPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """The trainer's, so that rounding opens no gap between the two."""
        return [torch.float32]

    def is_sleep_mode_available(self) -> bool:
        """The engine takes the steps of a sleep, though its worker frees nothing."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm import _cpu_ops
        from vllm.config import CompilationMode

        # TRL passes no such arguments to a colocated engine.
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.cache_config.kv_cache_memory_bytes = 256 << 20
        super().check_and_update_config(vllm_config)
        _cpu_ops.gumbel_sample_cpu = sample
