"""Tensors that another thread changes, moves or frees while the library reads or writes them."""

import gc
import weakref

import pytest
import torch
from torch import nn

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
