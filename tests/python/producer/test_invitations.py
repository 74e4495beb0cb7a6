"""A caller that chooses who takes part in an update, watches them, and drops them."""

import threading
import time

import pytest
import torch

import weightsync
from job import IMPATIENT, SLOW, Job, results, shares_of, wait_until
from support import PATIENCE, SMALL, assert_same, weights_of

WEIGHTS = weights_of(SMALL, 1)


def take(consumer):
    target = weights_of(SMALL, 0)
    consumer.poll(PATIENCE).apply(target)
    assert_same(target, WEIGHTS)


def names(rows):
    return sorted(row.name for row in rows)


@pytest.fixture
def job(endpoint):
    with Job(endpoint) as made:
        yield made


@pytest.mark.parametrize("way", [dict, lambda weights: iter(weights.items())], ids=["list", "add"])
def test_only_the_invited_are_offered_the_update(way, job):
    invited, other = job.consumer("invited"), job.consumer("other")
    calls = []

    def invite(listing):
        calls.append((threading.get_ident(), [each.step for each in job.producer.status()]))
        job.producer.invite(job.ids("invited"))
        assert (job.status()["invited"].step, job.status()["other"].step) == ("offered", "none")

    taken = job.start(take, invited)
    report = job.producer.publish(way(WEIGHTS), version=1, before_offer=invite)
    taken.result(PATIENCE)
    assert calls == [(threading.get_ident(), ["none", "none"])]
    assert (names(report.committed), report.failed, report.busy) == (["invited"], [], [])
    assert other.poll(0) is None
    assert job.status()["invited"][1:] == ("invited", "connected", "ready", 1, "none", "")
    assert job.status()["other"][1:] == ("other", "connected", "empty", None, "none", "")


def test_the_listing_changes_with_the_names_dtypes_and_shapes(job):
    listings = []
    other = WEIGHTS | {"steps": torch.zeros(2)}
    for weights in WEIGHTS, weights_of(SMALL, 2), other, iter(WEIGHTS.items()):
        with pytest.raises(weightsync.Error, match="no consumer was invited"):
            job.producer.publish(weights, version=1, before_offer=listings.append)
    assert 0 != listings[0] == listings[1] != listings[2]
    assert listings[3] == 0


def test_the_hook_is_not_called_for_weights_that_cannot_be_sent(job):
    calls = []
    with pytest.raises(weightsync.InvalidError, match="meta device"):
        job.producer.publish(
            {"w": torch.empty(1, device="meta")}, version=1, before_offer=calls.append
        )
    with pytest.raises(weightsync.InvalidError, match="publish a full update first"):
        job.producer.publish(WEIGHTS, version=1, partial=True, before_offer=calls.append)
    with pytest.raises(weightsync.UnsupportedError, match="wait=True"):
        job.producer.publish(WEIGHTS, version=1, wait=False, before_offer=calls.append)
    with pytest.raises(weightsync.InvalidError, match="no update to invite to"):
        job.producer.invite([1])
    with pytest.raises(weightsync.InvalidError, match="negative or too large"):
        job.producer.drop([-1], "why")
    assert calls == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_consumers_and_ranks_outwait_a_slow_hook(ranks, endpoint):
    with Job(endpoint, ranks, **IMPATIENT) as job:
        taken = [job.start(take, consumer) for consumer in job.replica("gen")]
        calls = []

        def invite(listing):
            calls.append(listing)
            job.invite_all(listing)
            time.sleep(SLOW)

        reports = results(job.publish(shares_of(WEIGHTS, ranks), version=1, before_offer=invite))
        results(taken)
        assert [names(report.committed) for report in reports] == [["gen-0", "gen-1"]] * ranks
        assert len(calls) == 1


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_the_hook_fails_every_rank_and_harms_nothing(kind, endpoint):
    with Job(endpoint, 2) as job:
        consumer, shares = job.consumer("gen"), shares_of(WEIGHTS, 2)
        updates = []

        def fail(listing):
            job.invite_all(listing)
            updates.append(consumer.poll(PATIENCE))
            raise kind("the engine is away")

        first, second = job.publish(shares, version=1, before_offer=fail)
        assert isinstance(first.exception(PATIENCE), kind)
        assert f"{kind.__name__}: the engine is away" in str(second.exception(PATIENCE))
        wait_until(lambda: job.status()["gen"].state == "empty")
        with pytest.raises(weightsync.AbortedError, match="the engine is away"):
            updates[0].apply(weights_of(SMALL, 0))

        sent = job.publish(shares, version=1, before_offer=job.invite_all)
        take(consumer)
        assert [names(report.committed) for report in results(sent)] == [["gen"]] * 2


def test_an_iterator_is_run_to_its_end_after_the_hook_has_failed(job):
    items = iter(WEIGHTS.items())
    with pytest.raises(ZeroDivisionError):
        job.producer.publish(items, version=1, before_offer=lambda listing: 1 / 0)
    assert list(items) == []


def test_an_invitee_that_is_not_awaited_is_left_behind(endpoint):
    with Job(endpoint, accept_grace=0, accept_timeout=10 * PATIENCE) as job:
        ready = job.consumer("ready")
        job.consumer("busy")

        def invite(listing):
            job.producer.invite(job.ids("ready"))
            job.producer.invite(job.ids("busy"), awaited=False)

        sent = job.publish([WEIGHTS], version=1, before_offer=invite)
        take(ready)
        [report] = results(sent)
        assert (names(report.committed), names(report.busy)) == (["ready"], ["busy"])


@pytest.mark.parametrize("end", ["closes", "refuses", "is dropped"])
def test_a_replica_that_loses_a_rank_does_not_hold_up_another(end, endpoint):
    with Job(endpoint, accept_timeout=10 * PATIENCE) as job:
        healthy, (first, second) = job.consumer("healthy"), job.replica("gen")
        sent = job.publish([WEIGHTS], version=1, before_offer=job.invite_all)
        taken = [job.start(take, healthy), job.start(take, first)]
        wait_until(lambda: job.status()["gen-0"].step == "reading")
        if end == "closes":
            second.close()
        elif end == "refuses":
            second.poll(PATIENCE).abort("no room")
        else:
            job.producer.drop(job.ids("gen-1"), "too late")
        [report] = results(sent)
        assert (names(report.committed), names(report.failed)) == (["healthy"], ["gen-0", "gen-1"])
        assert "rank 1 of replica gen" in str(taken[1].exception(PATIENCE))
        assert first.state == "empty"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_drop_stops_a_transfer_and_the_status_says_what_it_left(ranks, transport, endpoint):
    with Job(endpoint, ranks, timeout=10 * PATIENCE, transport=transport, chunk_size=256) as job:
        consumer = job.consumer("gen")
        sent = job.publish(shares_of(WEIGHTS, ranks), version=1)
        batches = consumer.poll(PATIENCE).batches()
        next(batches)
        job.producer.drop(job.ids(), "the deadline passed")
        for rank in sent:
            assert [each.reason for each in rank.exception(PATIENCE).report.failed] == [
                "the deadline passed"
            ]
        wait_until(lambda: job.status()["gen"].state != "updating")
        assert job.status()["gen"][3:] == ("dirty", None, "none", "the deadline passed")
        with pytest.raises(weightsync.AbortedError, match="the deadline passed"):
            next(batches)


def test_a_drop_ends_one_poll(job):
    consumer = job.consumer("gen")
    waiting = job.start(consumer.poll, PATIENCE)
    # Nothing shows when the poll has begun.
    wait_until(lambda: job.producer.drop(job.ids(), "give up") or waiting.done())
    assert isinstance(waiting.exception(), weightsync.AbortedError)
    assert str(waiting.exception()) == "give up"

    job.producer.drop(job.ids(), "give up")
    sent = job.publish([WEIGHTS], version=1)
    wait_until(lambda: consumer.poll(0))
    take(consumer)
    assert names(results(sent)[0].committed) == ["gen"]
