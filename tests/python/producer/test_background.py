"""publish(..., wait=False), and consumers that join late."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import weightsync
from job import Job
from support import (
    PATIENCE,
    SMALL,
    Link,
    assert_same,
    consume,
    consumer_on,
    load_all,
    overwriting,
    packed,
    producer_on,
    weights_of,
)


@pytest.mark.parametrize("source", ["mapping", "registered", "iterator", "transform"])
def test_a_consumer_gets_the_snapshot_though_the_weights_are_overwritten(
    endpoint, peer, device, source
):
    weights = weights_of(SMALL, 1, device)
    with producer_on(endpoint) as producer:
        if source == "registered":
            producer.register(weights)
        given = {"registered": None, "iterator": overwriting(weights)}.get(source, weights)
        transform = (lambda name, tensor: tensor.clone()) if source == "transform" else None
        delivery = producer.publish(given, version=1, transform=transform, wait=False)
        for tensor in weights.values():
            tensor.zero_()
        assert not delivery.done
        # The second joins when the delivery is over.
        for _ in range(2):
            received = peer.submit(consume, endpoint, device=device).result(PATIENCE)
            assert received == [packed(weights_of(SMALL, 1))]
            assert len(delivery.wait().committed) == 1
    assert delivery.done
    assert delivery.wait(0).version == delivery.version == 1


def test_a_delivery_tells_pending_from_superseded(link):
    first = link.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
    with pytest.raises(weightsync.PendingError, match="still being published"):
        first.wait(0.12)
    with pytest.raises(weightsync.InvalidError, match="timeout"):
        first.wait(-1)
    second = link.producer.publish(weights_of(SMALL, 2), version=2, wait=False)
    with pytest.raises(weightsync.SupersededError):
        first.wait()
    assert_same(load_all(link.consumer.poll()), weights_of(SMALL, 2))
    assert second.wait().version == link.consumer.version == 2


def test_a_failure_that_nobody_waits_for_is_logged(endpoint, caplog):
    with (
        caplog.at_level(logging.WARNING, "weightsync"),
        producer_on(endpoint, accept_timeout=0) as producer,
    ):
        delivery = producer.publish(weights_of(SMALL, 1), version=1, wait=False)
        while not delivery.done:
            time.sleep(0.01)
    assert "version 1 was not delivered: no consumer connected" in caplog.text
    with pytest.raises(weightsync.TimeoutError, match="no consumer"):
        delivery.wait()


def test_ctrl_c_ends_the_wait_and_not_the_delivery(link, ctrl_c):
    delivery = link.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
    ctrl_c(0.3)
    with pytest.raises(KeyboardInterrupt):
        delivery.wait()
    load_all(link.consumer.poll())
    assert delivery.wait().committed


def test_bad_weights_raise_at_once_and_leave_the_producer_usable(link):
    def failing():
        yield "first", torch.ones(3)
        raise RuntimeError("out of weights")

    with pytest.raises(RuntimeError, match="out of weights"):
        link.producer.publish(failing(), version=1, wait=False)
    with pytest.raises(weightsync.InvalidError, match="twice"):
        link.producer.publish(iter([("twice", torch.ones(1))] * 2), version=1, wait=False)
    with pytest.raises(weightsync.UnsupportedError, match="partial"):
        link.producer.publish({"a": torch.ones(1)}, version=1, partial=True, wait=False)
    assert link.consumer.poll(0.1) is None
    link.producer.publish(weights_of(SMALL, 2), version=2, wait=False)
    assert_same(load_all(link.consumer.poll()), weights_of(SMALL, 2))


def test_a_snapshot_is_narrowed_and_quantised_as_a_blocking_publish_is(endpoint):
    weights = {"mlp.weight": torch.randn(200, 300), "norm": torch.randn(300)}
    with (
        producer_on(endpoint, dtype="bfloat16", fp8="mlp.*") as producer,
        consumer_on(endpoint) as consumer,
        ThreadPoolExecutor(1) as thread,
    ):
        sent = thread.submit(producer.publish, weights, version=1)
        expected = load_all(consumer.poll())
        sent.result(PATIENCE)
        producer.publish(weights, version=2, wait=False)
        assert_same(load_all(consumer.poll()), expected)


def test_two_ranks_publish_shards_and_one_that_fails_tells_the_other(endpoint):
    whole = torch.arange(60.0).reshape(6, 10)

    def shard(rank):
        return {"w": weightsync.Shard(whole[3 * rank : 3 * rank + 3], (6, 10), (3 * rank, 0))}

    with (
        producer_on(endpoint, rank=0, world_size=2) as first,
        producer_on(endpoint, rank=1, world_size=2) as second,
        consumer_on(endpoint) as consumer,
    ):
        delivery = first.publish(shard(0), version=1, wait=False)
        with pytest.raises(weightsync.InvalidError):
            second.publish({"w": "no tensor"}, version=1, wait=False)
        with pytest.raises(weightsync.AbortedError, match="rank 1"):
            delivery.wait(PATIENCE)
        deliveries = [
            producer.publish(shard(rank), version=2, wait=False)
            for rank, producer in enumerate((first, second))
        ]
        assert_same(load_all(consumer.poll()), {"w": whole})
        assert [each.wait(PATIENCE).bytes for each in deliveries] == [240, 240]


def test_an_atomic_consumer_that_joins_late_stages_the_snapshot_once(endpoint, caplog):
    target = weights_of(SMALL, 0)
    with (
        caplog.at_level(logging.INFO, "weightsync"),
        producer_on(endpoint, accept_timeout=0) as producer,
    ):
        with pytest.raises(weightsync.TimeoutError):
            producer.publish(weights_of(SMALL, 1), version=1, wait=False).wait()
        with consumer_on(endpoint, apply="atomic") as consumer:
            update = consumer.poll()
            # Long enough for its pings, which say that its engine is still empty.
            time.sleep(0.6)
            update.apply(target)
            assert consumer.poll(0.3) is None
    assert_same(target, weights_of(SMALL, 1))
    assert caplog.text.count("caught up with version 1") == 1


def test_close_delivers_the_last_snapshot_to_a_consumer_that_is_busy(endpoint):
    with Job(endpoint, accept_grace=0) as job:
        consumer = job.consumer("gen")
        delivery = job.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
        closed = job.start(job.producer.close)
        time.sleep(0.5)
        assert_same(load_all(consumer.poll(PATIENCE)), weights_of(SMALL, 1))
        closed.result(PATIENCE)
    assert len(delivery.wait().committed) == 1


@pytest.mark.parametrize("interrupts", [False, True])
def test_close_gives_a_delivery_up_after_the_timeout_or_at_ctrl_c(endpoint, ctrl_c, interrupts):
    with Job(endpoint, timeout="1h" if interrupts else 0.5, accept_timeout="1h") as job:
        job.consumer("gen")
        delivery = job.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
        if interrupts:
            ctrl_c(0.5)
        with pytest.raises(KeyboardInterrupt) if interrupts else nullcontext():
            job.producer.close()
    with pytest.raises(weightsync.AbortedError, match="was closed"):
        delivery.wait()


@pytest.mark.parametrize("spoil", ["load", "verify"])
def test_an_atomic_consumer_that_becomes_dirty_gets_the_snapshot_again(endpoint, spoil):
    target = weights_of(SMALL, 0)
    with Link(endpoint, consumer={"apply": "atomic"}) as link:
        link.producer.publish(weights_of(SMALL, 1), version=1, wait=False)
        for _ in range(2):
            if spoil == "load":
                with pytest.raises(ZeroDivisionError):
                    link.consumer.poll().load(lambda batch: 1 / 0)
            else:
                link.consumer.poll().apply(target)
                target["steps"] += 1
                with pytest.raises(weightsync.CorruptError):
                    link.consumer.verify(target)
            assert link.consumer.dirty
        link.consumer.poll().apply(target)
        assert link.consumer.version == 1
    assert_same(target, weights_of(SMALL, 1))
