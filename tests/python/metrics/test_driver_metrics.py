"""A driver's metrics and status, against HTTP servers that wrap real consumers."""

import json
import subprocess

import pytest
from prometheus_client import CollectorRegistry

import weightsync
from engine_server import Server, weights_for
from scraping import AWKWARD, PATIENCE, Scrape, eventually
from support import PROGRAM
from weightsync import metrics
from weightsync.integrations import Deadlines, Driver, EngineError


@pytest.fixture
def servers():
    both = Server("good", workers=2), Server(AWKWARD, workers=2)
    yield both
    for server in both:
        server.stop()


@pytest.fixture
def driver(servers, endpoint):
    with Driver([server.engine for server in servers], endpoint, required=1) as opened:
        yield opened


@pytest.fixture
def scrape(driver):
    registry = CollectorRegistry()
    metrics.export(driver, registry=registry)
    return lambda: Scrape(registry)


def refuse(handler):
    raise RuntimeError("out of order")


def update(driver, version):
    return driver.update(weights_for(version), version=version)


def status_of(endpoint, *flags):
    command = [PROGRAM, "status", "--endpoint", endpoint, "--timeout", str(PATIENCE), *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_metrics_add_up_the_reports(driver, scrape, endpoint):
    assert scrape().engine("good") == ("empty", None, 0)
    began = scrape().value("last_update_timestamp_seconds")
    reports = [update(driver, version) for version in (10, 20)]
    seen = scrape()
    assert {each.labels["endpoint"] for each in seen.samples} == {endpoint}
    assert seen.engine("good") == seen.engine(AWKWARD) == ("ready", 20, 0)
    assert seen.nonzero("updates_total", "result") == {"ok": 2}
    assert seen.nonzero("failures_total", "step") == {}
    assert seen.value("last_update_timestamp_seconds") > began
    engines = [engine for each in reports for engine in each.updated]
    for name, parts in {
        "stall_seconds_sum": [each.stall_seconds for each in reports],
        "sync_seconds_sum": [each.transfer.seconds for each in reports],
        "wire_bytes_total": [each.transfer.wire_bytes for each in reports],
        "tensor_bytes_total": [each.transfer.bytes for each in reports],
        "pause_seconds_sum": [each.pause_seconds for each in engines],
    }.items():
        assert seen.value(name) == pytest.approx(sum(parts)), name
    assert seen.value("pause_seconds_count") == seen.value("step_seconds_count", step="pause") == 4
    for bucket in seen.find("stall_seconds_bucket"):
        bound = float(bucket.labels["le"])
        assert bucket.value == sum(each.stall_seconds <= bound for each in reports)


@pytest.mark.parametrize(
    ("step", "state", "version"),
    [("pause", "ready", 1), ("transfer", "ready", 1), ("reset_cache", "paused", 3)],
)
def test_an_engine_that_fails_lags_until_it_has_recovered(
    servers, driver, scrape, step, state, version
):
    update(driver, 1)
    servers[1].before[step] = refuse
    for attempt in (2, 2, 3):
        update(driver, attempt)
    seen = scrape()
    assert seen.engine("good") == ("ready", 3, 0)
    assert seen.engine(AWKWARD) == (state, version, 2)
    assert seen.nonzero("failures_total", "step") == {step: 3}
    assert seen.nonzero("engine_failures_total", "engine") == {AWKWARD: 3}
    assert seen.nonzero("updates_total", "result") == {"ok": 1, "degraded": 3}
    assert list(seen.nonzero("engine_lag_seconds", "engine")) == [AWKWARD]
    assert bool(seen.nonzero("engine_paused_seconds", "engine")) == (state == "paused")
    servers[1].before.clear()
    update(driver, 4)
    assert scrape().engine(AWKWARD) == ("ready", 4, 0)
    assert not scrape().nonzero("engine_paused_seconds", "engine")


def test_a_worker_that_goes_between_updates_shows_at_once_and_stays_down(servers, driver, scrape):
    update(driver, 1)
    servers[1].consumers[1].close()
    eventually(lambda: scrape().engine(AWKWARD) == ("down", None, 0))
    servers[1].before["connect"] = refuse
    update(driver, 2)
    assert scrape().engine(AWKWARD) == ("down", None, 1)
    driver.engines.pop()
    assert not scrape().find("engine_state", engine=AWKWARD)


def test_an_update_that_too_few_take_has_failed_and_a_connect_is_no_update(servers, driver, scrape):
    for server in servers:
        server.before["connect"] = refuse
    with pytest.raises(EngineError):
        driver.connect()
    assert (scrape().engine("good"), scrape().value("stall_seconds_count")) == (
        ("down", None, 0),
        0,
    )
    with pytest.raises(EngineError):
        update(driver, 1)
    assert scrape().nonzero("updates_total", "result") == {"failed": 1}
    assert scrape().nonzero("failures_total", "step") == {"connect": 4}


def test_a_failure_of_the_trainer_is_counted_once_and_not_against_the_engines(driver, scrape):
    update(driver, 1)
    driver.pause()
    with pytest.raises(weightsync.InvalidError):
        driver.transfer({"a": "no tensor"}, version=2)
    driver.resume()
    seen = scrape()
    assert seen.nonzero("updates_total", "result") == {"ok": 1, "failed": 1}
    assert seen.nonzero("failures_total", "step") == {"trainer": 1}
    assert seen.nonzero("engine_failures_total", "engine") == {}
    assert (seen.engine("good"), seen.value("stall_seconds_count")) == (("ready", 1, 1), 2)


def test_a_pause_shows_while_it_lasts(driver, scrape, endpoint):
    def paused():
        consumers = json.loads(status_of(endpoint, "--json"))["consumers"]
        return [each["paused"] and each["paused_seconds"] > 0 for each in consumers]

    def states():
        return [line.split()[1] for line in status_of(endpoint).splitlines() if "good/" in line]

    driver.pause()
    assert states() == ["paused,empty"] * 2
    driver.transfer(weights_for(1), version=1)
    assert (scrape().engine("good"), paused()) == (("paused", 1, 0), [True] * 4)
    assert states() == ["paused"] * 2
    driver.resume()
    assert (scrape().engine("good"), paused()) == (("ready", 1, 0), [False] * 4)
    assert states() == ["ready"] * 2
    driver.pause()
    driver.resume()
    assert scrape().engine("good") == ("ready", 1, 0)
    assert scrape().nonzero("updates_total", "result") == {"ok": 1}


def test_an_engine_that_the_caller_steers_is_not_called_paused(servers, driver, scrape):
    servers[1].before["finish"] = refuse
    update(driver, 1)
    driver.connect()
    assert scrape().engine(AWKWARD)[0] == "paused"
    driver.deadlines = Deadlines(resume=None)
    servers[1].disconnect()
    eventually(lambda: len(driver.producer.status()) == 2)
    driver.connect()
    assert scrape().engine(AWKWARD)[0] == "empty"
    update(driver, 2)
    assert scrape().engine("good") == ("ready", 2, 0)


def test_updates_in_the_background_count_once_each_with_the_trainers_stall(servers, driver, scrape):
    servers[0].before["resume"] = lambda _: servers[0].released.wait(PATIENCE)
    pending = [driver.update(weights_for(1), version=1, wait=False)]
    eventually(lambda: "resume" in servers[0].steps)
    pending += [driver.update(weights_for(n), version=n, wait=False) for n in (2, 3, 4)]
    with pytest.raises(weightsync.InvalidError):
        driver.update({"a": "no tensor"}, version=5, wait=False)
    servers[0].released.set()
    eventually(lambda: all(each.done for each in pending))
    seen = scrape()
    results = seen.nonzero("updates_total", "result")
    assert (results["failed"], results["ok"] + results["superseded"]) == (1, 4)
    assert seen.value("stall_seconds_count") == 5
    assert seen.nonzero("failures_total", "step") == {"trainer": 1}


def test_a_restarted_engine_lags_until_it_is_healed_and_that_is_no_update(servers, driver, scrape):
    driver.update(weights_for(1), version=1, wait=False).wait()
    sent = scrape().value("wire_bytes_total")
    servers[1].before["transfer"] = lambda _: servers[1].released.wait(PATIENCE)
    servers[1].restart()
    eventually(lambda: scrape().engine(AWKWARD) == ("paused", None, 1))
    servers[1].released.set()
    eventually(lambda: scrape().engine(AWKWARD) == ("ready", 1, 0))
    seen = scrape()
    assert seen.engine("good") == ("ready", 1, 0)
    assert seen.nonzero("updates_total", "result") == {"ok": 1}
    assert (seen.value("stall_seconds_count"), seen.value("wire_bytes_total") > sent) == (1, True)
