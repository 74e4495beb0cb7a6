"""What a consumer may do with an update, and what state each ending leaves."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightsync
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
    produce,
    producer_on,
    weights_of,
)

MANY = {f"w{index}": (torch.float32, (250,)) for index in range(6)}


@pytest.fixture
def chunked(endpoint):
    with Link(endpoint, {"chunk_size": 1024}) as ends:
        yield ends


def test_polling_gives_none_until_there_is_an_offer_and_writes_nothing(link):
    assert link.consumer.poll(timeout=0) is None
    assert (link.consumer.state, link.consumer.version) == ("empty", None)
    sent, update = link.offer({"w": torch.ones(2, 3, dtype=torch.bfloat16)})
    assert (update.version, update.partial) == (1, False)
    assert update.tensors == [weightsync.TensorInfo("w", "bfloat16", (2, 3))]
    assert link.consumer.poll(timeout=0).version == 1
    assert (link.consumer.state, sent.done()) == ("empty", False)
    load_all(update)
    link.consumer.close()
    assert (link.consumer.state, link.consumer.version) == ("ready", 1)


def test_an_iterator_has_no_list_of_tensors(link):
    _, update = link.offer([("w", torch.ones(1))])
    assert update.tensors is None


def test_a_misspelt_name_fails_before_any_write(link):
    target = weights_of(SMALL, 0)
    link.apply(weights_of(SMALL, 1), target)
    weights = weights_of(SMALL, 2)
    weights["step"] = weights.pop("steps")
    sent, update = link.offer(weights)
    with pytest.raises(weightsync.MismatchError, match=r"not send steps; .* destination for step"):
        update.apply(target)
    assert isinstance(sent.exception(PATIENCE), weightsync.MismatchError)
    assert_same(target, weights_of(SMALL, 1))
    assert link.consumer.version == 1


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ({}, ["missing", "unexpected"]),
        ({"allow_missing": True}, ["unexpected"]),
        ({"allow_unexpected": True}, ["missing"]),
        ({"strict": False}, []),
    ],
    ids=str,
)
@pytest.mark.parametrize("odd", ["missing", "unexpected"])
def test_apply_is_strict_unless_told_otherwise(link, options, failing, odd):
    weights, target = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    (target if odd == "missing" else weights)[odd] = torch.ones(1)
    if odd in failing:
        with pytest.raises(weightsync.MismatchError, match=odd):
            link.apply(weights, target, **options)
    else:
        link.apply(weights, target, **options)
    assert target["w"].sum() == (0 if odd in failing else 2)


def test_an_adapter_is_a_partial_update_on_top_of_the_last_version(link, device):
    adapter = {"layer.0.lora_a": (torch.bfloat16, (2, 17))}
    target = weights_of(SMALL | adapter, 0, device)
    link.apply(weights_of(SMALL | adapter, 1, device), target)
    sent, update = link.offer(weights_of(adapter, 2, device), partial=True)
    assert update.partial
    update.apply(target)
    assert sent.result(PATIENCE).tensors == 1
    assert_same(target, weights_of(SMALL, 1) | weights_of(adapter, 2))
    assert link.consumer.version == 2


def test_a_consumer_takes_a_subset_by_name_and_pattern(link):
    weights = weights_of(SMALL, 1)
    sent, update = link.offer(weights)
    assert list(load_all(update, only=["layer.*", "steps"])) == list(SMALL)[1:]
    sent.result(PATIENCE)
    target = weights_of(SMALL, 0)
    link.apply(weights, target, only="steps")
    assert_same(target, weights_of(SMALL, 0) | {"steps": weights["steps"]})
    assert_same(link.load(weights), weights)


@pytest.mark.parametrize(
    ("only", "cause"),
    [("decoder.*", "matches none"), ([], "names no tensor"), (3, "must be a str")],
)
def test_a_subset_that_selects_nothing_is_an_error(link, only, cause):
    _, update = link.offer(weights_of(SMALL, 1))
    with pytest.raises(weightsync.Error, match=cause):
        load_all(update, only=only)


def test_an_exception_in_a_callback_reaches_the_report_and_leaves_dirt(peer, endpoint, device):
    batches = []

    def fail_on_the_second(batch):
        batches.append(batch)
        if len(batches) == 2:
            raise RuntimeError("100%s\nout of\0 pages \ud800")

    sent = peer.submit(produce, endpoint, MANY, (1, 2), device, chunk_size=1024)
    with consumer_on(endpoint, name="gen-1") as consumer:
        with pytest.raises(RuntimeError, match="out of"):
            consumer.poll().load(fail_on_the_second)
        assert (consumer.dirty, consumer.version) == (True, None)
        assert_same(load_all(consumer.poll()), weights_of(MANY, 2))
        assert (consumer.dirty, consumer.version) == (False, 2)
    failure, success = sent.result(PATIENCE)
    [failed] = failure.report.failed
    assert isinstance(failure, weightsync.PeerError)
    assert (failed.name, failure.report.committed) == ("gen-1", [])
    assert "RuntimeError: 100%s" in failed.reason
    assert "pages" in failed.reason
    assert failed.reason.isprintable()
    assert [consumer.name for consumer in success.committed] == ["gen-1"]


async def load_when_awaited(batch):
    pass


def load_when_iterated(batch):
    yield from batch


@pytest.mark.parametrize("loader", [load_when_awaited, load_when_iterated])
def test_a_callback_whose_body_never_runs_does_not_commit(link, loader):
    sent, update = link.offer(weights_of(SMALL, 1))
    with pytest.raises(weightsync.InvalidError, match="which load does not run"):
        update.load(lambda batch: loader(batch))
    assert link.consumer.version is None
    assert "which load does not run" in str(sent.exception(PATIENCE))


def test_a_block_commits_only_at_its_end(chunked):
    sent, update = chunked.offer(weights_of(MANY, 1))
    with update:
        batches = list(update.batches())
        assert (chunked.consumer.state, sent.done()) == ("updating", False)
    assert len(batches) > 1
    assert_same(dict(pair for batch in batches for pair in batch), weights_of(MANY, 1))
    assert (chunked.consumer.version, len(sent.result(PATIENCE).committed)) == (1, 1)


def fail_while_reading(update):
    with update:
        for _ in update.batches():
            raise OSError("the engine broke")


def fail_after_reading(update):
    with update:
        update.apply(weights_of(MANY, 0))
        raise OSError("the engine broke")


def leave_the_block_early(update):
    with update:
        next(update.batches())


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (fail_while_reading, "the engine broke"),
        (fail_after_reading, "the engine broke"),
        (leave_the_block_early, "before it had been read"),
    ],
)
def test_a_block_that_does_not_end_well_leaves_dirt(chunked, read, cause):
    sent, update = chunked.offer(weights_of(MANY, 1))
    with pytest.raises((OSError, weightsync.InvalidError), match=cause):
        read(update)
    assert chunked.consumer.dirty
    assert cause in sent.exception(PATIENCE).report.failed[0].reason


def test_a_loop_that_is_left_early_aborts(chunked):
    sent, update = chunked.offer(weights_of(MANY, 1))
    for _ in update.batches():
        break
    assert chunked.consumer.dirty
    assert "stopped reading" in str(sent.exception(PATIENCE))


@pytest.mark.parametrize("goes_on", [False, True])
def test_another_threads_close_waits_for_a_borrowed_batch(peer, endpoint, goes_on):
    sent = peer.submit(produce, endpoint, SMALL)
    with consumer_on(endpoint, device="cpu") as consumer, ThreadPoolExecutor(1) as thread:
        batches = consumer.poll().batches(borrow=True)
        batch = next(batches)
        thread.submit(consumer.close).result(PATIENCE)
        assert_same(dict(batch), weights_of(SMALL, 1))
        del batch
        if goes_on:
            with pytest.raises(weightsync.CancelledError):
                next(batches)
        batches.close()
        assert consumer.dirty
        assert "was closed" in str(sent.result(PATIENCE)[0])


def test_the_borrowers_own_close_does_not_wait(link):
    sent, update = link.offer(weights_of(SMALL, 1))
    batches = update.batches(borrow=True)
    next(batches)
    link.consumer.close()
    assert "was closed" in str(sent.exception(PATIENCE))


def test_begin_and_commit_may_be_separate_calls(link):
    target = weights_of(SMALL, 0)
    sent, update = link.offer(weights_of(SMALL, 1))
    update.begin()
    update.apply(target)
    assert link.consumer.version is None
    update.commit()
    update.abort("too late to matter")
    assert (link.consumer.version, sent.result(PATIENCE).failed) == (1, [])


def test_a_declined_update_leaves_the_version(link):
    link.load(weights_of(SMALL, 1))
    sent, update = link.offer(weights_of(SMALL, 2))
    update.abort("not now")
    assert "not now" in str(sent.exception(PATIENCE))
    assert link.consumer.version == 1


def test_an_old_update_cannot_touch_a_newer_one(link):
    sent, old = link.offer(weights_of(SMALL, 1))
    load_all(old)
    with pytest.raises(weightsync.InvalidError):
        load_all(old)
    sent.result(PATIENCE)
    _, new = link.offer(weights_of(SMALL, 2))
    old.abort()
    with pytest.raises(weightsync.InvalidError, match="version 1 ended at a later poll"):
        load_all(old)
    assert_same(load_all(new), weights_of(SMALL, 2))


def test_a_callback_may_read_the_state_but_not_poll(link):
    def callback(batch):
        assert link.consumer.state == "updating"
        link.consumer.poll(0)

    _, update = link.offer(weights_of(SMALL, 1))
    with pytest.raises(weightsync.InvalidError, match="its own callback"):
        update.load(callback)


@pytest.mark.parametrize("registered", [False, True], ids=["passed", "registered"])
def test_casts_happen_only_when_asked_and_match_pytorch(endpoint, device, registered):
    weights = {"w": torch.randn(1000, device=device) * 100, "n": torch.arange(3, device=device)}
    expected = {"w": weights["w"].bfloat16(), "n": weights["n"]}
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with Link(endpoint) as link, pytest.raises(weightsync.MismatchError, match="cast"):
        link.apply(weights, target)
    with Link(endpoint, consumer={"cast": True}) as link:
        link.producer.register(weights)
        link.apply(None if registered else weights, target)
    assert_same(target, expected)


def test_dtype_narrows_on_sending_except_where_told(endpoint, device):
    weights = {name: torch.randn(100, device=device) for name in ["w", "norm.w", "router"]}
    with Link(endpoint, {"dtype": torch.float16, "keep_dtype": ["norm.*", "router"]}) as link:
        assert_same(link.load(weights), weights | {"w": weights["w"].half()})


@pytest.mark.parametrize("source", ["mapping", "iterator", "registered"])
def test_verify_names_the_tensors_that_differ(peer, endpoint, device, source):
    target = weights_of(SMALL, 0, device)
    sent = peer.submit(produce, endpoint, SMALL, (1,), device, source)
    with consumer_on(endpoint) as consumer:
        consumer.poll().apply(target)
        consumer.verify(target)
        assert consumer.version == 1
        target["steps"] += 1
        target["embed.weight"].view(torch.int16)[49, 23] ^= 1
        with pytest.raises(weightsync.CorruptError) as caught:
            consumer.verify(target)
        assert (caught.value.names, consumer.dirty) == (("embed.weight", "steps"), True)
    sent.result(PATIENCE)


def test_a_report_lists_each_consumer_and_splits_the_time(peer, second_peer, endpoint):
    weights = weights_of(SMALL, 500)
    received = [
        process.submit(consume, endpoint, name=name)
        for name, process in [("a", peer), ("b", second_peer)]
    ]
    with (
        producer_on(endpoint, consumers=2, accept_grace=0.3) as producer,
        consumer_on(endpoint, name="idle") as idle,
    ):
        assert idle.poll(timeout=0.3) is None
        report = producer.publish(weights, version=500)
    assert [result.result(PATIENCE) for result in received] == [[packed(weights)]] * 2
    assert sorted((c.name, c.transport) for c in report.committed) == [("a", "shm"), ("b", "shm")]
    assert ([c.name for c in report.busy], report.failed) == (["idle"], [])
    size = sum(tensor.nbytes for tensor in weights.values())
    assert (report.version, report.tensors, report.bytes, report.wire_bytes) == (500, 4, size, size)
    parts = [report.waiting_seconds, report.planning_seconds, report.copying_seconds]
    assert min(parts) > 0
    assert report.seconds == pytest.approx(sum(parts))


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("given", [dict, overwriting])
def test_a_publish_may_ask_for_another_number_of_consumers(endpoint, given, wait):
    def publish(version, **options):
        sent = producer.publish(given(weights_of(SMALL, 1)), version=version, wait=wait, **options)
        return sent if wait else sent.wait()

    with ThreadPoolExecutor(1) as thread, producer_on(endpoint, consumers=3) as producer:
        received = thread.submit(consume, endpoint)
        assert len(publish(1, consumers=1).committed) == 1
        assert received.result(PATIENCE) == [packed(weights_of(SMALL, 1))]


def test_too_few_for_one_publish_fail_it_alone(endpoint):
    with Link(endpoint, {"accept_timeout": 3}) as link:
        sent, update = link.offer(weights_of(SMALL, 1), consumers=2)
        load_all(update)
        with pytest.raises(weightsync.TimeoutError, match="1 of 2 consumers committed version 1"):
            sent.result(PATIENCE)
        assert_same(link.load(weights_of(SMALL, 2)), weights_of(SMALL, 2))


@pytest.mark.parametrize("count", [0, -1, 65537, 1.5, "2"])
def test_a_bad_number_of_consumers_is_refused(endpoint, count):
    with (
        producer_on(endpoint) as producer,
        pytest.raises(weightsync.InvalidError, match=r"consumers must be (at|an integer)"),
    ):
        producer.publish(weights_of(SMALL, 1), version=1, consumers=count)


@pytest.mark.parametrize("way", ["mapping", "iterator", "snapshot"])
def test_a_keep_dtype_pattern_that_matches_nothing_fails_a_full_update(endpoint, way):
    weights = weights_of(SMALL, 1)
    with Link(endpoint, {"dtype": "bfloat16", "keep_dtype": ["layer.*", "*gaet*"]}) as link:
        given = iter(weights.items()) if way == "iterator" else weights
        sent = link.thread.submit(link.producer.publish, given, version=1, wait=way != "snapshot")
        if way == "iterator":
            with pytest.raises(weightsync.AbortedError):
                load_all(link.consumer.poll())
        with pytest.raises(weightsync.InvalidError, match=r'keep_dtype pattern "\*gaet\*"'):
            sent.result(PATIENCE)
        assert link.consumer.version is None
