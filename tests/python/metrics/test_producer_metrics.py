"""A producer's metrics, and what holds for every export."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry

import weightsync
from engine_server import weights_for
from scraping import AWKWARD, PATIENCE, Scrape, eventually
from weightsync import metrics
from weightsync.metrics import _tally


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def producer(endpoint, registry):
    with weightsync.Producer(endpoint, accept_timeout=PATIENCE, accept_grace=0) as opened:
        metrics.export(opened, registry=registry)
        yield opened


@pytest.fixture
def join(producer):
    with ExitStack() as stack:

        def join(name):
            count = len(producer.status())
            consumer = stack.enter_context(weightsync.Consumer(producer.endpoint, name=name))
            eventually(lambda: len(producer.status()) > count)
            return consumer

        yield join


def send(producer, consumer, version):
    with ThreadPoolExecutor() as pool:
        received = pool.submit(lambda: consumer.poll().apply(weights_for(0)))
        report = producer.publish(weights_for(version), version=version)
        received.result()
    return report


def test_a_consumer_that_misses_updates_lags_under_its_own_name(producer, registry, join):
    steady, _ = join("steady"), join(AWKWARD)
    assert Scrape(registry).value("version") is None
    reports = [send(producer, steady, version) for version in (5, 6)]
    seen = Scrape(registry)
    assert (seen.value("version"), seen.value("versions_published")) == (6, 2)
    assert seen.nonzero("consumers", "connection") == {"connected": 2}
    assert seen.nonzero("consumer_version", "consumer") == {"steady": 6}
    assert seen.nonzero("consumer_lag_versions", "consumer") == {AWKWARD: 2}
    assert seen.find("consumer_info", consumer="steady", state="ready", transport="shm")
    assert seen.nonzero("updates_total", "result") == {"degraded": 2}
    assert seen.nonzero("failures_total", "step") == {"accept": 2}
    assert seen.value("wire_bytes_total") == sum(each.wire_bytes for each in reports) > 0
    assert seen.value("stall_seconds_sum") >= seen.value("sync_seconds_sum") > 0


def test_each_failure_is_counted_at_its_step(producer, registry, join):
    def fail(batch):
        raise RuntimeError("out of order")

    with pytest.raises(weightsync.InvalidError):
        producer.publish({"a": "no tensor"}, version=1)
    consumer = join("failing")
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: consumer.poll().load(fail))
        with pytest.raises(weightsync.PeerError):
            producer.publish(weights_for(1), version=1)
    with weightsync.Producer(f"{producer.endpoint}-2", accept_timeout="50ms") as alone:
        metrics.export(alone, name="alone", registry=registry)
        with pytest.raises(weightsync.TimeoutError):
            alone.publish(weights_for(1), version=1)
        seen = Scrape(registry)
    own = {"endpoint": producer.endpoint}
    assert seen.nonzero("failures_total", "step", **own) == {"trainer": 1, "transfer": 1}
    assert seen.nonzero("failures_total", "step", endpoint="alone") == {"accept": 1}
    assert seen.nonzero("updates_total", "result", **own) == {"failed": 2}
    assert seen.value("sync_seconds_count", **own) == 0


def test_a_snapshot_that_nobody_waits_for_is_counted(producer, registry, join):
    for version in (1, 2):
        producer.publish(weights_for(version), version=version, wait=False)
    eventually(lambda: Scrape(registry).value("updates_total", result="superseded"))
    join("busy")
    join("late").poll().apply(weights_for(0))
    eventually(lambda: Scrape(registry).value("updates_total", result="ok"))
    seen = Scrape(registry)
    assert seen.nonzero("updates_total", "result") == {"superseded": 1, "ok": 1}
    assert (seen.value("stall_seconds_count"), seen.value("sync_seconds_count")) == (2, 1)


def test_consumers_series_are_bounded_and_show_the_worst(producer, registry, join, monkeypatch):
    steady, _ = join("twin"), join("twin")
    send(producer, steady, 1)
    assert Scrape(registry).value("consumer_lag_versions") == 1
    monkeypatch.setattr(_tally, "MOST_CONSUMERS", 2)
    send(producer, join("ahead"), 2)
    join("behind")
    seen = Scrape(registry)
    assert {each.labels["consumer"] for each in seen.find("consumer_info")} == {"twin", "behind"}
    assert seen.value("consumers", connection="connected") == 4


def test_an_export_ends_with_its_source_and_does_not_keep_that_alive(endpoint, registry):
    for end in (weightsync.Producer.close, lambda _: None):
        producer = weightsync.Producer(endpoint)
        metrics.export(producer, name="line\nbreak \udcff", registry=registry)
        assert Scrape(registry).find("versions_published", endpoint="line\nbreak \\udcff")
        end(producer)
        del producer
        gc.collect()
        assert Scrape(registry).samples == []


def test_a_rank_above_0_exports_only_its_stall(endpoint, registry):
    with (
        weightsync.Producer(endpoint, rank=0, world_size=2),
        weightsync.Producer(endpoint, rank=1, world_size=2) as second,
    ):
        metrics.export(second, registry=registry)
        names = {each.name.rpartition("_")[0] for each in Scrape(registry).samples}
    assert names == {"weightsync_stall_seconds"}


def test_bad_arguments_are_refused(producer, registry):
    with weightsync.Producer(f"{producer.endpoint}-2") as other:
        for source, options, words in [
            (producer, {}, "exported already"),
            ("my-run", {}, "a Producer, a Driver or a Relay"),
            (other, {"name": ""}, "some text"),
            (other, {"name": producer.endpoint}, "give another name="),
            (other, {"registry": 9400}, "CollectorRegistry"),
        ]:
            with pytest.raises(weightsync.InvalidError, match=words):
                metrics.export(source, **{"registry": registry} | options)


def test_only_an_export_needs_the_client_and_it_opens_no_socket(endpoint):
    code = f"""
import os, sys, weightsync, weightsync.integrations, weightsync.metrics
producer = weightsync.Producer({endpoint!r})
assert "prometheus_client" not in sys.modules
sys.modules["prometheus_client"] = None
try:
    weightsync.metrics.export(producer)
except weightsync.UnsupportedError as error:
    print(error)
del sys.modules["prometheus_client"]
descriptors = os.listdir("/proc/self/fd")
weightsync.metrics.export(producer)
assert os.listdir("/proc/self/fd") == descriptors
assert b"weightsync_updates_total" in sys.modules["prometheus_client"].generate_latest()
"""
    said = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    assert b"pip install prometheus-client" in said
