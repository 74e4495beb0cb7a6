"""LoRA adapters that have come as updates, and that vLLM then loads as if from a path."""

from __future__ import annotations

from typing import Any

import torch
from vllm.lora.request import _TensorLoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name

from weightsync._consumer.update import Update
from weightsync._errors import MismatchError
from weightsync.integrations import _lora
from weightsync.integrations.vllm._core import LORA_SCHEME, adapter_in

_REMEDY = (
    "leave it out of target_modules, check --lora-target-modules and "
    "--enable-lora-embedding-modules, or send the model itself, which merges the adapter"
)


class Adapters:
    """Keeps each adapter's tensors, since vLLM may evict an adapter and then load it again."""

    def __init__(self, manager: Any) -> None:
        """`manager` is the model runner's `lora_manager`."""
        self._manager = manager
        self._slots = manager._adapter_manager
        self._tensors: dict[str, dict[str, Any]] = {}
        self._unused: set[str] = set()
        """The names that the last `keep_only` was not given."""
        self._approved: object = None
        """The last list of tensors that has passed."""
        self._load_any = manager._load_adapter
        manager._load_adapter = self._load

    def _load(self, request: Any) -> Any:
        name = adapter_in(request.lora_path)
        if name is not None and name in self._tensors:
            return self._build(request.lora_int_id, self._tensors[name])
        return self._load_any(request)

    def _build(self, number: int, tensors: dict[str, Any]) -> Any:
        # B has been scaled, so vLLM must come to a scaling of 1.
        rank = max(len(each) for name, each in tensors.items() if name.endswith(("A.weight", "A")))
        config = {"r": rank, "lora_alpha": rank, "target_modules": []}
        request = _TensorLoRARequest(
            LORA_SCHEME, number, LORA_SCHEME, _lora_tensors=tensors, _peft_config=config
        )
        return self._load_any(request)

    def _widths(self) -> dict[str, _lora.Widths]:
        """Of each layer that this worker can adapt, under every name that vLLM looks for."""
        found: dict[str, _lora.Widths] = {}
        for name, module in self._slots.modules.items():
            # The head's LoRA wraps the processor of its logits.
            is_head = name.rpartition(".")[2] == "lm_head"
            layer = self._slots.model.get_submodule(name) if is_head else module.base_layer
            for parts in ([name], self._slots.packed_modules.get(name, [name])):
                found |= dict(zip(parts, _lora.widths_of(layer, len(parts)), strict=False))
        return found

    def check(self, update: Update) -> None:
        if self._approved is not None and update._listing() is self._approved:
            update.find_unused([])
            return
        layers, widths = _lora.layers_of(update), self._widths()
        _lora.check_rank(layers, self._manager.lora_config.max_lora_rank)
        mapper = getattr(self._slots.model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()

        def find(layer: _lora.Layer) -> _lora.Widths | None:
            return widths.get(parse_fine_tuned_lora_name(layer.a.name, mapper)[0])

        _lora.check_layers(update, layers, find, _REMEDY)
        # A worker that raised in vLLM's own request would never answer in step again.
        dtype = self._manager.lora_config.lora_dtype
        zeros = {each.name: torch.zeros(each.shape, dtype=dtype) for each in update.tensors or ()}
        try:
            self._slots._create_merged_loras_inplace(self._build(1, zeros))
        except Exception as error:
            raise MismatchError(f"vLLM cannot load the adapter: {error}; {_REMEDY}") from error
        self._approved = update._listing()

    def forget_approval(self) -> None:
        self._approved = None

    def receive(self, update: Update, name: str) -> None:
        """vLLM goes on with the old adapter until it is asked to load this one."""
        self.check(update)
        tensors = _lora.read(update, self._manager.lora_config.lora_dtype)
        update.commit()
        self._tensors[name] = tensors

    def keep_only(self, paths: list[str]) -> list[str]:
        """Frees the adapters that two calls in a row leave out. Gives the names that remain.

        The server may have accepted a request just before it unloaded that request's adapter.
        """
        used = set(map(adapter_in, paths))
        unused = {name for name in self._tensors if name not in used}
        for name in unused & self._unused:
            del self._tensors[name]
        self._unused = unused - self._unused
        return list(self._tensors)

    def forget_slots(self) -> None:
        """They lie among the weights, so they are lost with them. vLLM fills them at need."""
        for number in self._slots.list_adapters():
            self._slots.deactivate_adapter(number)
