"""Backends that reorder their weights after each load, and scramble them if they do it twice."""

import json
import time

import pytest
from in_process import connected, load
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_loader.loader import DefaultModelLoader

import weightsync
from tiny_checkpoints import differences, quantising_nothing, tensors_of, write_checkpoint

ATTENTION = "model.layers.1.self_attn"


class Rolling(UnquantizedLinearMethod):
    """Like SGLang's interleaving of experts, which needs a GPU."""

    seconds = 0

    def process_weights_after_loading(self, layer):
        time.sleep(self.seconds)
        layer.weight.data.copy_(layer.weight.roll(1, 0))


def repacking(folder, tensors):
    model = load(folder)
    for layer in model.modules():
        if isinstance(layer, QKVParallelLinear):
            layer.quant_method = Rolling()
    DefaultModelLoader.load_weights_and_postprocess(
        model, iter(tensors.items()), model.lm_head.weight.device
    )
    return model


@pytest.fixture
def tensors(tmp_path):
    return write_checkpoint("LlamaForCausalLM", tmp_path)


def changed(tensors, *parts):
    return {name: each + 1 for name, each in tensors.items() if any(p in name for p in parts)}


@pytest.mark.parametrize("part", ["lm_head", ATTENTION])
def test_a_partial_update_repacks_only_the_layers_that_it_writes(tensors, tmp_path, endpoint, part):
    expected = tensors_of(repacking(tmp_path, tensors | changed(tensors, part)))
    model = repacking(tmp_path, changed(tensors, ""))
    with connected(model, endpoint) as sync:
        sync(tensors)
        sync(changed(tensors, part), 2, partial=True)
    assert differences(tensors_of(model), expected) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [(dict, "repacks a layer as a whole"), (lambda some: iter(some.items()), "list the iterator")],
)
def test_a_part_of_a_repacked_layer_is_refused(tensors, tmp_path, endpoint, source, message):
    model = repacking(tmp_path, tensors)
    expected = tensors_of(model)
    with connected(model, endpoint) as sync:
        sync(tensors)
        with pytest.raises(weightsync.Error, match=message):
            sync(source(changed(tensors, f"{ATTENTION}.k_proj")), 2, partial=True)
    assert differences(tensors_of(model), expected) == []


def test_an_ignored_layer_is_not_repacked_again(tensors, tmp_path, endpoint):
    model = repacking(tmp_path, tensors)
    expected = tensors_of(model)
    with connected(model, endpoint, ignore=f"{ATTENTION}.*") as sync:
        sync({name: each for name, each in tensors.items() if ATTENTION not in name})
    assert differences(tensors_of(model), expected) == []


def test_repacking_may_take_longer_than_the_timeout(tensors, tmp_path, endpoint, monkeypatch):
    expected = tensors_of(repacking(tmp_path, tensors))
    model = repacking(tmp_path, changed(tensors, ""))
    monkeypatch.setattr(Rolling, "seconds", 1.25)
    with connected(model, endpoint, timeout=2) as sync:
        sync(tensors)
    assert differences(tensors_of(model), expected) == []


def test_the_caches_scales_are_not_left_random_by_a_dummy_start(tensors, tmp_path, endpoint):
    config = json.loads((tmp_path / "config.json").read_text()) | quantising_nothing(tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = tensors_of(load(tmp_path, dtype="bfloat16"))
    model = load(tmp_path, "dummy", "bfloat16")
    model.model.layers[0].self_attn.attn.k_scale.data.fill_(0.001)
    with connected(model, endpoint) as sync:
        sync(tensors)
    assert differences(tensors_of(model), expected) == []
