"""The tensors of real models, with contents that depend on a version."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

Weights = dict[str, torch.Tensor]
HEAD_SIZE = 128
LARGEST_SHIFT = 1 << 20


@dataclass(frozen=True)
class Shape:
    title: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    width: int
    experts: int = 0
    vocabulary: int = 151936


SHAPES = {
    "dense": Shape("Qwen3-8B", 36, 4096, 32, 8, 12288),
    "moe": Shape("Qwen3-30B-A3B, 16 layers", 16, 2048, 32, 4, 768, 128),
    "moe-16": Shape("Qwen3-30B-A3B, 16 layers, experts of width 256", 16, 2048, 32, 4, 256, 128),
    "moe-48": Shape("Qwen3-30B-A3B, 48 layers, experts of width 256", 48, 2048, 32, 4, 256, 128),
    "tiny": Shape("A tiny model", 2, 256, 2, 1, 64, 4, 1000),
}


def _layer(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, queries, keys = shape.hidden, shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    yield "self_attn.q_proj", (queries, hidden)
    yield "self_attn.k_proj", (keys, hidden)
    yield "self_attn.v_proj", (keys, hidden)
    yield "self_attn.o_proj", (hidden, queries)
    yield "self_attn.q_norm", (HEAD_SIZE,)
    yield "self_attn.k_norm", (HEAD_SIZE,)
    if shape.experts:
        yield "mlp.gate", (shape.experts, hidden)
    for mlp in [f"mlp.experts.{number}" for number in range(shape.experts)] or ["mlp"]:
        yield f"{mlp}.gate_proj", (shape.width, hidden)
        yield f"{mlp}.up_proj", (shape.width, hidden)
        yield f"{mlp}.down_proj", (hidden, shape.width)
    yield "input_layernorm", (hidden,)
    yield "post_attention_layernorm", (hidden,)


def sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {"model.embed_tokens": (shape.vocabulary, shape.hidden)}
    for layer in range(shape.layers):
        found |= {f"model.layers.{layer}.{name}": size for name, size in _layer(shape)}
    found |= {"model.norm": (shape.hidden,), "lm_head": (shape.vocabulary, shape.hidden)}
    return {f"{name}.weight": size for name, size in found.items()}


@contextmanager
def expandable_segments() -> Iterator[None]:
    """What PyTorch allocates on a GPU meanwhile lies in expandable segments."""
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def allocate(shape: Shape, device: str, layout: str = "bfloat16") -> Weights:
    """`layout` is bfloat16 or float32. Two more are bfloat16 too: transposed has column-major
    matrices, and expandable lies in expandable segments."""
    dtype = torch.float32 if layout == "float32" else torch.bfloat16
    with expandable_segments() if layout == "expandable" else nullcontext():
        return {
            name: torch.zeros(size[::-1], dtype=dtype, device=device).t()
            if layout == "transposed"
            else torch.zeros(size, dtype=dtype, device=device)
            for name, size in sizes(shape).items()
        }


def give_back(weights: Weights) -> None:
    """Frees their memory and keeps the tensors, as FSDP's and Megatron's offloading does."""
    for tensor in weights.values():
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


def take_again(weights: Weights) -> None:
    """Their values are then undefined."""
    for tensor in weights.values():
        if tensor.untyped_storage().nbytes() == 0:
            tensor.untyped_storage().resize_(tensor.nbytes)


class Contents:
    """Each version of each tensor is another window of one random pool, alike in every process."""

    def __init__(self, shape: Shape, device: str) -> None:
        length = max(torch.Size(size).numel() for size in sizes(shape).values()) + LARGEST_SHIFT
        generator = torch.Generator(device).manual_seed(0)
        self._pool = torch.randn(length, generator=generator, device=device, dtype=torch.bfloat16)

    def _windows(self, weights: Weights, version: int) -> list[torch.Tensor]:
        return [
            self._pool.narrow(0, 8 * (version * 7919 + index) % LARGEST_SHIFT, each.numel()).view(
                each.shape
            )
            for index, each in enumerate(weights.values())
        ]

    def fill(self, weights: Weights, version: int) -> None:
        torch._foreach_copy_(list(weights.values()), self._windows(weights, version))

    def check(self, weights: Weights, version: int) -> None:
        for name, expected in zip(weights, self._windows(weights, version), strict=True):
            if not torch.equal(weights[name], expected):
                raise RuntimeError(f"{name} does not hold version {version}")
