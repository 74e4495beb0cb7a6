"""Runs verl's Megatron engine on a CPU, with plain layers in place of Transformer Engine's."""

import runpy
from pathlib import Path

import torch
from mbridge.core import bridge, llm_bridge
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from verl.utils.megatron_utils import offload_megatron_model_to_cpu
from verl.workers.engine.megatron.transformer_impl import MegatronEngine


class Accelerator(str):
    """Tells the CPU that stands in for a GPU from the CPU that is offloaded to."""


def plain_layers(config, use_transformer_engine, vp_stage=None):
    return get_gpt_decoder_block_spec(config, False, vp_stage=vp_stage)


def checkpoint_names(self, name, original=bridge.Bridge._weight_name_mapping_mcore_to_hf):
    """Transformer Engine keeps these norms inside the layers that follow them."""
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    return original(self, name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"))


def attend(self, query, key, value, _mask, original=DotProductAttention.forward, **options):
    """verl's mask is in Transformer Engine's form. Padding comes last, so causal will do."""
    return original(self, query, key, value, None, **options)


def move(engine, device, model=True, original=MegatronEngine.to, **options):
    if isinstance(device, Accelerator):
        original(engine, device, model=model, **options)
    elif model:
        offload_megatron_model_to_cpu(engine.module)


def unpinned_empty(*shape, pin_memory=False, original=torch.empty, **options):
    return original(*shape, **options)


def install(platform):
    """For the calling thread, which is the one that trains."""
    without_cuda = runpy.run_path(str(Path(__file__).parents[1] / "megatron" / "without_cuda.py"))
    without_cuda["pretend_cuda"]().__enter__()
    torch.cuda.current_device = lambda: "cpu"
    torch.empty = unpinned_empty
    CudaRNGStatesTracker.add = lambda *_: None
    platform.device_name = Accelerator("cpu")
    DotProductAttention.forward = attend
    MegatronEngine.to = move
    llm_bridge.get_gpt_decoder_block_spec = plain_layers
    bridge.Bridge._weight_name_mapping_mcore_to_hf = checkpoint_names
