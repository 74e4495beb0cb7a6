"""apply="atomic": versions arrive in a spare copy, and the engine takes them when it likes."""

import json
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightsync
from support import (
    PATIENCE,
    SMALL,
    Link,
    assert_same,
    consumer_on,
    load_all,
    produce,
    producer_on,
    run_python,
    weights_of,
)


@pytest.fixture
def ends(endpoint):
    with Link(endpoint, consumer={"apply": "atomic", "name": "gen"}) as link:
        yield link.producer, link.consumer


def only(version, *names):
    return {name: weights_of(SMALL, version)[name] for name in names}


def test_publishing_needs_no_poll_and_applying_no_producer(ends, device):
    producer, consumer = ends
    target = weights_of(SMALL, 0, device)
    addresses = [tensor.data_ptr() for tensor in target.values()]
    for version in (1, 2):
        report = producer.publish(weights_of(SMALL, version, device), version=version)
        assert ([each.name for each in report.staged], report.committed) == (["gen"], [])
        assert_same(target, weights_of(SMALL, version - 1))
        if version == 2:
            producer.close()
        consumer.poll(0).apply(target)
        assert_same(target, weights_of(SMALL, version))
        assert consumer.version == version
    assert [tensor.data_ptr() for tensor in target.values()] == addresses
    consumer.verify(target)


def test_a_bound_shard_is_all_that_is_sent(ends):
    producer, consumer = ends
    whole, part = torch.arange(4096.0).reshape(64, 64), torch.zeros(16, 64)
    target = {"w": weightsync.Shard(part, (64, 64), (32, 0))}
    consumer.bind(target, allow_unexpected=True)
    report = producer.publish({"w": whole, "other": torch.ones(9)}, version=1)
    assert report.staged[0].bytes == part.nbytes
    consumer.poll(0).apply(target, allow_unexpected=True)
    assert torch.equal(part, whole[32:48])


def test_what_was_not_staged_is_refused_before_any_write_and_staged_next_time(ends):
    producer, consumer = ends
    target = weights_of(SMALL, 0)
    consumer.bind(target, only="layer.*")
    producer.publish(weights_of(SMALL, 1), version=1)
    with pytest.raises(weightsync.InvalidError, match=r"version 1 was staged for .* embed\.weight"):
        consumer.poll(0).apply(target)
    assert consumer.state == "empty"
    assert_same(target, weights_of(SMALL, 0))
    producer.publish(weights_of(SMALL, 2), version=2)
    consumer.poll(0).apply(target)
    assert_same(target, weights_of(SMALL, 2))


def test_a_target_that_did_not_match_does_not_keep_versions_from_being_staged(ends):
    producer, consumer = ends
    producer.publish(weights_of(SMALL, 1), version=1)
    with pytest.raises(weightsync.MismatchError, match="misspelt"):
        consumer.poll(0).apply({"misspelt": torch.zeros(1)})
    producer.publish(weights_of(SMALL, 2), version=2)
    assert_same(load_all(consumer.poll(0)), weights_of(SMALL, 2))


def test_binding_nothing_goes_back_to_whole_tensors(ends):
    producer, consumer = ends
    consumer.bind({"w": weightsync.Shard(torch.zeros(2), (4,), (0,))})
    producer.publish({"w": torch.ones(4)}, version=1)
    with pytest.raises(weightsync.InvalidError, match="bind nothing"):
        load_all(consumer.poll(0))
    consumer.bind({})
    producer.publish({"w": torch.ones(4)}, version=2)
    assert_same(load_all(consumer.poll(0)), {"w": torch.ones(4)})


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("released", [False, True])
def test_partial_updates_that_were_skipped_add_up(ends, bound, released):
    producer, consumer = ends
    target = weights_of(SMALL, 0)
    consumer.bind(target if bound else {})
    producer.publish(weights_of(SMALL, 1), version=1)
    consumer.poll(0).apply(target)
    if released:
        consumer.release()
    producer.publish(only(2, "steps", "layer.0.weight"), version=2, partial=True)
    producer.publish(iter(only(3, "steps").items()), version=3, partial=True)
    update = consumer.poll(0)
    assert (update.version, update.partial) == (3, True)
    assert {tensor.name for tensor in update.tensors} == {"steps", "layer.0.weight"}
    update.apply(target)
    assert_same(target, weights_of(SMALL, 1) | only(2, "layer.0.weight") | only(3, "steps"))


def test_a_partial_update_mends_an_engine_that_lacks_its_base(ends):
    producer, consumer = ends
    producer.publish(weights_of(SMALL, 1), version=1)
    load_all(consumer.poll(0))
    producer.publish(only(2, "steps"), version=2, partial=True)
    with pytest.raises(ZeroDivisionError):
        consumer.poll(0).load(lambda batch: 1 / 0)
    assert consumer.dirty
    producer.publish(only(3, "embed.weight"), version=3, partial=True)
    update = consumer.poll(0)
    assert not update.partial
    assert_same(load_all(update), weights_of(SMALL, 1) | only(2, "steps") | only(3, "embed.weight"))


def test_a_partial_update_can_untie_two_names(ends):
    producer, consumer = ends
    shared = torch.ones(5)
    producer.publish({"embed": shared, "head": shared}, version=1)
    producer.publish({"embed": shared * 2, "head": shared}, version=2, partial=True)
    assert_same(load_all(consumer.poll(0)), {"embed": shared * 2, "head": shared})


def test_the_model_may_change_between_versions(ends):
    producer, consumer = ends
    for version, size in enumerate((10, 600_000, 10, 10, 300_000), 1):
        weights = {f"w{index}": torch.rand(size) for index in range(version)}
        producer.publish(weights if version % 3 else iter(weights.items()), version=version)
        assert_same(load_all(consumer.poll(0)), weights)


def test_a_late_joiner_stages_the_snapshot_once(endpoint):
    with producer_on(endpoint) as producer:
        producer.publish(weights_of(SMALL, 1), version=1, wait=False)
        for _ in range(2):
            with consumer_on(endpoint, apply="atomic") as consumer:
                assert_same(load_all(consumer.poll()), weights_of(SMALL, 1))
                assert consumer.poll(0.7) is None


def test_fp8_arrives_as_it_does_in_place(endpoint):
    weights = {"proj.weight": torch.randn(130, 257)}
    with Link(endpoint, {"fp8": "*.weight"}) as link:
        expected = link.load(weights)
    with Link(endpoint, {"fp8": "*.weight"}, {"apply": "atomic"}) as link:
        for _ in range(2):
            target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
            link.apply(weights, target)
            assert_same(target, expected)


def test_a_failed_transfer_is_logged_and_leaves_the_old_version(endpoint, caplog):
    def failing():
        yield from only(2, "embed.weight").items()
        raise ArithmeticError("the loss is NaN")

    with Link(endpoint, {"chunk_size": 256}, {"apply": "atomic"}) as link:
        target = weights_of(SMALL, 0)
        link.apply(weights_of(SMALL, 1), target)
        with pytest.raises(ArithmeticError):
            link.producer.publish(failing(), version=2)
        deadline = time.monotonic() + PATIENCE
        with caplog.at_level(logging.WARNING, "weightsync"):
            while "version 2 was not staged" not in caplog.text:
                assert link.consumer.poll(0.01) is None
                assert time.monotonic() < deadline
        assert link.consumer.version == 1
        assert_same(target, weights_of(SMALL, 1))


def test_a_wrong_key_surfaces_from_poll(tmp_path):
    for name in ("right", "wrong"):
        run_python("-m", "weightsync", "keygen", tmp_path / name)
    with (
        producer_on("tcp://127.0.0.1:0", key_file=tmp_path / "right") as producer,
        consumer_on(producer.endpoint, key_file=tmp_path / "wrong", apply="atomic") as consumer,
        pytest.raises(weightsync.Error, match="authentication failed"),
    ):
        consumer.poll()


def standings(endpoint):
    survey = json.loads(run_python("-m", "weightsync", "status", "--json", "--endpoint", endpoint))
    return [(row["state"], row["version"], row["lag_versions"]) for row in survey["consumers"]]


def test_status_gives_the_version_that_the_engine_serves(ends, endpoint):
    producer, consumer = ends
    producer.publish(weights_of(SMALL, 1), version=1)
    load_all(consumer.poll(0))
    producer.publish(weights_of(SMALL, 2), version=2)
    assert standings(endpoint) == [("ready", 1, 1)]


def test_status_shows_a_lag_for_an_engine_that_has_staged_but_serves_nothing(ends, endpoint):
    producer, consumer = ends
    for version in (1, 2):
        producer.publish(weights_of(SMALL, version), version=version)
    assert standings(endpoint) == [("empty", None, 2)]
    with pytest.raises(ZeroDivisionError):
        consumer.poll(0).load(lambda batch: 1 / 0)
    deadline = time.monotonic() + PATIENCE
    while (rows := standings(endpoint))[0][0] != "dirty":
        assert time.monotonic() < deadline
    assert rows == [("dirty", None, 1)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_use_the_consumer_or_harm_it(ends):
    producer, consumer = ends
    producer.publish(weights_of(SMALL, 1), version=1)
    if (child := os.fork()) == 0:
        try:
            consumer.poll(0)
        except weightsync.InvalidError:
            consumer.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(load_all(consumer.poll(0)), weights_of(SMALL, 1))


def test_the_ranks_of_a_replica_may_be_threads(endpoint):
    def serve(rank):
        settings = {"apply": "atomic", "replica": "tp", "rank": rank, "world_size": 2}
        target = {"w": weightsync.Shard(part := torch.zeros(2), (4,), (2 * rank,))}
        with consumer_on(endpoint, **settings) as consumer:
            consumer.bind(target)
            consumer.poll().apply(target)
            return consumer.version, part.tolist()

    with producer_on(endpoint, consumers=2) as producer, ThreadPoolExecutor(2) as threads:
        served = threads.map(serve, range(2))
        assert len(producer.publish({"w": torch.arange(4.0)}, version=7).staged) == 2
        assert list(served) == [(7, [0, 1]), (7, [2, 3])]


def test_a_spare_on_the_gpu_needs_one(endpoint):
    with pytest.raises(weightsync.SettingsError, match="spare_device = cuda needs a GPU"):
        consumer_on(endpoint, apply="atomic", spare_device="cuda", device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("spare", ["cuda", "cpu"])
def test_staging_leaves_a_capture_alone_and_the_graph_reads_the_new_values(endpoint, peer, spare):
    target = weights_of(SMALL, 0, "cuda")
    copy = torch.empty_like(target["steps"])
    graph = torch.cuda.CUDAGraph()
    with consumer_on(endpoint, apply="atomic", spare_device=spare) as consumer:
        consumer.bind(target)
        with torch.cuda.graph(graph):
            copy.copy_(target["steps"])
            reports = peer.submit(produce, endpoint, SMALL, (1, 2), "cuda").result(PATIENCE)
        assert [len(report.staged) for report in reports] == [1, 1]
        consumer.poll(0).apply(target)
        graph.replay()
        assert_same({"steps": copy}, only(2, "steps"))
        assert_same(target, weights_of(SMALL, 2))
