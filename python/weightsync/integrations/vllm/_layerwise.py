"""What vLLM's layerwise reload shows to a model's loader, for a dry run."""

from __future__ import annotations

from dataclasses import replace
from functools import wraps
from typing import Any

from vllm.model_executor.model_loader.reload import layerwise, meta

from weightsync._recorder import messages
from weightsync._recorder.recording import Recording
from weightsync._recorder.strides import storage_of


class LayersWithoutData:
    """Gives the model tensors without data, in the checkpoint's layout and with ties kept."""

    def __init__(self, model: Any) -> None:
        self._made: dict[int, Any] = {}
        self._loaded: set[int] = set()
        for layer in model.modules():
            info = layerwise.get_layerwise_info(layer)
            metadata = [
                {name: self._make(layer, name, each) for name, each in kind.items()}
                for kind in info.restore_metadata
            ]
            meta.restore_layer_on_meta(layer, replace(info, restore_metadata=tuple(metadata)))
        for tensor in self._made.values():
            tensor.weight_loader = self._watched(tensor)

    def _make(self, layer: Any, name: str, recorded: Any) -> Any:
        live = getattr(layer, name, None)
        return self._made.setdefault(
            id(recorded if live is None else live), meta.to_meta_tensor(recorded)
        )

    def _watched(self, tensor: Any) -> Any:
        loader = layerwise._get_original_loader(tensor)

        @wraps(loader)
        def load(*arguments: Any, **keywords: Any) -> Any:
            self._loaded.add(storage_of(tensor))
            return loader(*arguments, **keywords)

        return load

    def refusal(self, recording: Recording) -> str:
        """The reload keeps only what passes through a weight's `weight_loader`."""
        bypassed = set(map(storage_of, self._made.values())) - self._loaded
        names = [weight.name for weight, view in recording.layouts if view.storage in bypassed]
        if not names:
            return ""
        return (
            f"vLLM reloads this model layer by layer, which would lose what its loader writes to "
            f"{messages.some(names)}; start it without LoRA, offloading, online quantisation and "
            "VLLM_RELOAD_MODE=layerwise"
        )
