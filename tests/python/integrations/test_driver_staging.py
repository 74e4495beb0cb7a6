"""Engines that receive a version while they serve, and are paused only to switch to it."""

import threading

import pytest

import weightsync
from engine_server import CheckingClient, Server, weights_for
from weightsync.integrations import Deadlines, Driver, EngineError

ATOMIC = {"engine_settings": {"apply": "atomic"}}
SWITCH = ["check", "pause", "transfer", "finish", "reset_cache", "set_version", "resume"]


class PreparingClient(CheckingClient):
    def prepare(self, tensors, is_partial, deadline):
        self.request("/prepare", deadline)
        self.prepared = tensors, is_partial


@pytest.fixture
def servers():
    started = [Server(name, 2, PreparingClient) for name in ("first", "second")]
    yield started
    for server in started:
        server.stop()


@pytest.fixture
def driver(servers):
    with Driver([each.engine for each in servers], chunk_size=1024, **ATOMIC) as opened:
        opened.update(weights_for(1), version=1)
        yield opened


def assert_serve(version, *servers):
    for server in servers:
        assert (server.is_paused, server.version, server.holds(version)) == (False, version, True)


def test_an_engine_serves_its_old_version_until_the_last_byte_has_come(servers, driver):
    def watched():
        for pair in weights_for(3).items():
            yield pair
            assert_serve(2, *servers)

    report = driver.update(weights_for(2), version=2)
    assert servers[0].steps == ["connect", "prepare", *SWITCH, *SWITCH]
    assert servers[0].engine.prepared == ([("a", "float32", (5000,)), ("b", "int64", (7,))], False)
    assert (len(report.transfer.staged), report.transfer.committed) == (4, [])
    assert list(report.updated[0].seconds) == ["stage", *SWITCH]
    driver.update(watched(), version=3)
    assert servers[0].engine.prepared == (None, False)
    assert_serve(3, *servers)


def test_a_trainer_that_fails_midway_harms_nobody(servers, driver):
    def failing():
        yield "a", weights_for(2)["a"]
        raise RuntimeError("the gather failed")

    with pytest.raises(RuntimeError, match="the gather failed"):
        driver.update(failing(), version=2)
    assert_serve(1, *servers)
    assert servers[0].steps.count("pause") == 1
    driver.update(weights_for(3), version=3)
    assert_serve(3, *servers)


@pytest.mark.parametrize("step", ["prepare", "check"])
def test_an_engine_that_refuses_is_never_paused(servers, driver, step):
    servers[1].before[step] = lambda _: 1 / 0
    with pytest.raises(EngineError, match="second failed at check") as caught:
        driver.update(dict(reversed(weights_for(2).items())), version=2)
    assert caught.value.engines.failed[0].pause_seconds == 0
    assert_serve(2, servers[0])
    assert_serve(1, servers[1])
    servers[1].before.clear()
    driver.update(weights_for(3), version=3)
    assert_serve(3, *servers)


def test_an_engine_whose_workers_do_not_switch_is_not_given_the_version(servers, driver):
    servers[1].idle_ranks = 0, 1
    with pytest.raises(EngineError, match=r"0 of its 2 workers have switched; it stays paused"):
        driver.update(weights_for(2), version=2)
    assert (servers[1].is_paused, servers[1].version) == (True, 1)


def test_a_partial_update_builds_on_the_spare(servers, driver):
    for server in servers:
        server.check = lambda rank: None
        server.receive = lambda rank, own=server: (
            own.consumers[rank].poll().apply(own.weights[rank])
        )
    for version, name in ((2, "a"), (3, "b")):
        driver.update({name: weights_for(3)[name]}, version=version, partial=True)
    assert servers[0].engine.prepared == ([("b", "int64", (7,))], True)
    assert_serve(3, *servers)


def test_the_three_calls_stage_while_paused(servers, driver):
    driver.pause()
    driver.transfer(weights_for(2), version=2)
    driver.resume()
    assert_serve(2, *servers)


def test_the_deadline_of_the_transfer_ends_the_staging(servers, driver):
    def slow():
        yield "a", weights_for(2)["a"]
        threading.Event().wait(1)
        yield "b", weights_for(2)["b"]

    driver.deadlines = Deadlines(transfer=0.3)
    with pytest.raises(EngineError, match=r"failed at stage: it did not finish within 0\.3 s"):
        driver.update(slow(), version=2)
    assert_serve(1, *servers)


@pytest.mark.parametrize("step", ["check", "transfer"])
def test_staging_needs_these_steps(step):
    with pytest.raises(weightsync.InvalidError, match="give both of those steps a deadline"):
        Driver([], deadlines=Deadlines(**{step: None}), **ATOMIC)
