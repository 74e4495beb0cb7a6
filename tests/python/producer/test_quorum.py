"""Consumers that are ready, while a publish waits for others that are absent or busy."""

import time

import pytest

import weightsync
from job import IMPATIENT, SLOW, Job, results, shares_of, wait_until
from support import PATIENCE, SMALL, assert_same, weights_of

WEIGHTS = weights_of(SMALL, 1)
WAYS = pytest.mark.parametrize("way", [dict, lambda each: iter(each.items())], ids=["list", "add"])


def take(consumer, target=None):
    target = target or weights_of(SMALL, 0)
    consumer.poll(PATIENCE).apply(target)
    return target


def names(rows):
    return sorted(row.name for row in rows)


@WAYS
def test_nothing_is_offered_until_enough_consumers_are_connected(way, endpoint):
    with Job(endpoint, consumers=2) as job:
        first = job.consumer("first")
        sent = job.start(job.producer.publish, way(WEIGHTS), version=1)
        assert first.poll(0.5) is None
        for target in results([job.start(take, each) for each in (first, job.consumer("second"))]):
            assert_same(target, WEIGHTS)
        assert names(sent.result(PATIENCE).committed) == ["first", "second"]


def test_a_rank_is_offered_nothing_while_its_replica_lacks_one(endpoint):
    with Job(endpoint) as job:
        place = {"replica": "engine", "world_size": 2}
        first = job.consumer("first", rank=0, **place)
        sent = job.start(job.producer.publish, WEIGHTS, version=1)
        assert first.poll(0.5) is None
        results([job.start(take, each) for each in (first, job.consumer("last", rank=1, **place))])
        assert names(sent.result(PATIENCE).committed) == ["first", "last"]


@WAYS
def test_those_that_are_there_get_the_update_just_before_the_deadline(way, endpoint):
    with Job(endpoint, consumers=2, accept_timeout=2) as job:
        taken = job.start(take, job.consumer("only"))
        with pytest.raises(weightsync.Error, match=r"1 of 2 consumers .* only 1 connected"):
            job.producer.publish(way(WEIGHTS), version=1)
        assert_same(taken.result(PATIENCE), WEIGHTS)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_busy_consumer_is_served_in_a_round_of_its_own(ranks, transport, endpoint):
    with Job(endpoint, ranks, consumers=2, transport=transport, delta=True, **IMPATIENT) as job:
        prompt, busy = job.consumer("prompt"), job.consumer("busy")
        targets = {prompt: weights_of(SMALL, 0), busy: weights_of(SMALL, 0)}
        expected = {}
        for version, spec in (1, SMALL), (2, dict(list(SMALL.items())[:2])), (3, SMALL):
            weights = weights_of(spec, version)
            expected |= weights
            sent = job.publish(shares_of(weights, ranks), version=version, partial=version == 2)
            assert_same(take(prompt, targets[prompt]), expected)
            assert prompt.poll(0.2) is None
            assert not any(each.done() for each in sent)
            assert_same(take(busy, targets[busy]), expected)
            for report in results(sent):
                assert (names(report.committed), report.busy) == (["busy", "prompt"], [])
                assert [row.bytes for row in report.committed] == [report.bytes] * 2
            assert (prompt.version, busy.version) == (version, version)


def test_a_consumer_is_held_no_longer_than_its_own_timeout(endpoint):
    with Job(endpoint, consumers=2, timeout=3 * PATIENCE) as job:
        prompt, busy = job.consumer("prompt", timeout=1), job.consumer("busy")
        sent = job.start(job.producer.publish, WEIGHTS, version=1)
        assert_same(job.start(take, prompt).result(PATIENCE), WEIGHTS)
        prompt.close()
        take(busy)
        assert names(sent.result(PATIENCE).committed) == ["busy", "prompt"]


def test_a_publish_fails_at_its_deadline_if_the_busy_consumer_never_comes(endpoint):
    with Job(endpoint, consumers=2, timeout=1, accept_timeout=4) as job:
        prompt, _ = job.consumer("prompt"), job.consumer("busy")
        sent = job.start(job.producer.publish, WEIGHTS, version=1)
        take(prompt)
        assert not sent.done()
        with pytest.raises(weightsync.Error, match=r"1 of 2 consumers .* busy: it was busy"):
            sent.result(PATIENCE)
        sent = job.start(job.producer.publish, weights_of(SMALL, 2), version=2, consumers=1)
        assert_same(take(prompt), weights_of(SMALL, 2))
        assert names(sent.result(PATIENCE).committed) == ["prompt"]


def test_a_consumer_that_goes_after_the_offer_is_replaced_in_a_later_round(endpoint):
    with Job(endpoint, consumers=2, **IMPATIENT) as job:
        prompt, leaver = job.consumer("prompt"), job.consumer("leaver")
        sent = job.start(job.producer.publish, WEIGHTS, version=1)
        wait_until(lambda: job.status()["leaver"].step == "offered")
        leaver.close()
        take(prompt)
        assert_same(take(job.consumer("replacement")), WEIGHTS)
        assert names(sent.result(PATIENCE).committed) == ["prompt", "replacement"]


def test_a_consumer_that_holds_its_offer_is_still_waited_for(endpoint):
    with Job(endpoint, consumers=2, **IMPATIENT) as job:
        prompt, slow = job.consumer("prompt"), job.consumer("slow")
        sent = job.start(job.producer.publish, WEIGHTS, version=1)
        update = slow.poll(PATIENCE)
        update.hold(PATIENCE)
        taken = job.start(take, prompt)
        time.sleep(SLOW + 1)
        update.apply(weights_of(SMALL, 0))
        update.commit()
        assert_same(taken.result(PATIENCE), WEIGHTS)
        assert names(sent.result(PATIENCE).committed) == ["prompt", "slow"]


def test_a_delivery_in_the_background_does_not_hold_a_consumer_either(endpoint):
    with Job(endpoint, consumers=2, **IMPATIENT) as job:
        prompt = job.consumer("prompt")
        delivery = job.producer.publish(WEIGHTS, version=1, wait=False)
        assert_same(take(prompt), WEIGHTS)
        assert_same(take(job.consumer("late")), WEIGHTS)
        assert names(delivery.wait(PATIENCE).committed) == ["late", "prompt"]
        assert prompt.poll(0.7) is None
