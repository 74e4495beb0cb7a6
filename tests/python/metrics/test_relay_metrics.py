"""A relay's metrics, and those of an engine behind one."""

import pytest
from prometheus_client import CollectorRegistry

from engine_server import Client, Server, weights_for
from scraping import Scrape, eventually
from weightsync import Consumer, InvalidError, Producer, Relay, metrics
from weightsync.integrations import Driver


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def relay(endpoint):
    with Relay(endpoint, f"{endpoint}-site", name="site") as opened:
        yield opened


def test_a_relay_counts_what_it_sends_and_its_caller_still_gets_the_reports(
    endpoint, relay, registry
):
    def fail(batch):
        raise RuntimeError("out of order")

    metrics.export(relay, registry=registry)
    assert Scrape(registry).value("relay_version") is None
    with Producer(endpoint) as trainer, Consumer(relay.endpoint, name="gen") as consumer:
        trainer.publish(weights_for(5), version=5)
        consumer.poll().apply(weights_for(0))
        eventually(lambda: Scrape(registry).value("updates_total", result="ok"))
        [report] = eventually(relay.take_reports)
        seen = Scrape(registry)
        assert seen.value("relay_version") == seen.value("consumer_version", consumer="gen") == 5
        assert seen.value("wire_bytes_total") == report.wire_bytes > 0
        assert seen.value("sync_seconds_sum") == pytest.approx(report.seconds, abs=1e-6)
        assert seen.value("consumers_required") == 1
        assert not seen.find("stall_seconds_count")

        trainer.publish(weights_for(6), version=6)
        with pytest.raises(RuntimeError):
            consumer.poll().load(fail)
        eventually(relay.take_reports)
        seen = Scrape(registry)
        assert seen.nonzero("updates_total", "result") == {"ok": 1, "failed": 1}
        assert seen.nonzero("failures_total", "step") == {"transfer": 1}
        assert seen.nonzero("consumer_lag_versions", "consumer") == {"gen": 1}
    relay.close()
    assert Scrape(registry).samples == []


def test_a_closed_source_is_refused(relay, registry):
    relay.close()
    with pytest.raises(InvalidError, match="this Relay is closed"):
        metrics.export(relay, registry=registry)


def test_a_relay_counts_every_late_joiner_and_no_failure_for_a_version_that_none_wanted(
    endpoint, relay, registry
):
    metrics.export(relay, registry=registry)
    with Producer(endpoint) as trainer:
        for version in (1, 2):
            sent = trainer.publish(weights_for(version), version=version)
    for count in (1, 2, 3):
        with Consumer(relay.endpoint) as consumer:
            consumer.poll().apply(weights_for(0))
        eventually(lambda count=count: Scrape(registry).value("sync_seconds_count") == count)
    seen = Scrape(registry)
    assert seen.nonzero("updates_total", "result") == {"ok": 3, "superseded": 1}
    assert seen.nonzero("failures_total", "step") == {}
    assert seen.value("tensor_bytes_total") == 3 * sent.bytes


def test_an_engine_behind_a_relay_has_its_state_and_goes_down_with_that(endpoint, relay, registry):
    server = Server("far", 2, lambda url, name: Client(url, name=name, relay=relay.endpoint))
    try:
        with Driver([server.engine], endpoint) as driver:
            metrics.export(driver, registry=registry)
            driver.update(weights_for(1), version=1)
            eventually(lambda: Scrape(registry).engine("far") == ("ready", 1, 0))
            seen = Scrape(registry)
            assert seen.nonzero("consumers", "connection") == {"connected": 1}
            assert seen.value("consumer_lag_versions", consumer="far/1") == 0
            driver.pause()
            assert Scrape(registry).engine("far") == ("paused", 1, 0)
            driver.resume()
            relay.close()
            eventually(lambda: Scrape(registry).engine("far") == ("down", None, 0))
    finally:
        server.stop()
