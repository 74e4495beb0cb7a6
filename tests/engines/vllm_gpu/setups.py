"""The small models of these tests, and the ways in which servers run them."""

from dataclasses import dataclass, replace

import torch
from models import Shape, sizes
from qwen import write_config
from safetensors.torch import save_file
from servers import GRAPHS

from formula import quantized

# The vocabulary needs padding, and every side splits between two workers in whole FP8 blocks.
DENSE = Shape("dense", layers=2, hidden=512, heads=4, kv_heads=2, width=1024, vocabulary=1000)
MOE = replace(DENSE, title="moe", width=256, experts=8)
COLD_SEED, OTHER_SEED = 1, 2


@dataclass(frozen=True)
class Setup:
    shape: Shape = DENSE
    flags: tuple = tuple(GRAPHS)
    workers: int = 1
    is_tied: bool = False
    is_block_fp8: bool = False
    cold: str = ""
    """Another setup whose cold load serves for this one, which saves a server."""

    def weights(self, seed, device="cuda"):
        """Every tensor differs between seeds, norms too, so that a stale one shows."""
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, size in sizes(self.shape).items():
            noise = torch.randn(size, generator=generator)
            values = 1 + 0.2 * noise if "norm" in name else 0.05 * noise
            weights[name] = values.to(device, torch.bfloat16)
        if self.is_tied:
            del weights["lm_head.weight"]
        return weights

    def write_config(self, folder):
        extra = {"tie_word_embeddings": self.is_tied}
        if self.is_block_fp8:
            routers = [f"model.layers.{layer}.mlp.gate" for layer in range(self.shape.layers)]
            extra["quantization_config"] = {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["lm_head", *(routers if self.shape.experts else [])],
            }
        write_config(folder, self.shape, **extra)

    def write_checkpoint(self, folder):
        self.write_config(folder)
        weights = self.weights(COLD_SEED, "cpu")
        if self.is_block_fp8:
            weights = quantized(weights, lambda name: name.endswith("_proj.weight"))
        tensors = {name: each.contiguous() for name, each in weights.items()}
        save_file(tensors, folder / "model.safetensors")


SETUPS = {
    "dense": Setup(),
    "untouched": Setup(cold="dense"),
    "sleeping": Setup(flags=(*GRAPHS, "--enable-sleep-mode"), cold="dense"),
    "compiled": Setup(flags=()),
    "tied": Setup(is_tied=True),
    "pair": Setup(workers=2),
    "moe": Setup(MOE),
    "block_fp8": Setup(is_block_fp8=True),
    "block_fp8_moe": Setup(MOE, is_block_fp8=True),
    "fp8_cache": Setup(flags=(*GRAPHS, "--kv-cache-dtype=fp8"), is_block_fp8=True),
    "online_fp8": Setup(flags=(*GRAPHS, "--quantization=fp8")),
    "lora": Setup(flags=(*GRAPHS, "--enable-lora")),
}
