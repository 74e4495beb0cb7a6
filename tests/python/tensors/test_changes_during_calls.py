"""Tensors that another thread changes, moves or frees while the library reads or writes them."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import weightsync
from job import Job, wait_until
from sharding import outcome_of
from support import PATIENCE, Link, assert_same, load_all

GIVEN = {
    "module": lambda model: model,
    "mapping": lambda model: dict(model.named_parameters()),
    "iterator": lambda model: model.named_parameters(),
    "registered": lambda model: None,
}


def layer(value, device="cpu"):
    model = nn.Linear(64, 64, bias=False, device=device).requires_grad_(False)
    model.weight.fill_(value)
    return model


def offer(link, model, way):
    if way == "registered":
        link.producer.register(model)
    return link.offer(GIVEN[way](model))


@pytest.mark.parametrize("way", GIVEN)
def test_storage_that_the_trainer_replaces_lives_until_it_has_been_read(link, way, device):
    model = layer(1, device)
    storage = weakref.ref(model.weight.untyped_storage())
    sent, update = offer(link, model, way)
    model.weight.data = torch.zeros_like(model.weight)
    assert storage() is not None
    assert_same(load_all(update), layer(1).state_dict())
    sent.result(PATIENCE)
    link.producer.unregister()
    del sent
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("way", GIVEN)
def test_a_change_in_place_fails_the_publish_and_commits_nowhere(link, way, device):
    model = layer(1, device)
    sent, update = offer(link, model, way)
    model.weight[0] += 1
    with pytest.raises(weightsync.AbortedError, match="'weight' was changed"):
        update.apply(layer(0, device))
    with pytest.raises(weightsync.InvalidError, match="'weight' was changed"):
        sent.result(PATIENCE)
    assert link.consumer.version is None
    assert_same(link.load(GIVEN[way](model)), model.state_dict())


STEPPED = GIVEN | {
    "data": lambda model: {"weight": model.weight.data},
    "fresh views": lambda model: ((n, p.detach()) for n, p in model.named_parameters()),
}


def optimiser_of(model):
    model.weight.requires_grad_().grad = torch.ones_like(model.weight)
    return torch.optim.AdamW(model.parameters(), fused=True)


@pytest.mark.parametrize("way", STEPPED)
def test_a_fused_optimisers_step_fails_the_publish(link, way, device):
    model = layer(1, device)
    optimiser = optimiser_of(model)
    if way == "registered":
        link.producer.register(model)
    sent, update = link.offer(STEPPED[way](model))
    optimiser.step()
    with pytest.raises(weightsync.AbortedError, match="'weight' was changed"):
        update.apply(layer(0, device))
    assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.InvalidError)
    assert link.consumer.version is None


@pytest.mark.parametrize("way", ["module", "iterator"])
def test_a_step_of_another_model_does_no_harm_even_if_it_is_compiled(link, way):
    optimiser = optimiser_of(layer(2))
    sent, update = link.offer(GIVEN[way](layer(1)))
    optimiser.step()
    optimiser = torch.optim.SGD(optimiser.param_groups[0]["params"])
    torch.compile(optimiser.step, backend="eager")()
    assert_same(load_all(update), layer(1).state_dict())
    sent.result(PATIENCE)


def test_a_dtensor_that_is_changed_in_place_fails_the_publish(link, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        weight = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        sent, update = link.offer({"weight": weight})
        weight.add_(1)
        with pytest.raises(weightsync.AbortedError, match="'weight' was changed"):
            load_all(update)
        assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.InvalidError)
    finally:
        dist.destroy_process_group()


def test_a_trainer_and_a_worker_in_one_process_may_share_a_tensor(link):
    base = torch.ones(4)
    target = {"base": base, "adapter": torch.zeros(4)}
    link.apply({"base": base, "adapter": torch.ones(4)}, target)
    assert (target["adapter"] == 1).all()


def test_a_storage_that_is_resized_after_it_was_read_fails_the_publish(link):
    model = layer(1)
    sent, update = link.offer(model)
    update.begin()
    load_all(update)
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(weightsync.AbortedError, match="changed or freed"):
        update.commit()
    assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.InvalidError)


def test_tensors_made_in_inference_mode_work_on_both_sides(link):
    with torch.inference_mode():
        weights, target = {"a": torch.ones(3)}, {"a": torch.zeros(3)}
    link.apply(weights, target)
    link.apply(iter(weights.items()), target)
    assert_same(target, weights)


def replace_storage(model):
    model.weight.data = model.weight.data.clone()


def replace_parameter(model):
    model.weight = nn.Parameter(model.weight.clone())


@pytest.mark.parametrize("replace", [replace_storage, replace_parameter])
def test_a_target_that_moves_during_apply_is_kept_alive_and_gets_no_version(endpoint, replace):
    model = layer(0)
    storage = weakref.ref(model.weight.untyped_storage())

    def replacing_meanwhile():
        yield "weight", torch.ones(64, 64)
        replace(model)
        assert storage() is not None

    with Link(endpoint) as link:
        sent, update = link.offer(replacing_meanwhile())
        with pytest.raises(weightsync.InvalidError, match="during apply"):
            update.apply(model)
        assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.PeerError)
        assert link.consumer.dirty


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("end", ["close", "abort"])
def test_a_borrowed_batch_outlives_the_end_of_its_update(endpoint, transport, end):
    with Job(endpoint, transport=transport, timeout=1, accept_timeout=PATIENCE) as job:
        consumer = job.consumer("gen")
        sent = job.start(job.producer.publish, layer(1), version=1)
        update = consumer.poll()
        batches = update.batches(borrow=True)
        ((_, borrowed),) = next(batches)
        consumer.close() if end == "close" else update.abort()
        assert isinstance(outcome_of(sent.result, PATIENCE), weightsync.PeerError)
        with pytest.raises(weightsync.Error):
            consumer.release()
        job.producer.close()
        assert (borrowed == 1).all()
        batches.close()
        assert consumer.state == "dirty"


def test_autograd_and_autocast_learn_of_an_apply(link):
    worker, inputs = layer(0).requires_grad_(), torch.ones(1, 64, requires_grad=True)
    loss = worker(inputs).sum()
    with torch.autocast("cpu", torch.bfloat16):
        assert worker(inputs).max() == 0
        link.apply(layer(1), worker)
        assert worker(inputs).min() == 64
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_apply_counts_no_write(link):
    target = {"other": torch.zeros(1)}
    sent, update = link.offer(layer(1))
    with pytest.raises(weightsync.MismatchError):
        update.apply(target)
    wait_until(sent.done)
    assert target["other"]._version == 0
