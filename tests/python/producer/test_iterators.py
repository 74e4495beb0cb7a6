"""Iterators and transforms: run once, on the caller's thread, and always to their end."""

import threading
import weakref

import pytest
import torch

import weightsync
from support import (
    PATIENCE,
    SMALL,
    assert_same,
    consume,
    consumer_on,
    packed,
    producer_on,
    weights_of,
)

COUNT = 12


def counting(asked, bad_at=None):
    for index in range(COUNT):
        asked.append(index)
        yield f"w{index}", torch.ones(300, device="meta" if index == bad_at else "cpu")


def test_one_buffer_may_be_refilled_for_every_tensor(peer, endpoint, device):
    spec = {f"w{index}": (torch.float32, (300,)) for index in range(COUNT)}
    threads = set()

    def refilling():
        buffer = torch.empty(300, device=device)
        for name, tensor in weights_of(spec, 1).items():
            threads.add(threading.current_thread())
            yield name, buffer.copy_(tensor)

    received = peer.submit(consume, endpoint, device=device)
    with producer_on(endpoint, chunk_size=1000) as producer:
        report = producer.publish(refilling(), version=1)
    assert received.result(PATIENCE) == [packed(weights_of(spec, 1))]
    assert threads == {threading.current_thread()}
    assert report.bytes == COUNT * 1200


@pytest.mark.parametrize("transform", [None, lambda name, tensor: tensor], ids=["plain", "mapped"])
def test_a_tensor_is_let_go_before_the_next_is_asked_for(link, transform):
    made = []

    def gather(index):
        assert [reference for reference in made if reference() is not None] == []
        tensor = torch.ones(10)
        made.append(weakref.ref(tensor))
        return f"w{index}", tensor

    assert len(link.load(map(gather, range(COUNT)), transform=transform)) == COUNT


def fail_on_the_first_batch(endpoint):
    with consumer_on(endpoint) as consumer:
        consumer.poll().load(lambda batch: 1 / 0)


def test_an_iterator_is_drained_when_the_consumer_fails(peer, endpoint):
    asked = []
    received = peer.submit(fail_on_the_first_batch, endpoint)
    with (
        producer_on(endpoint, chunk_size=1000) as producer,
        pytest.raises(weightsync.PeerError, match="ZeroDivisionError") as caught,
    ):
        producer.publish(counting(asked), version=1)
    assert asked == list(range(COUNT))
    assert caught.value.report.tensors < COUNT
    assert isinstance(received.exception(PATIENCE), ZeroDivisionError)


def test_an_iterator_and_its_transform_are_drained_when_no_consumer_comes(endpoint):
    asked, seen = [], []
    with (
        producer_on(endpoint, accept_timeout=0.05) as producer,
        pytest.raises(weightsync.TimeoutError, match=endpoint),
    ):
        producer.publish(counting(asked), version=1, transform=lambda n, t: seen.append(n) or t)
    assert len(asked) == len(seen) == COUNT


def test_an_iterator_is_drained_when_the_update_cannot_begin(link):
    asked = []
    with pytest.raises(weightsync.InvalidError, match="version must be an integer"):
        link.producer.publish(counting(asked), version="one")
    link.producer.close()
    with pytest.raises(weightsync.InvalidError, match="closed"):
        link.producer.publish(counting(asked), version=1)
    assert len(asked) == 2 * COUNT


def test_a_bad_tensor_aborts_the_update_and_the_rest_is_drained(peer, endpoint):
    asked = []
    received = peer.submit(consume, endpoint, 2)
    with producer_on(endpoint, chunk_size=1000) as producer:
        with pytest.raises(weightsync.InvalidError, match="'w5' is on the meta device"):
            producer.publish(counting(asked, bad_at=5), version=1)
        producer.publish(iter(weights_of(SMALL, 2).items()), version=2)
    failure, second = received.result(PATIENCE)
    assert asked == list(range(COUNT))
    assert isinstance(failure, weightsync.AbortedError)
    assert "'w5' is on the meta device" in str(failure)
    assert second == packed(weights_of(SMALL, 2))


def test_a_transform_that_raises_is_still_given_the_rest(peer, endpoint):
    seen = []

    def transform(name, tensor):
        seen.append(name)
        if name in ("w3", "w7"):
            raise KeyError(name)
        return tensor

    received = peer.submit(consume, endpoint)
    with producer_on(endpoint) as producer, pytest.raises(KeyError, match="w3"):
        producer.publish(counting([]), version=1, transform=transform)
    assert len(seen) == COUNT
    assert "KeyError: 'w3'" in str(received.result(PATIENCE)[0])


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_iterator_that_raises_aborts_the_update(peer, endpoint, kind):
    def failing():
        yield from counting([])
        raise kind("the gather failed")

    received = peer.submit(consume, endpoint)
    with producer_on(endpoint) as producer, pytest.raises(kind):
        producer.publish(failing(), version=1)
    assert f"{kind.__name__}: the gather failed" in str(received.result(PATIENCE)[0])


def test_a_transform_may_convert_rename_split_and_leave_out(link, device):
    weights = {name: torch.rand(4, 6, device=device) for name in "abcde"}
    results = {
        "a": lambda tensor: tensor.bfloat16(),
        "b": lambda tensor: ("renamed", tensor),
        "c": lambda tensor: zip(["top", "bottom"], tensor.chunk(2), strict=True),
        "d": lambda tensor: None,
        "e": lambda tensor: {"e": tensor.to(torch.float8_e4m3fn), "e.scale": tensor.amax()},
    }
    expected = {
        "a": weights["a"].bfloat16(),
        "renamed": weights["b"],
        "top": weights["c"][:2],
        "bottom": weights["c"][2:],
        **results["e"](weights["e"]),
    }
    assert_same(link.load(weights, transform=lambda name, t: results[name](t)), expected)


def test_a_transform_works_on_a_module_and_on_registered_weights(link):
    model = torch.nn.Linear(3, 3)
    expected = {name: tensor.half() for name, tensor in model.state_dict().items()}
    assert_same(link.load(model, transform=lambda _, tensor: tensor.half()), expected)
    link.producer.register(model)
    assert_same(link.load(transform=lambda _, tensor: tensor.half()), expected)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (torch.ones(2, 2), "not a Tensor"),
        ("model.safetensors", "not a str"),
        (7, "not a int"),
        ([torch.ones(2)], "pair of a name and a tensor, not a Tensor"),
        ([(torch.ones(2), "w")], "pair of a name and a tensor"),
    ],
    ids=range(5),
)
def test_what_is_not_weights_is_refused(link, weights, cause):
    with pytest.raises(weightsync.InvalidError, match=cause):
        link.producer.publish(weights, version=1)


def test_a_name_that_comes_twice_is_refused(peer, endpoint):
    received = peer.submit(consume, endpoint)
    with producer_on(endpoint) as producer, pytest.raises(weightsync.InvalidError, match="twin"):
        producer.publish([("twin", torch.ones(1)), ("twin", torch.ones(1))], version=1)
    assert isinstance(received.result(PATIENCE)[0], weightsync.Error)
