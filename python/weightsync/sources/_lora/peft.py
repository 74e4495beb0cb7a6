"""Reads PEFT's layers, and refuses by name whatever is more than a LoRA or a DoRA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from weightsync._errors import UnsupportedError
from weightsync.sources._entries import Entry, Lora
from weightsync.sources._wrappers import class_names, own_class, wrapped_key

_LORA_LAYERS = ("Linear", "Embedding", "ParamWrapper")
_DORA_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")
_REMEDY = "send the model that merge_and_unload() gives, or train a plain LoRA"


def is_layer(module: Any) -> bool:
    """Whether PEFT has put it in the place of one of the model's own."""
    return not class_names(module).isdisjoint(("BaseTunerLayer", "AuxiliaryTrainingWrapper"))


def state_of(layer: Any) -> object:
    """What decides how a layer computes, apart from its tensors."""
    scaling = vars(layer).get("scaling")
    return (
        tuple(layer.active_adapters),
        layer.disable_adapters,
        tuple(layer.merged_adapters),
        # They may be tensors, which a hot swap changes in place.
        {key: float(each) for key, each in scaling.items()} if isinstance(scaling, dict) else None,
    )


def configs_of(module: Any) -> dict[str, Any]:
    """By adapter, for a model that has any. Methods such as prompt tuning show in no layer."""
    configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
    if not isinstance(configs, dict):
        return {}
    for adapter, config in configs.items():
        method = getattr(config.peft_type, "value", config.peft_type)
        # A model that PEFT has unloaded may still have them.
        if method != "LORA" and wrapped_key(module):
            raise UnsupportedError(
                f"the PEFT adapter {adapter!r} is {method}, and only LORA can be sent; {_REMEDY}"
            )
    return configs


def _refusal(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"the layer {name!r} has {what}, which cannot be sent; {_REMEDY}")


def active_copy(name: str, layer: Any) -> Any:
    """The module that a wrapper for `modules_to_save` computes with."""
    if "ModulesToSaveWrapper" not in class_names(layer):
        raise _refusal(name, f"PEFT's {own_class(layer).__name__}")
    active, copies = layer.active_adapters, layer._modules["modules_to_save"]
    if layer.disable_adapters or not active or active[0] not in copies:
        return layer._modules["original_module"]
    return copies[active[0]]


def _check_kind(name: str, layer: Any) -> None:
    kind = own_class(layer)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in _LORA_LAYERS:
        raise _refusal(name, f"an adapter of the kind {kind.__module__}.{kind.__name__}")
    if getattr(layer, "quantization_backend", None) is not None:
        raise _refusal(name, "a LoRA over quantised weights")
    if layer.merged_adapters and layer.disable_adapters:
        raise UnsupportedError(
            f"the LoRA of {name!r} is both merged and disabled; call unmerge_adapter() first"
        )


def loras_of(
    name: str, layer: Any, entries_of: Callable[[str], dict[str, Entry]]
) -> list[tuple[str, Lora]]:
    """Each adapter that it adds as it computes, with the attribute that it changes.

    `entries_of` gives the tensors under one of the layer's children.
    """
    _check_kind(name, layer)
    is_embedding = own_class(layer).__name__ == "Embedding"
    stem, suffix = ("lora_embedding_", "") if is_embedding else ("lora_", ".weight")
    a, b = entries_of(stem + "A"), entries_of(stem + "B")
    form: Literal["linear", "embedding", "experts"] = "embedding" if is_embedding else "linear"
    is_transposed = is_embedding or bool(layer.fan_in_fan_out)
    if getattr(layer, "num_experts", 1) > 1 or getattr(layer, "_param_ndim", 2) == 3:
        form, is_transposed = "experts", not getattr(layer, "_did_swap_in_out_features", False)
    found = []
    for adapter in [] if layer.disable_adapters or layer.merged_adapters else layer.active_adapters:
        variant = layer.lora_variant.get(adapter)
        if variant and type(variant).__name__ not in _DORA_VARIANTS:
            raise _refusal(name, f"the LoRA variant {type(variant).__name__}")
        if adapter + suffix not in a:
            continue
        scaling = float(layer.scaling[adapter])
        factors: tuple[Entry, ...] = a[adapter + suffix], b[adapter + suffix]
        if variant:
            factors += (entries_of("lora_magnitude_vector")[f"{adapter}.weight"],)
        attribute = vars(layer).get("parameter_name", "weight")
        found.append((attribute, Lora(adapter, form, is_transposed, scaling, factors)))
        if bias := b.get(f"{adapter}.bias"):
            found.append(("bias", Lora(adapter, "bias", False, scaling, (bias,))))
    return found
