"""What TRL and accelerate have only on a GPU. vLLM's kernels are in `eager_kernels`."""

from functools import partialmethod
from itertools import pairwise
from types import SimpleNamespace

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from trl.trainer import async_grpo_trainer
from vllm import LLM
from vllm.v1.worker.cpu_worker import CPUWorker


def attend(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's causal `flash_attn_varlen_func`, whose mask ends at the last key."""
    outputs = []
    for asked, seen in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        parts = query[slice(*asked)], key[slice(*seen)], value[slice(*seen)]
        rows, columns = len(parts[0]), len(parts[1])
        visible = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        heads = (part.transpose(0, 1) for part in parts)
        output = scaled_dot_product_attention(*heads, visible, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def discard_weights(worker, level):
    for parameter in worker.model_runner.get_model().parameters():
        parameter.data.uniform_()


def install():
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend)
    # It asks CUDA for the name of the card, for a metric.
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    CPUWorker.sleep = discard_weights
    # TRL leaves a colocated engine to choose bfloat16, whose rounding would hide a stale tensor.
    LLM.__init__ = partialmethod(LLM.__init__, dtype="float32")


def allow_fsdp():
    """accelerate shards only on accelerators, though PyTorch can on the CPU."""
    make_state, shard = AcceleratorState.__init__, fsdp.fully_shard

    def make_sharding_state(state, *args, fsdp_plugin=None, **kwargs):
        make_state(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    def shard_on_cpu(module, **options):
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        return shard(module, **(options | {"mesh": mesh}))

    AcceleratorState.__init__, fsdp.fully_shard = make_sharding_state, shard_on_cpu
