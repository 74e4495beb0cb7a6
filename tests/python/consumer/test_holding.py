"""A consumer that takes its time over an update, and compares notes with its replica."""

import gc
import time
import weakref

import pytest
import torch

import weightsync
from job import IMPATIENT, SLOW, Job, results, shares_of, wait_until
from support import PATIENCE, SMALL, Link, assert_same, load_all, weights_of
from weightsync._tensors.shards import FixedShards

WEIGHTS = weights_of(SMALL, 1)


def test_holding_does_not_make_a_consumer_dirty(link):
    link.apply(WEIGHTS, weights_of(SMALL, 0))
    sent, update = link.offer(WEIGHTS)
    update.hold(60)
    assert update.find_unused([3, 1, 3]) == [1, 3]
    update.abort("no room")
    assert "no room" in str(sent.exception(PATIENCE))
    assert (link.consumer.state, link.consumer.version) == ("ready", 1)


@pytest.mark.parametrize("step", [weightsync.Update.begin, load_all])
def test_a_held_update_that_was_begun_or_read_leaves_it_dirty(step, link):
    _, update = link.offer(WEIGHTS)
    update.hold(60)
    step(update)
    update.abort()
    assert link.consumer.dirty


def test_a_poll_gives_a_held_update_again_and_it_waits_for_its_commit(link):
    sent, update = link.offer(WEIGHTS)
    update.hold(60)
    again, target = link.consumer.poll(0), weights_of(SMALL, 0)
    again.hold(60)
    update.apply(target)
    assert link.consumer.state == "updating"
    again.commit()
    assert len(sent.result(PATIENCE).committed) == 1
    assert_same(target, WEIGHTS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_everyone_outwaits_a_rank_that_holds(ranks, endpoint):
    def take(consumer, pause):
        update = consumer.poll(PATIENCE)
        update.hold(PATIENCE)
        time.sleep(pause)
        assert update.find_unused([]) == []
        for number, _ in enumerate(update.batches()):
            time.sleep(pause if number == 0 else 0)
        time.sleep(pause)
        update.report_loader(3, "they are repacked")
        update.commit()

    with Job(endpoint, ranks, chunk_size=256, **IMPATIENT) as job:
        slow, quick = job.replica("gen")
        taken = [job.start(take, slow, SLOW), job.start(take, quick, 0)]
        reports = results(job.publish(shares_of(WEIGHTS, ranks), version=1))
        results(taken)
    rows = [(row.loader_tensors, row.why_loader) for each in reports for row in each.committed]
    assert rows == [(3, "they are repacked")] * 2 * ranks


def test_a_hold_runs_out(endpoint):
    with Link(endpoint, IMPATIENT, IMPATIENT) as link:
        sent, update = link.offer(WEIGHTS)
        update.hold(0.1)
        load_all(update)
        assert "made no progress" in str(sent.exception(PATIENCE))


def test_what_the_loader_took_is_reported_for_one_update(link):
    sent, update = link.offer(WEIGHTS)
    update.report_loader(2, "a\nb")
    load_all(update)
    [first], [second] = (
        sent.result(PATIENCE).committed,
        link.apply(WEIGHTS, weights_of(SMALL, 0)).committed,
    )
    assert (first.loader_tensors, first.why_loader) == (2, "a\\x0ab")
    assert (second.loader_tensors, second.why_loader) == (0, "")


def test_a_replica_finds_its_unused_tensors_during_the_hook(endpoint):
    with Job(endpoint) as job:
        ranks, updates = job.replica("gen", 3), []
        weights = {f"w{index}": torch.ones(1) for index in range(20)}

        def find(*unused):
            pairs = zip(updates, unused, strict=True)
            found = results([job.start(update.find_unused, each) for update, each in pairs])
            return found, {each.step for each in job.producer.status()}

        def check(listing):
            job.invite_all(listing)
            updates.extend(rank.poll(PATIENCE) for rank in ranks)
            assert find(range(20), [19, 7, 8], [0, 7, 19]) == ([[7, 19]] * 3, {"offered"})
            assert find([1], [2], []) == ([[]] * 3, {"checked"})
            for update in updates:
                job.start(load_all, update)

        assert len(job.producer.publish(weights, version=1, before_offer=check).committed) == 3


def test_a_replica_finds_an_iterators_unused_tensors_after_reading(endpoint):
    def take(consumer, unused):
        update = consumer.poll(PATIENCE)
        update.hold(PATIENCE)
        load_all(update)
        found = [update._listing()[index].name for index in update.find_unused(unused)]
        update.commit()
        return found

    with Job(endpoint) as job:
        first, second = job.replica("gen")
        taken = [job.start(take, first, [0, 3]), job.start(take, second, [3])]
        job.producer.publish(iter(WEIGHTS.items()), version=1)
        assert results(taken) == [["steps"]] * 2


@pytest.mark.parametrize(
    "end", [weightsync.Consumer.close, lambda rank: rank.poll(PATIENCE).abort()]
)
def test_finding_ends_when_another_rank_fails(end, endpoint):
    with Job(endpoint, accept_timeout=10 * PATIENCE) as job:
        first, second = job.replica("gen")
        job.publish([WEIGHTS], version=1)
        finding = job.start(first.poll(PATIENCE).find_unused, [0])
        end(second)
        assert "rank 1 of replica gen (gen-1) failed" in str(finding.exception(PATIENCE))
        assert first.state == "empty"


def test_a_lone_consumer_shows_as_checked(link):
    _, update = link.offer(WEIGHTS)
    assert update.find_unused([]) == []
    wait_until(lambda: link.producer.status()[0].step == "checked")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda update: update.find_unused([4]), "no tensor 4 in an update of 4"),
        (lambda update: update.find_unused(["steps"]), "iterable of integers"),
        (lambda update: update.hold(-1), "cannot hold"),
        (lambda update: update.report_loader(-1, ""), "at least 0"),
    ],
)
def test_a_bad_argument_ends_the_update_before_any_write(call, message, link):
    sent, update = link.offer(WEIGHTS)
    with pytest.raises(weightsync.InvalidError, match=message):
        call(update)
    assert message in str(sent.exception(PATIENCE))
    assert link.consumer.state == "empty"


def test_a_staged_update_that_is_held_is_polled_again_and_awaits_its_commit(endpoint):
    with Link(endpoint, consumer={"apply": "atomic"}) as link:
        sent = link.thread.submit(link.producer.publish, WEIGHTS, version=1)
        update = link.consumer.poll(PATIENCE)
        update.hold(1)
        assert update.find_unused([0]) == [0]
        update = link.consumer.poll(0)
        update.load(lambda batch: None)
        assert link.consumer.version is None
        update.commit()
        assert (link.consumer.version, len(sent.result(PATIENCE).staged)) == (1, 1)


def test_apply_converts_floats_when_asked_to(link):
    target = {"w": torch.zeros(3, dtype=torch.bfloat16)}
    link.apply({"w": torch.ones(3)}, target, cast=True)
    assert target["w"].tolist() == [1, 1, 1]
    with pytest.raises(weightsync.MismatchError, match="cast"):
        link.apply({"w": torch.ones(3)}, target)


def test_fixed_shards_are_looked_at_once_and_not_kept_alive(link, monkeypatch):
    half = torch.zeros(2)
    target = FixedShards({"w": [weightsync.Shard(half, [4], [2])]})
    link.apply({"w": torch.ones(4)}, target)
    monkeypatch.setattr(link.consumer._receiver._targets, "_read_rows", None)
    link.apply({"w": torch.arange(4.0)}, target)
    assert half.tolist() == [2, 3]
    alive = weakref.ref(half)
    del half, target
    gc.collect()
    assert alive() is None
