"""A LoRA alone. The engines' own tests take it into real servers."""

import fnmatch
import socket
import threading
import time
from contextlib import suppress
from functools import partial

import peft
import pytest
import torch
from lora_models import EXPERTS, merged, products, with_lora
from ranks import assert_took_step, original, results, run, step, zero3

import weightsync
from engine_server import CheckingClient, Server
from saved_models import assert_equal, saved, tiny
from support import load_all, producer_on
from weightsync import sources
from weightsync.integrations import Driver

source_of = partial(sources.lora_adapter, name="policy")
build = partial(with_lora, use_rslora=True, r=4, rank_pattern={"k_proj": 1})


def applied(adapter):
    base, added = saved(tiny("llama")), products(adapter)
    return {name: weight + added.get(name, 0) for name, weight in base.items()}


def test_its_tensors_need_no_scaling_and_keep_their_addresses(link):
    model = build()
    source = source_of(model)
    assert_equal(applied(link.load(source)), merged(model))
    first = [each.data_ptr() for each in source.values()]
    assert [each.data_ptr() for each in source.values()] == first


@pytest.mark.parametrize(
    "wrapping", ["DDP", "FSDP2 outside", "FSDP1 by leaves", "FSDP1 inside", "ZeRO-3"]
)
def test_ranks_send_it_with_no_collective_call(processes, endpoint, wrapping):
    versions, collectives = run(processes, endpoint, build, wrapping, source_of)
    before, after = map(applied, versions)
    model = build()
    assert_equal(before, merged(model))
    step(model)
    assert_took_step(before, after, merged(model))
    assert collectives == (0, 0)


NOT_ALONE = {
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "has a DoRA": {"use_dora": True},
    "trains biases": {"bias": "all"},
    "has a lora_bias": {"sizes": {"attention_bias": True}, "lora_bias": True},
    "'pissa'": {"init_lora_weights": "pissa"},
    "gate_up_proj' has a LoRA": {"family": "mixtral", "target_parameters": EXPERTS},
}


@pytest.mark.parametrize("message", NOT_ALONE)
def test_an_adapter_that_does_not_give_the_model_by_itself_is_refused(message):
    with pytest.raises(weightsync.UnsupportedError, match=message):
        list(source_of(with_lora(**NOT_ALONE[message])))


def test_another_trained_tensor_is_refused_unless_it_is_ignored():
    model = with_lora()
    model.base_model.model.lm_head.requires_grad_()
    with pytest.raises(weightsync.UnsupportedError, match=r"'lm_head\.weight' is trained too"):
        list(source_of(model))
    assert len(source_of(model, ignore="lm_head.*")) == 16


@pytest.mark.parametrize(
    ("ignore", "message"),
    [("*v_*", r"v_proj\.weight', whose LoRA"), ("lm_head.*,vhead.*", "'vhead.*matches none")],
)
def test_ignore_may_neither_drop_a_lora_nor_match_nothing(ignore, message):
    with pytest.raises(weightsync.InvalidError, match=message):
        list(source_of(with_lora(), ignore=ignore))


def test_ignore_may_drop_the_lora_of_a_value_head():
    model = torch.nn.ModuleDict({"policy": tiny("llama"), "v_head": torch.nn.Linear(32, 1)})
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_head"]), model)
    assert len(source_of(model, ignore="v_head.*")) == 4


def refusal_of_trained_head(wrap):
    model = with_lora()
    model.base_model.model.lm_head.requires_grad_()
    with pytest.raises(weightsync.UnsupportedError) as refusal:
        list(source_of(wrap(model)))
    return str(refusal.value)


@pytest.mark.parametrize("wrap", [original, zero3])
def test_another_trained_tensor_is_found_among_flattened_ones(processes, wrap):
    for reason in results([each.submit(refusal_of_trained_head, wrap) for each in processes]):
        assert "'lm_head.weight' is trained too" in reason


def test_an_adapter_that_is_absent_disabled_or_merged_is_refused():
    model = with_lora()
    with model.disable_adapter():
        for each in (model, tiny("llama")):
            with pytest.raises(weightsync.InvalidError, match="no active LoRA"):
                list(source_of(each))
    model.merge_adapter()
    with pytest.raises(weightsync.UnsupportedError, match="unmerge_adapter"):
        list(source_of(model))


@pytest.mark.parametrize(
    ("settings", "pattern", "dtype"),
    [
        ({"dtype": "bfloat16", "keep_dtype": "*norm.weight"}, "model.norm.weight", torch.float32),
        ({"dtype": "bfloat16", "keep_dtype": "*.lora_*"}, "*.0.*.q_proj.lora_A.*", torch.float32),
        ({"fp8": "*_proj.weight"}, "*.0.*.q_proj.weight", torch.float8_e4m3fn),
    ],
)
def test_a_settings_pattern_may_match_only_the_base_or_only_the_adapter(settings, pattern, dtype):
    server, received = Server("engine"), {}
    server.receive = lambda rank: received.update(load_all(server.consumers[rank].poll()))
    try:
        with Driver([server.engine], **settings) as driver:
            assert driver.update(source_of(with_lora()), version=1).base_transfer
            with pytest.raises(weightsync.InvalidError, match="matches no tensor"):
                driver.update({"other": torch.ones(2, 2)}, version=2)
    finally:
        server.stop()
    assert [received[name].dtype for name in fnmatch.filter(received, pattern)] == [dtype]


def test_a_settings_pattern_that_matches_neither_is_refused(endpoint):
    with (
        producer_on(endpoint, fp8="*.typo") as producer,
        pytest.raises(weightsync.InvalidError, match=r"fp8 pattern .*typo.* matches no tensor"),
    ):
        producer.publish(source_of(with_lora()), version=1)


def relay_slowly(listener, port):
    """Takes one connection to that port, and delays all that passes."""

    def forward(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(0.05)
                target.sendall(data)

    with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
        threading.Thread(target=forward, args=(near, far), daemon=True).start()
        forward(far, near)


def test_a_worker_is_not_asked_to_check_the_base_while_it_still_has_the_adapters_offer():
    server, checked = Server("engine", client=CheckingClient), []

    def check(rank):
        update = server.consumers[rank].poll()
        checked.append("lora_" in update.tensors[0].name)
        update.hold(60)
        update.find_unused([])

    def receive(rank):
        update = server.consumers[rank].poll()
        update.hold(60)
        load_all(update)
        update.commit()

    server.check, server.receive = check, receive
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = {"endpoint": f"tcp://127.0.0.1:{listener.getsockname()[1]}"}
        options = {"engine_settings": relay, "security": "none"}
        try:
            with Driver([server.engine], "tcp://127.0.0.1:0", **options) as driver:
                port = int(driver.producer.endpoint.rpartition(":")[2])
                threading.Thread(target=relay_slowly, args=(listener, port), daemon=True).start()
                driver.update(source_of(with_lora()), version=1)
        finally:
            server.stop()
    assert checked[:2] == [True, False]
