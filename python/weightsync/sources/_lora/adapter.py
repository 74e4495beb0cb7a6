"""The source of a LoRA alone, for an engine that already has the weights under it."""

from __future__ import annotations

import sys
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any

from weightsync._errors import InvalidError, UnsupportedError
from weightsync._tensors.shards import Rows, Shard, ShardMapping
from weightsync._tensors.values import Tensor
from weightsync.layouts._layout import _matcher
from weightsync.sources._checkpoint import Checkpoint, current
from weightsync.sources._entries import Entry, Lora

_MERGE = "send the model itself, which merges it"
# The others, such as PiSSA, move a part of the weights into the adapter.
_INITS_THAT_KEEP_WEIGHTS = ("true", "false", "gaussian", "eva", "orthogonal", "nora")
_SUFFIXES = {
    "linear": ("lora_A.weight", "lora_B.weight"),
    "embedding": ("lora_embedding_A", "lora_embedding_B"),
}


def _refusal(what: str, remedy: str = _MERGE) -> UnsupportedError:
    return UnsupportedError(f"{what}, so the adapter cannot be sent alone; {remedy}")


def _check_config(adapter: str, config: Any) -> None:
    init = config.init_lora_weights
    if str(init).lower() not in _INITS_THAT_KEEP_WEIGHTS:
        raise _refusal(f"init_lora_weights={init!r} of {adapter!r} has changed the weights")
    for option in ("modules_to_save", "layer_replication"):
        if getattr(config, option, None):
            raise _refusal(f"the adapter {adapter!r} has {option}")
    if config.bias != "none":
        raise _refusal(f"the adapter {adapter!r} trains biases, with bias={config.bias!r}")


def _lora_of(checkpoint: Checkpoint, row: int) -> Lora:
    name, _, _, (lora, *others) = checkpoint.entries[row]
    if others:
        raise _refusal(f"{name!r} has several active adapters")
    if lora.is_dora:
        raise _refusal(f"{name!r} has a DoRA, which also scales the weight")
    if lora.form == "bias":
        raise _refusal(f"{name!r} has a lora_bias")
    if lora.form == "experts" or row in checkpoint.pieces or not name.endswith(".weight"):
        raise _refusal(f"{name!r} has a LoRA, but is not the weight of one layer of the checkpoint")
    return lora


def _factors(checkpoint: Checkpoint, values: list[Any]) -> list[tuple[Entry, float]]:
    """The checkpoint's `factors` as PEFT's files name them, and what to multiply each by."""
    if checkpoint.tree.has_merged_lora:
        raise _refusal("the LoRA is merged into the weights", "call unmerge_adapter() first")
    if checkpoint.ignored_loras:
        raise InvalidError(
            f"ignore= matches {checkpoint.ignored_loras[0]!r}, whose LoRA the engine would then "
            "lack; narrow it to the tensors that the engine does without"
        )
    found, adapters = [], set()
    for row, entry in enumerate(checkpoint.entries):
        if entry.loras:
            lora = _lora_of(checkpoint, row)
            adapters.add(lora.adapter)
            stem = f"base_model.model.{entry.name.removesuffix('weight')}"
            parts = zip(lora.factors, _SUFFIXES[lora.form], (1.0, lora.scaling), strict=True)
            found += [(each._replace(name=stem + end), by) for each, end, by in parts]
    if not found:
        raise InvalidError("the model has no active LoRA of PEFT's, so there is no adapter to send")
    for adapter in sorted(adapters & checkpoint.tree.peft_configs.keys()):
        _check_config(adapter, checkpoint.tree.peft_configs[adapter])
    for entry in checkpoint.entries:
        if entry.flat.is_trained if entry.flat else values[entry.position].requires_grad:
            remedy = f"leave it out with ignore= if the engine does without it, or {_MERGE}"
            raise _refusal(f"{entry.name!r} is trained too", remedy)
    return found


class AdapterSource(ShardMapping):
    """Each B has been multiplied by its scaling, so the tensors need no configuration."""

    _is_part_of_model = True

    def __init__(self, model: Any, name: str, ignore: tuple[str, ...]) -> None:
        self.name = name
        """What requests to an engine call the adapter."""
        self._model = model
        self._ignore = ignore
        self._scaled: dict[int, Tensor] = {}
        """By row. They keep their addresses, so that a producer keeps its plan."""
        self._checked_patterns: tuple[Checkpoint, dict[str, str]] | None = None

    def _check_producer(self, setting: Callable[[str], str], is_publish: bool = True) -> None:
        """One producer sends the adapter and its base, so a pattern may match either."""
        super()._check_producer(setting, is_publish)
        texts = {"fp8": setting("fp8"), "keep_dtype": setting("keep_dtype")}
        if not is_publish or not any(texts.values()):
            return
        checkpoint, _ = current(self._model, self._ignore)
        if self._checked_patterns == (checkpoint, texts):
            return
        names = [*checkpoint.rows_by_name, *self]
        for key, text in texts.items():
            for pattern in filter(None, map(str.strip, text.split(","))):
                if not any(map(_matcher([pattern]), names)):
                    raise InvalidError(
                        f'the {key} pattern "{pattern}" matches no tensor of this rank\'s adapter '
                        "or of its base; correct or remove it"
                    )
        self._checked_patterns = checkpoint, texts

    def _scale(self, row: int, tensor: Tensor, scaling: float) -> Tensor:
        torch = sys.modules["torch"]
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        out = self._scaled.get(row)
        if out is None or (out.shape, out.dtype, out.device) != (
            tensor.shape,
            dtype,
            tensor.device,
        ):
            # A tensor that was made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                out = self._scaled[row] = tensor.new_empty(tensor.shape, dtype=dtype)
        return torch.mul(tensor.to(dtype), scaling, out=out)

    def _rows(self) -> Rows:
        checkpoint, values = current(self._model, self._ignore)
        factors = _factors(checkpoint, values)
        held, rows = checkpoint.factor_memory.rows(values), Rows([], [], [])
        for number, (entry, scaling) in enumerate(factors):
            for view, start in checkpoint.factor_memory.boxes(held, number):
                row = len(rows.names)
                rows.names.append(entry.name)
                rows.tensors.append(view if scaling == 1 else self._scale(row, view, scaling))
                rows.regions.append((entry.shape(values), start))
        return rows

    def _current_rows(self, writable: bool) -> Rows:
        if writable:
            raise InvalidError("a source is only for sending; apply the update to the model itself")
        return self._rows()

    def _as_dict(self) -> dict[str, Any]:
        shards: dict[str, list[Shard]] = {}
        for name, tensor, region in zip(*self._rows(), strict=True):
            shards.setdefault(name, []).append(Shard(tensor, *region))
        return {name: Checkpoint.value_of(each) for name, each in shards.items()}

    def items(self) -> ItemsView[str, Any]:
        return self._as_dict().items()

    def values(self) -> ValuesView[Any]:
        return self._as_dict().values()

    def __getitem__(self, name: str) -> Any:
        return self._as_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry, _ in _factors(*current(self._model, self._ignore)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<weightsync source of the LoRA adapter {self.name!r}>"
