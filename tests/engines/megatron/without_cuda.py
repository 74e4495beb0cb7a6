"""Lets Megatron build, run and train its models on a CPU.

Megatron's local layers are plain PyTorch. Its requests for the CUDA device, its random state and
its pinned memory are answered with the CPU's. The one kernel that is replaced is the core of
DeepSeek's latent attention, which has no weights, and which only Transformer Engine has.
"""

from contextlib import nullcontext

import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class LatentAttentionCore(torch.nn.Module):
    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        """Each is [tokens, batch, heads, width]."""
        inputs = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        output = scaled_dot_product_attention(*inputs, is_causal=True, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0]
        if options.get("device") in ("cuda", 0):
            options["device"] = "cpu"
        result = function(*arguments, **options)
        # The optimisers tell dtypes apart by these names.
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def pretend_cuda():
    # Megatron uses these names of Transformer Engine's even where that is absent.
    moe_utils.te_general_gemm = None
    multi_latent_attention.TELinear = multi_latent_attention.QuantizedTensor = type("No", (), {})
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = lambda *_: None
    torch.cuda.synchronize = lambda *_: None
    CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    return CudaIsCpu()
