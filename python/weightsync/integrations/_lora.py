"""How an engine's worker checks and reads an update that is only a LoRA adapter.

It has an A and a B for each layer, named as in PEFT's files, and B includes the scaling.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from weightsync._consumer.update import TensorInfo, Update
from weightsync._errors import MismatchError
from weightsync._recorder import messages
from weightsync._tensors.values import Tensor

PREFIX = "base_model.model."
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


class Widths(NamedTuple):
    """Of a layer of the checkpoint, before any tensor parallelism. None if it is not known."""

    inputs: int | None
    outputs: int | None


class Layer(NamedTuple):
    """One layer's part of an adapter."""

    name: str
    a: TensorInfo
    b: TensorInfo

    @property
    def rank(self) -> int:
        return self.a.shape[0]


def check_base(has_base: bool) -> None:
    """Only for the transfer, since a driver checks an adapter before it sends the base."""
    if not has_base:
        raise MismatchError(
            "the engine has dummy, discarded or overwritten weights, so an adapter has nothing to "
            "build on; update it again, from a driver without engines_have_base, to send the base"
        )


def layers_of(update: Update) -> list[Layer]:
    tensors = update._listing()
    if not tensors or update.partial:
        raise MismatchError("an adapter comes whole and with its list; send sources.lora_adapter")
    found: dict[str, dict[str, TensorInfo]] = {}
    for tensor in tensors:
        match = _FACTOR.fullmatch(tensor.name)
        if tensor.name.endswith("_scale_inv"):
            raise MismatchError(f"an adapter cannot be FP8, but has {tensor.name}; narrow fp8")
        if match is None or len(tensor.shape) != 2:
            raise MismatchError(f"{tensor.name} is not a LoRA's matrix; send sources.lora_adapter")
        found.setdefault(match[1], {})[match[2] or match[3]] = tensor
    for name, pair in found.items():
        if len(pair) != 2 or pair["A"].shape[0] != pair["B"].shape[1]:
            raise MismatchError(f"the adapter does not have an A and a B of one rank for {name}")
    return [Layer(name, pair["A"], pair["B"]) for name, pair in found.items()]


def widths_of(layer: Any, parts: int) -> list[Widths]:
    """For each of the checkpoint's layers that an engine's has fused. Both engines' are alike."""
    if hasattr(layer, "org_vocab_size"):
        sizes = layer.org_vocab_size, layer.embedding_dim
        return [Widths(*sizes[:: -1 if type(layer).__name__ == "ParallelLMHead" else 1])]
    outputs = getattr(layer, "output_sizes", None) or [getattr(layer, "output_size", 0)]
    if hasattr(layer, "total_num_kv_heads"):
        # Its own sizes count the heads that several workers hold more than once.
        heads, size = layer.total_num_kv_heads, layer.head_size
        value_size = getattr(layer, "v_head_size", None) or size
        outputs = [layer.total_num_heads * size, heads * size, heads * value_size]
    outputs = [sum(outputs)] if parts == 1 else outputs if len(outputs) == parts else [0] * parts
    return [Widths(getattr(layer, "input_size", None), each or None) for each in outputs]


def check_layers(
    update: Update, layers: Sequence[Layer], find: Callable[[Layer], Widths | None], remedy: str
) -> None:
    """Engines pass over a layer that they lack, and pad or cut a matrix of another size.

    `find` gives None for a layer that this worker cannot adapt. Every rank must call this.
    """
    tensors = update._listing() or ()
    absent = set()
    for layer in layers:
        widths, sent = find(layer), (layer.a.shape[1], layer.b.shape[0])
        if widths is None:
            absent |= {layer.a.name, layer.b.name}
        elif any(own not in (None, size) for own, size in zip(widths, sent, strict=True)):
            raise MismatchError(
                f"the adapter's {layer.name} has {sent[0]} inputs and {sent[1]} outputs, but the "
                f"engine's has {widths.inputs} and {widths.outputs}; check that the trainer and "
                "the engine have the same configuration"
            )
    unused = update.find_unused(n for n, each in enumerate(tensors) if each.name in absent)
    unserved = {tensors[number].name for number in unused}
    if names := [layer.name for layer in layers if layer.a.name in unserved]:
        raise MismatchError(f"the engine applies no LoRA to {messages.some(names)}; {remedy}")


def check_rank(layers: Sequence[Layer], most: int) -> int:
    """Gives the highest."""
    rank = max(layer.rank for layer in layers)
    if rank > most:
        raise MismatchError(
            f"the adapter has rank {rank}, but the engine takes {most}; raise --max-lora-rank"
        )
    return rank


def read(update: Update, dtype: Any) -> dict[str, Tensor]:
    """Into host memory, where both engines keep their adapters."""
    return {
        name: tensor.to("cpu", dtype, copy=True).contiguous()
        for batch in update.batches(borrow=True)
        for name, tensor in batch
    }
