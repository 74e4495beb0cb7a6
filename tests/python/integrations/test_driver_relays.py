"""The driver, with one engine behind a relay and one beside it."""

import time

import pytest

from engine_server import CheckingClient, Server, weights_for
from scraping import eventually
from weightsync import Producer, Relay
from weightsync.integrations import Driver
from weightsync.integrations._driver import fleet

STEPS = ["connect", "check", "pause", "transfer", "finish", "reset_cache", "set_version", "resume"]


@pytest.fixture
def near():
    server = Server("near", 1, CheckingClient)
    yield server
    server.stop()


@pytest.fixture
def far(endpoint):
    site = endpoint + "-site"
    server = Server("far", 2, lambda url, name: CheckingClient(url, name=name, relay=site))
    server.relay = Relay(endpoint, site, name="site")
    yield server
    server.stop()
    server.relay.close()


@pytest.fixture
def driver(near, far, endpoint):
    with Driver([near.engine, far.engine], endpoint, required=0) as opened:
        yield opened


def update(driver, version, form=dict, **options):
    return driver.update(form(weights_for(version)), version=version, **options)


def connected_names(driver):
    return [row.name for row in driver.producer.status() if row.connection == "connected"]


def assert_serve(version, *servers):
    for server in servers:
        assert (server.is_paused, server.version) == (False, version)
        assert server.holds(version)


def test_an_engine_behind_a_relay_takes_the_same_steps_and_every_kind_of_update(driver, near, far):
    report = update(driver, 1)
    assert far.steps == near.steps == STEPS
    assert sorted(row.name for row in report.transfer.committed) == ["far/0", "far/1", "near/0"]
    assert [row.name for row in report.transfer.staged] == ["site"]
    assert update(driver, 2).failed == []
    assert update(driver, 3, partial=True).failed == []
    assert update(driver, 4, lambda weights: iter(weights.items())).failed == []
    assert_serve(4, near, far)
    assert far.steps.count("connect") == 1


def test_it_refuses_wrong_names_before_it_is_paused(driver, near, far):
    far.weights[1]["extra"] = far.weights[1]["a"].copy()
    (failed,) = update(driver, 1).failed
    assert (failed.name, failed.step, far.steps) == ("far", "check", ["connect", "check"])
    assert "it lacks extra" in failed.reason
    assert_serve(1, near)


def test_it_resumes_with_its_old_version_if_the_trainer_fails_first(driver, near, far):
    update(driver, 1)

    def failing():
        yield "a", weights_for(2)["a"]
        raise RuntimeError("out of order")

    with pytest.raises(RuntimeError):
        driver.update(failing(), version=2)
    assert_serve(1, near, far)
    update(driver, 3)
    assert_serve(3, near, far)


def test_a_dead_relay_fails_only_its_engine_until_it_is_back(driver, near, far, endpoint):
    update(driver, 1)
    far.before["transfer"] = lambda _: far.relay.close()
    far.idle_ranks = 0, 1
    (failed,) = update(driver, 2).failed
    assert (failed.name, failed.step) == ("far", "transfer")
    assert "its relay site failed" in failed.reason
    far.before, far.idle_ranks = {}, ()
    (failed,) = update(driver, 3).failed
    assert (failed.step, "the relay runs" in failed.reason) == ("connect", True)
    assert_serve(3, near)

    far.relay = Relay(endpoint, far.engine.relay, name="site")
    eventually(lambda: "site" in connected_names(driver))
    (failed,) = update(driver, 4, partial=True).failed
    assert "needs a full update" in failed.reason
    assert update(driver, 5).failed == []
    assert_serve(5, near, far)


def test_a_version_that_the_relay_still_offers_is_not_taken_for_the_drivers(far, endpoint):
    with Producer(endpoint) as earlier:
        earlier.publish(weights_for(9), version=9)
    with Driver([far.engine], endpoint) as driver:
        driver.connect()
        while [row.step for row in far.relay.status()] != ["offered"] * 2:
            time.sleep(0.01)
        update(driver, 1)
    assert_serve(1, far)


def test_an_engine_stays_marked_as_paused_when_its_relay_dies(driver, far):
    far.before["finish"] = lambda _: 1 / 0
    update(driver, 1)
    far.relay.close()
    eventually(lambda: "site" not in connected_names(driver))
    update(driver, 2)
    assert far.is_paused
    assert list(driver.producer._paused_since) == ["far"]


def test_a_dead_relay_is_waited_for_only_once(driver, far, endpoint, monkeypatch):
    monkeypatch.setattr(fleet, "_RELAY_SECONDS", 0.2)
    far.relay.close()
    with Relay(endpoint, endpoint + "-other", name="other"):
        eventually(lambda: "other" in connected_names(driver))
        for version in (1, 2, 3):
            assert [each.step for each in update(driver, version).failed] == ["connect"]
    assert far.steps.count("connect") == 1


@pytest.mark.parametrize("apply", ["in-place", "atomic"])
def test_an_engine_catches_up_from_the_snapshot_once_its_relay_is_back(near, far, endpoint, apply):
    options = {"required": 1, "engine_settings": {"apply": apply}}
    with Driver([near.engine, far.engine], endpoint, **options) as driver:
        assert update(driver, 1, wait=False).wait().failed == []
        assert_serve(1, near, far)
        far.relay.close()
        eventually(lambda: "site" not in connected_names(driver))
        assert [each.name for each in update(driver, 2, wait=False).wait().failed] == ["far"]
        assert_serve(1, far)
        far.relay = Relay(endpoint, far.engine.relay, name="site")
        eventually(lambda: (far.version, far.is_paused) == (2, False))
        assert_serve(2, near, far)
