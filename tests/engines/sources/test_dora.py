"""A DoRA merged on the way, beside what PEFT's own `merge_and_unload` gives."""

import copy
from functools import partial

import peft
import pytest
import torch
from lora_models import adapters_of, merged, with_lora
from ranks import assert_took_step, run, step

from saved_models import assembled, assert_equal, randomise
from weightsync import sources
from weightsync.sources._lora import dora

KINDS = {
    "linear layers": {"target_modules": "all-linear"},
    "a float32 adapter over bfloat16": {"dtype": torch.bfloat16},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "transposed layers": {"family": "gpt2", "target_modules": ["c_attn"], "fan_in_fan_out": True},
}


def randomised(model, seed):
    """Its magnitudes are near 1, since PEFT divides by them when it merges several adapters."""
    randomise(adapters_of(model), seed)
    for name, each in model.named_parameters():
        if "magnitude" in name:
            each.data += 1
    return model


def with_dora(kind):
    return randomised(with_lora(use_dora=True, **KINDS[kind]), 1)


def assert_close(actual, expected):
    """The norms are summed in another order than PEFT's."""
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        steps = 1 if tensor.dtype == torch.bfloat16 else 8
        tolerance = steps * torch.finfo(tensor.dtype).eps
        torch.testing.assert_close(actual[name], tensor, rtol=tolerance, atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_merged_as_peft_does_and_the_model_is_untouched(link, kind, monkeypatch):
    monkeypatch.setattr(dora, "_STEP_ELEMENTS", 100)
    model = with_dora(kind)
    link.producer.register(sources.from_model(model))
    for seed in (2, 3):
        randomised(model, seed)
        before = copy.deepcopy(model.state_dict())
        assert_close(link.load(), merged(model))
        assert_equal(model.state_dict(), before)


def test_it_is_merged_between_other_adapters_and_under_autocast():
    model = with_lora()
    for name in ("second", "third"):
        model.add_adapter(name, peft.LoraConfig(r=4, target_modules=["q_proj"], use_dora=True))
    model.base_model.set_adapter(["second", "default", "third"])
    randomised(model, 2)
    with torch.autocast("cpu"):
        sent = assembled(sources.from_model(model))
    assert_close(sent, merged(model))


@pytest.mark.parametrize(
    ("wrapping", "kind", "sums"),
    [
        ("FSDP2", "linear layers", 0),
        ("FSDP2", "embedding and head", 32),
        ("FSDP1 with original parameters", "linear layers", 336),
        ("ZeRO-3", "linear layers", 336),
    ],
)
def test_ranks_share_only_the_adapter_and_the_norms_of_outputs_that_they_cut(
    processes, endpoint, wrapping, kind, sums
):
    build = partial(with_dora, kind)
    (before, after), collectives = run(processes, endpoint, build, wrapping)
    model = build()
    assert_close(before, merged(model))
    step(model)
    assert_took_step(before, after, merged(model))
    most = sum(each.numel() for each in adapters_of(model)) + sums + 2
    # ZeRO-3 keeps some parameters gathered.
    assert collectives[1] <= most if wrapping == "ZeRO-3" else collectives[1] == most
