"""How a model of SGLang is recorded and reloaded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.model_loader import loader

from weightsync._errors import MismatchError, UnsupportedError
from weightsync._recorder import messages
from weightsync._recorder.coverage import Need
from weightsync._recorder.dry_run import Tensors, writing_nothing
from weightsync._recorder.model_state import Weight
from weightsync._recorder.recorder import Recorder
from weightsync._recorder.recording import Recording
from weightsync.integrations import _models
from weightsync.layouts._layout import _matcher

_PACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
# SGLang makes these from its configuration if a checkpoint lacks them.
_IS_OPTIONAL = _matcher("*g_idx,*g_idx_sort_indices,[kv]_scale")
_WHOLE = "send every tensor, without partial"


def _unpacked(tensors: Tensors) -> Tensors:
    for name, tensor in tensors:
        if not (packed := _PACKED_EXPERTS.fullmatch(name)):
            yield name, tensor
            continue
        prefix, kind, suffix = packed.groups("")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        if tensor.ndim != 3 or tensor.shape[1] % len(parts):
            raise MismatchError(f"{name} {list(tensor.shape)} cannot be cut into experts")
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.{number}.{part}.weight{suffix}", matrix


def _may_repack(module: Any, method: Any) -> bool:
    """Whether its processing after a load may change what the loader wrote."""
    if torch.version.hip or getattr(module, "use_intel_amx_backend", False):
        return True
    if type(method) is unquant.UnquantizedFusedMoEMethod:
        backend = method.get_moe_runner_backend(module)
        return method.w13_swiglu_interleaved or not (backend is None or backend.is_triton())
    return type(method) not in (unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod)


def restore_cache_scales(model: Any) -> None:
    """To their defaults, since a dummy start makes them random, and a release discards them."""
    for layer, method in loader._modules_with_quant_method(model):
        if isinstance(method, BaseKVCacheMethod):
            layer.k_scale.data.fill_(-1)
            layer.v_scale.data.fill_(-1)
            method.process_weights_after_loading(layer)


class SglangRecorder(Recorder):
    """Use it within the model runner's `weight_scope`."""

    is_from_checkpoint = True
    """Whether the weights that no update writes are a checkpoint's."""

    def __init__(self, model: Any, device: Any, unpack_experts: bool, **patterns: Any) -> None:
        super().__init__(model, **patterns)
        self._device = device
        self._unpacks_experts = unpack_experts
        self._config = getattr(model, "config", None)
        self._text_config = getattr(self._config, "text_config", None) or self._config
        methods = loader._modules_with_quant_method(model)
        self._repacking = {module for module, method in methods if _may_repack(module, method)}
        self._writes_before_start = not self._repacking

    def _load_weights(self, tensors: Tensors) -> Any:
        return self.model.load_weights(_unpacked(tensors) if self._unpacks_experts else tensors)

    def _layers_of(self, recording: Recording | None) -> Any:
        """What an update leaves out must not be repacked a second time."""
        if recording is None or not (recording.gaps or self._left_alone):
            return self.model
        written = {weight.module for weight, _ in recording.layouts}
        return torch.nn.ModuleList(each for each in written if hasattr(each, "quant_method"))

    def _start(self, recording: Recording | None) -> None:
        layers = self._layers_of(recording)
        loader.DefaultModelLoader.restore_weights_before_loading(layers, self._device)
        weight_updater._discard_pending_weight_halves(self.model)

    def _finish(self, recording: Recording | None) -> None:
        loader.DefaultModelLoader.postprocess_weights(self._layers_of(recording), self._device)
        if complaint := weight_updater._unpaired_weight_halves_error(self.model):
            raise MismatchError(complaint)
        self.model._weights_invalid_error = None

    @contextmanager
    def _seeming_started(self) -> Iterator[None]:
        with writing_nothing():
            loader.DefaultModelLoader.restore_weights_before_loading(self.model, self._device)
        yield

    def _need(self, weight: Weight) -> Need:
        is_derived = weight.is_buffer and weight.attribute.startswith("_")
        if is_derived or _IS_OPTIONAL(weight.attribute):
            return Need(0)
        return super()._need(weight)

    def _is_spare(self, name: str) -> bool:
        return super()._is_spare(name) or _models.is_spare(name, self._text_config)

    def _tied_embedding(self) -> Any:
        configs = self._config, self._text_config
        return _models.tied_embedding(self.model, configs, VocabParallelEmbedding)

    def _repacked(self, recording: Recording) -> set[Any]:
        return self._repacking & {weight.module for weight, _ in recording.layouts}

    def _check_left_alone(self, weights: list[Weight], recording: Recording) -> None:
        repacked = self._repacked(recording)
        rebuilt = [weight.name for weight in weights if weight.module in repacked]
        _models.check_ignored([each.name for each in weights], rebuilt, self.is_from_checkpoint)

    def _check_partial(self, recording: Recording | None) -> None:
        if recording is None:
            if self._repacking:
                raise UnsupportedError(
                    f"SGLang repacks this model's weights; list the iterator's tensors, or {_WHOLE}"
                )
            return
        repacked = self._repacked(recording)
        if halves := [gap.weight.name for gap in recording.gaps if gap.weight.module in repacked]:
            raise MismatchError(
                f"SGLang repacks a layer as a whole, and the update leaves out some of "
                f"{messages.some(halves)}; add the rest of each such layer, or {_WHOLE}"
            )
