"""The backend, as vLLM's plugin loader and factory make it, around vLLM's own Llama."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch
import vllm
from in_process import connected, load
from vllm.device_allocator import AllocationData
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

import weightsync
from tiny_checkpoints import differences, quantising_nothing, tensors_of, write_checkpoint
from weightsync.integrations.vllm import _model, register


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tensors = write_checkpoint("LlamaForCausalLM", folder)
    others = {name: each + 1 for name, each in tensors.items()}
    loaded = tensors_of(load(folder)[0])
    return SimpleNamespace(folder=folder, tensors=tensors, others=others, loaded=loaded)


@pytest.fixture(params=["direct", "layerwise"])
def dummy(request, checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)
    return load(checkpoint.folder, load_format="dummy")


@pytest.fixture
def link(dummy, endpoint):
    with connected(*dummy, endpoint, chunk_size="64KiB") as pair:
        yield pair


def assert_holds(model, checkpoint):
    assert differences(tensors_of(model), checkpoint.loaded) == []


@pytest.mark.parametrize("source", [dict, lambda weights: iter(weights.items())])
def test_addresses_stay(link, checkpoint, source):
    sync, backend = link
    addresses = [parameter.data_ptr() for parameter in backend.model.parameters()]
    sync(source(checkpoint.others), 1)
    sync(source(checkpoint.tensors), 2)
    assert_holds(backend.model, checkpoint)
    assert addresses == [parameter.data_ptr() for parameter in backend.model.parameters()]


@pytest.mark.parametrize("name", ["model.layers.2.self_attn.v_proj.weight", "unknown.weight"])
def test_a_failure_part_way_is_told_and_a_full_update_repairs_it(link, checkpoint, name):
    sync, backend = link
    with pytest.raises(weightsync.MismatchError, match=f"loader fails at {name}"):
        sync(iter((checkpoint.others | {name: torch.ones(5)}).items()))
    assert backend.consumer.dirty
    with pytest.raises(weightsync.AbortedError, match="cannot serve"):
        backend.finish_weight_update()
    sync(checkpoint.tensors, 2)
    backend.finish_weight_update()
    assert_holds(backend.model, checkpoint)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"partial": True}, "only whole models"), ({"expected": 3}, "expected version 3")],
)
def test_a_refused_update_leaves_the_last_version(link, checkpoint, options, message):
    sync, backend = link
    sync(checkpoint.tensors)
    with pytest.raises(weightsync.Error, match=message):
        sync(checkpoint.others, 2, **options)
    assert backend.consumer.version == 1
    assert_holds(backend.model, checkpoint)


def test_repacking_may_take_longer_than_the_timeout(dummy, checkpoint, endpoint, monkeypatch):
    repack, delays = UnquantizedLinearMethod.process_weights_after_loading, [5]

    def repack_slowly(*arguments):
        time.sleep(delays.pop() if delays else 0)
        repack(*arguments)

    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", repack_slowly)
    with connected(*dummy, endpoint, timeout=2) as (sync, backend):
        sync(checkpoint.tensors)
        assert (backend.consumer.version, delays) == (1, [])
    assert_holds(backend.model, checkpoint)


def test_an_ignored_weight_must_be_a_checkpoints_and_then_stays(dummy, checkpoint, endpoint):
    tensors = {name: each for name, each in checkpoint.tensors.items() if "o_proj" not in name}
    with (
        connected(*dummy, endpoint, ignore="*.o_proj.*") as (sync, _),
        pytest.raises(weightsync.MismatchError, match="started with dummy weights"),
    ):
        sync(tensors)
    model, config = load(checkpoint.folder)
    with connected(model, config, endpoint, ignore="*.o_proj.*") as (sync, _):
        sync({name: each + 1 for name, each in tensors.items()})
        sync(tensors, 2)
    assert_holds(model, checkpoint)


def test_a_weight_whose_layer_is_rebuilt_cannot_be_ignored(tmp_path, endpoint, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    tensors = write_checkpoint("Qwen2ForCausalLM", tmp_path)
    with (
        connected(*load(tmp_path), endpoint, ignore="*.bias") as (sync, _),
        pytest.raises(weightsync.MismatchError, match="rebuilds its layer"),
    ):
        sync({name: each for name, each in tensors.items() if not name.endswith(".bias")})


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_the_caches_scales_are_not_left_random_by_a_dummy_start(
    mode, tmp_path, endpoint, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    tensors = write_checkpoint("LlamaForCausalLM", tmp_path)
    fp8 = quantising_nothing(tensors)
    expected = tensors_of(load(tmp_path, hf_overrides=fp8, dtype="bfloat16")[0])
    model, config = load(tmp_path, hf_overrides=fp8, dtype="bfloat16", load_format="dummy")
    assert "model.layers.0.self_attn.attn.k_scale" in differences(tensors_of(model), expected)
    with connected(model, config, endpoint) as (sync, _):
        sync(tensors)
    assert differences(tensors_of(model), expected) == []


def test_a_wait_for_nothing_ends_and_leaves_the_model_whole(link):
    _, backend = link
    before = tensors_of(backend.model)
    with pytest.raises(weightsync.TimeoutError, match="nothing was offered"):
        backend.update_weights({"timeout": 0.1})
    assert differences(tensors_of(backend.model), before) == []


def test_sleeping_weights_are_not_written_and_woken_ones_are(link, checkpoint, monkeypatch):
    sync, backend = link
    sync(checkpoint.others)
    weights = AllocationData(handle=(0, 0, 0, 0), tag="weights", is_asleep=True)
    cache = AllocationData(handle=(0, 0, 0, 0), tag="kv_cache", is_asleep=True)
    # The allocator's native half needs a GPU.
    monkeypatch.setitem(sys.modules, "vllm.cumem_allocator", None)
    from vllm.device_allocator import cumem

    allocator = SimpleNamespace(pointer_to_data={1: weights, 2: cache})
    monkeypatch.setattr(cumem.CuMemAllocator, "instance", allocator)
    with pytest.raises(weightsync.InvalidError, match="weights are asleep"):
        sync(checkpoint.tensors, 2)
    weights.is_asleep = False
    sync(checkpoint.tensors, 3)
    assert_holds(backend.model, checkpoint)


def test_an_update_goes_to_the_draft_model_while_that_is_the_target(link, checkpoint):
    sync, backend = link
    draft, config = load(checkpoint.folder, load_format="dummy")
    before = tensors_of(backend.model)
    backend.set_weight_update_target(draft, config.model_config)
    sync(checkpoint.tensors)
    backend.reset_weight_update_target()
    assert_holds(draft, checkpoint)
    assert differences(tensors_of(backend.model), before) == []


@pytest.mark.parametrize(
    ("init_info", "message"),
    [({"endpont": "x"}, "did you mean endpoint"), ({"rank": 1}, "vLLM's parallel layout")],
)
def test_bad_settings_are_refused_and_the_connection_is_kept(link, checkpoint, init_info, message):
    sync, backend = link
    with pytest.raises(weightsync.SettingsError, match=message):
        backend.init_transfer_engine(backend.parse_init_info(init_info))
    sync(checkpoint.tensors)
    assert_holds(backend.model, checkpoint)


def test_an_update_needs_a_connection(link):
    _, backend = link
    backend.shutdown()
    with pytest.raises(weightsync.InvalidError, match="call init_weight_transfer_engine first"):
        backend.update_weights({})


def test_registering_again_is_harmless(dummy, endpoint):
    register()
    with connected(*dummy, endpoint) as (_, backend):
        assert type(backend).__name__ == "WeightsyncTransferEngine"


@pytest.mark.parametrize("release", ["0.34.1", "0.37.0", "0.350"])
def test_a_release_that_is_not_tested_is_refused(dummy, endpoint, monkeypatch, release):
    monkeypatch.setattr(vllm, "__version__", release)
    monkeypatch.setattr(WeightTransferEngineFactory, "_registry", {})
    register()
    with (
        pytest.raises(weightsync.UnsupportedError, match=f"0.35 and 0.36, not {release}"),
        connected(*dummy, endpoint),
    ):
        pass


def test_only_an_update_that_will_be_replayed_needs_no_memory(checkpoint, endpoint, monkeypatch):
    monkeypatch.setattr(_model, "_needs_no_reload", lambda *_: True)
    with connected(*load(checkpoint.folder), endpoint) as (sync, backend):
        receive, answers = backend.receive_weights, []
        backend.receive_weights = lambda info: (
            answers.append(backend.needs_memory({})),
            receive(info),
        )
        for source in dict, dict, iter, iter:
            sync(source(checkpoint.tensors.items()))
    assert answers == [True, False, True, False]
