"""Engines, relays and trainers that restart at the worst moments of an update."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_server import PATIENCE, CheckingClient, Client, Server, weights_for
from scraping import eventually
from weightsync import AbortedError, Relay
from weightsync.integrations import Deadlines, Driver


class KnowingClient(CheckingClient):
    """It can tell a restart from the death of its relay."""

    is_new = False

    def has_restarted(self, deadline):
        return self.is_new


@pytest.fixture
def start(endpoint):
    started = []

    def start(client, is_relayed):
        site = endpoint + "-site" if is_relayed else None
        server = Server("engine", 2, lambda url, name: client(url, name=name, relay=site))
        server.relay = Relay(endpoint, site) if is_relayed else None
        started.append(server)
        return server

    yield start
    for server in started:
        server.stop()
        if server.relay:
            server.relay.close()


@pytest.fixture(params=["in-place", "atomic"])
def drive(request, endpoint):
    settings = {"required": 0, "engine_settings": {"apply": request.param}}
    return lambda server: Driver([server.engine], endpoint, **settings)


def await_loss(driver):
    def workers():
        return [row for row in driver.producer.status() if row.name.startswith("engine/")]

    eventually(lambda: all(row.connection == "lost" for row in workers()))


@pytest.mark.parametrize("is_relayed", [False, True])
@pytest.mark.parametrize("client", [CheckingClient, KnowingClient])
def test_an_engine_that_restarts_after_its_transfer_is_not_given_the_version(
    start, drive, client, is_relayed
):
    server = start(client, is_relayed)

    def restart(_):
        server.restart()
        server.engine.is_new = True
        await_loss(driver)

    with drive(server) as driver:
        server.before["reset_cache"] = restart
        report = driver.update(weights_for(1), version=1)
        assert ([each.step for each in report.failed], server.version) == (["set_version"], None)
        assert "restart" in report.failed[0].reason
        server.before.clear()
        driver.update(weights_for(2), version=2)
    assert (server.version, server.is_paused, server.holds(2)) == (2, False, True)


def test_an_engine_that_restarts_just_before_its_resume_is_not_reported_as_updated(start, drive):
    server = start(CheckingClient, is_relayed=False)
    with drive(server) as driver:
        server.before["set_version"] = lambda _: (server.disconnect(), await_loss(driver))
        report = driver.update(weights_for(1), version=1)
    assert ([each.step for each in report.failed], server.is_paused) == (["resume"], True)


def test_an_engine_that_has_only_lost_its_relay_ends_the_update(start, drive):
    server = start(KnowingClient, is_relayed=True)
    with drive(server) as driver:
        server.before["reset_cache"] = lambda _: (server.relay.close(), await_loss(driver))
        assert driver.update(weights_for(1), version=1).failed == []
    assert (server.version, server.is_paused, server.holds(1)) == (1, False, True)


@pytest.mark.parametrize(
    ("client", "apply", "was_updated"),
    [(CheckingClient, "in-place", False), (Client, "in-place", True), (Client, "atomic", True)],
)
def test_the_consumers_of_an_earlier_trainer_are_not_taken_for_the_new_ones(
    start, endpoint, client, apply, was_updated
):
    server = start(client, is_relayed=True)
    options = {"engine_settings": {"apply": apply}, "deadlines": Deadlines(check=20)}
    with Driver([server.engine], endpoint, **options) as driver:
        driver.connect()
        if was_updated:
            driver.update(weights_for(1), version=1)
    server.relay.close()
    connect, has_connected = server.connect, threading.Event()

    def connect_as_a_lagging_relay_shows_it(settings):
        server.relay = Relay(endpoint, server.engine.relay)
        eventually(lambda: len(driver.producer.status()) == 3)
        threading.Timer(0.3, lambda: (connect(settings), has_connected.set())).start()
        return 2

    server.connect = connect_as_a_lagging_relay_shows_it
    server.before["check"] = server.before["transfer"] = lambda _: has_connected.wait(PATIENCE)
    with Driver([server.engine], endpoint, **options) as driver:
        driver.update(weights_for(2), version=2)
    assert (server.version, server.is_paused, server.holds(2)) == (2, False, True)


@pytest.mark.parametrize("is_relayed", [False, True])
def test_workers_that_wait_for_a_dead_trainers_offer_do_not_hold_up_the_next(
    start, endpoint, is_relayed
):
    server = start(CheckingClient, is_relayed)
    with Driver([server.engine], endpoint, accept_timeout=30) as driver:
        driver.update(weights_for(1), version=1)
    with ThreadPoolExecutor(2) as workers:
        polls = [workers.submit(consumer.poll) for consumer in server.consumers]
        server.before["connect"] = lambda _: [each.exception() for each in polls]
        with Driver([server.engine], endpoint) as driver:
            driver.update(weights_for(2), version=2)
    assert [type(each.exception()) for each in polls] == [AbortedError] * 2
    assert (server.version, server.is_paused, server.holds(2)) == (2, False, True)
