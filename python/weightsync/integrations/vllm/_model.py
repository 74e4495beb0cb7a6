"""How a model of vLLM is recorded and reloaded. vLLM has two ways to reload, and may need none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.gate_linear import _GateLinearMethod
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct, layerwise, lifecycle
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

from weightsync._consumer.update import TensorInfo, Update
from weightsync._errors import UnsupportedError
from weightsync._recorder.coverage import Need
from weightsync._recorder.dry_run import writing_nothing
from weightsync._recorder.model_state import Weight
from weightsync._recorder.recorder import Recorder
from weightsync._recorder.recording import Recording
from weightsync.integrations import _models
from weightsync.integrations.vllm._defaults import has_default
from weightsync.integrations.vllm._layerwise import LayersWithoutData
from weightsync.layouts._layout import _matcher


def _changes_nothing(module: Any) -> bool:
    """Whether, on CUDA, its processing after a load leaves it as the first one did."""
    method: Any = getattr(module, "quant_method", None)
    if type(method) is UnquantizedFusedMoEMethod:
        if method.unquantized_backend.name != "TRITON":
            return False
    elif type(method) is _GateLinearMethod:
        if module.allow_rocm_bf16x3_router_gemm:
            return False
    elif type(method) not in (type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        return False
    hook = getattr(getattr(module, "process_weights_after_loading", None), "__func__", None)
    if hook is Attention.process_weights_after_loading:
        backends = type(module.impl).process_weights_after_loading
        # FlashInfer's only converts attention sinks.
        has_no_sinks = getattr(module.impl, "_sinks_source", True) is None
        return backends is AttentionImpl.process_weights_after_loading or has_no_sinks
    if hook is MoERunner.process_weights_after_loading:
        return not module._fse_fuse_gate
    return not hasattr(module, "process_weights_after_loading")


def _is_padded(model: Any) -> bool:
    return any(getattr(each, "fill_on_reload", False) for each in model.parameters())


def _needs_no_reload(model: Any, config: Any) -> bool:
    """vLLM's reload walks the model several times, which takes longer than the copy."""
    return (
        current_platform.is_cuda()
        and direct.direct_reload_refusal(config) is None
        and all(map(_changes_nothing, model.modules()))
        and not _is_padded(model)
    )


class VllmRecorder(Recorder):
    """`target` is the served model if this one only drafts for it. Use it with `config` current."""

    _notes = ("loaded_shard_ids",)
    is_from_checkpoint = True
    """Whether the weights that no update writes are a checkpoint's."""

    def __init__(
        self, model: Any, model_config: Any, config: Any, device: Any, target: Any, **patterns: Any
    ) -> None:
        super().__init__(model, **patterns)
        self._model_config, self._config, self._device = model_config, config, device
        self._target = target
        self._is_preserved = _matcher(model_config.sleep_preserve_parameter_names or ())
        self._is_plain = _needs_no_reload(model, config)
        self._is_direct = not self._is_plain and direct.reloads_directly(model)
        self._is_layerwise = not (self._is_plain or self._is_direct)
        # The start of a direct reload clears padded weights.
        self._writes_before_start = not _is_padded(model)
        self._layers: LayersWithoutData | None = None
        self._absent = tuple(
            f"{name}."
            for name, each in model.named_modules()
            if isinstance(each, StageMissingLayer)
        )

    def needs_memory(self, update: Update) -> bool:
        """Whether applying it may take GPU memory."""
        tensors, last = update._listing(), self._recording
        if last is None or self._why_no_replay or not self._is_plain:
            return True
        return not self._is_expected(update) if tensors is None else tensors is not last.tensors

    def _start(self, recording: Recording | None) -> None:
        if self._is_plain:
            lifecycle._weight_update_active = True
            return
        reload.start_reload(self.model)
        if self._is_direct:
            # vLLM would ask that `load_weights` name each parameter. The recording proves more.
            self.model._loaded_params = None

    def _finish(self, recording: Recording | None) -> None:
        lifecycle._weight_update_active = False
        if not self._is_plain:
            reload.finish_reload(self.model, self._model_config, self._device)

    def _unwind(self) -> None:
        """Layers that were half loaded would count the next update's tensors on top of these."""
        lifecycle._weight_update_active = False
        infos = map(layerwise.get_layerwise_info, self.model.modules())
        unfinished = [info for info in infos if info.can_load()]
        for info in unfinished:
            info.loaded_weights.clear()
            info.load_numel = 0
        if unfinished:
            reload.finalize_layerwise_reload(self.model, self._model_config)

    @contextmanager
    def _seeming_started(self) -> Iterator[None]:
        if self._is_direct:
            with writing_nothing():
                direct.begin_direct_reload(self.model)
        elif self._is_layerwise:
            self._layers = LayersWithoutData(self.model)
        if "_loaded_params" in vars(self.model):
            self.model._loaded_params = None
        lifecycle._weight_update_active = True
        try:
            yield
        finally:
            lifecycle._weight_update_active = False

    def _record(self, tensors: Sequence[TensorInfo]) -> Recording:
        recording = super()._record(tensors)
        layers, self._layers = self._layers, None
        recording.refusal = recording.refusal or (layers.refusal(recording) if layers else "")
        return recording

    def _need(self, weight: Weight) -> Need:
        tensor, module = weight.tensor, weight.module
        if (
            has_default(weight.attribute)
            or (weight.is_buffer and weight.attribute.startswith("_"))
            or (self._is_direct and not hasattr(tensor, "_ckpt"))
            or self._is_preserved(weight.name)
            or (self._target is not None and any(p is tensor for p in self._target.parameters()))
            or super()._need(weight).elements == 0
        ):
            return Need(0)
        if hasattr(tensor, "weight_loader_numel"):
            return Need(min(tensor.weight_loader_numel, tensor.numel()))
        if getattr(tensor, "fill_on_reload", False) and hasattr(module, "moe_config"):
            is_gated = weight.attribute.startswith("w13") and module.moe_config.is_act_and_mul
            return Need(matrices=1 + is_gated, dim=1 + getattr(tensor, "is_transposed", False))
        return Need()

    def _is_spare(self, name: str) -> bool:
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        renamed = mapper.apply_list([name]) if mapper and self._absent else []
        return (
            # A draft model takes its part of a checkpoint, and cannot change an answer.
            self._target is not None
            or super()._is_spare(name)
            or _models.is_spare(name, self._model_config.hf_text_config)
            or any(each.startswith(self._absent) for each in (name, *renamed))
        )

    def _tied_embedding(self) -> Any:
        configs = self._model_config.hf_config, self._model_config.hf_text_config
        return _models.tied_embedding(self.model, configs, VocabParallelEmbedding)

    def _why_only_loader(self) -> str:
        if self._config.parallel_config.enable_eplb:
            return "vLLM moves experts between workers to balance their load"
        return "vLLM reloads this model layer by layer" if self._is_layerwise else ""

    def _check_left_alone(self, weights: list[Weight], recording: Recording) -> None:
        written = {weight.module for weight, _ in recording.layouts}

        def is_rebuilt(weight: Weight) -> bool:
            if self._is_layerwise:
                return weight.module in written
            is_cleared = getattr(weight.tensor, "fill_on_reload", False)
            return self._is_direct and (is_cleared or not _changes_nothing(weight.module))

        rebuilt = [weight.name for weight in weights if is_rebuilt(weight)]
        _models.check_ignored([each.name for each in weights], rebuilt, self.is_from_checkpoint)

    def _check_partial(self, recording: Recording | None) -> None:
        raise UnsupportedError("vLLM takes only whole models; send every tensor, without partial")
