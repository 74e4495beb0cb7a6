"""What the driver refuses before a pause, and how engines come back after a failure."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import weightsync
from engine_server import PATIENCE, CheckingClient, Client, Server, weights_for
from weightsync.integrations import Deadlines, Driver, Engine, EngineError

# Longer than a test may take, so that waiting one out fails it.
FOREVER = {"accept_timeout": "1h", "accept_grace": "1h"}


@pytest.fixture
def server():
    started = Server("engine", workers=2, client=CheckingClient)
    yield started
    started.stop()


@pytest.fixture
def driver(server):
    with Driver([server.engine], **FOREVER) as opened:
        opened.update(weights_for(1), version=1)
        server.steps.clear()
        yield opened


def assert_serves(server, version):
    assert (server.is_paused, server.version) == (False, version)
    assert server.holds(version)


def test_a_list_of_tensors_is_checked_once_and_before_the_pause(server):
    with Driver([server.engine]) as driver:
        for version in (1, 2):
            driver.update(weights_for(version), version=version)
        driver.update(dict(reversed(weights_for(3).items())), version=3)
    early = [step for step in server.steps if step in ("check", "pause")]
    assert early == ["check", "pause", "pause", "check", "pause"]


def test_an_engine_that_refuses_at_the_check_is_never_paused(server, driver):
    with pytest.raises(EngineError, match=r"failed at check: engine/0: .*it lacks b") as caught:
        driver.update({"a": weights_for(2)["a"]}, version=2)
    assert (server.steps, caught.value.engines.failed[0].is_paused) == (["check"], False)
    assert_serves(server, 1)
    driver.update(weights_for(3), version=3)
    assert "connect" not in server.steps


def test_an_engine_that_refuses_while_paused_serves_its_old_version(server, driver):
    misshapen = weights_for(2) | {"b": numpy.zeros(8, numpy.int64)}
    server.hides_errors = True
    with pytest.raises(EngineError, match="failed at transfer"):
        driver.update(misshapen, version=2)
    assert server.steps == ["check", "pause", "transfer", "cancel", "resume"]
    assert_serves(server, 1)


def test_an_engine_that_cannot_cancel_what_it_finishes_stays_paused(server, driver, monkeypatch):
    monkeypatch.setattr(Client, "cancel", Engine.cancel)
    with pytest.raises(EngineError, match="stays paused until an update succeeds"):
        driver.update(weights_for(2) | {"b": numpy.zeros(8, numpy.int64)}, version=2)
    assert server.is_paused


def failing_after_one(version):
    yield "a", weights_for(version)["a"]
    raise RuntimeError("the gather failed")


def test_weights_that_an_earlier_update_left_mixed_are_never_resumed(server, caplog):
    with Driver([server.engine], chunk_size=1024, **FOREVER) as driver:
        driver.update(weights_for(1), version=1)
        with pytest.raises(RuntimeError, match="the gather failed"):
            driver.update(failing_after_one(2), version=2)
        assert "engines engine stay paused" in caplog.text
        with pytest.raises(EngineError):
            driver.update(weights_for(3) | {"b": numpy.zeros(8, numpy.int64)}, version=3)
        assert server.is_paused
        driver.update(weights_for(4), version=4)
    assert_serves(server, 4)


def test_a_failure_of_the_trainer_pauses_nothing(server, driver):
    with pytest.raises(weightsync.InvalidError, match="'a' is a str"):
        driver.update({"a": "text"}, version=2)
    assert server.steps == []
    driver.update(weights_for(2), version=2)
    assert server.steps[0] == "pause"


def test_a_failure_of_the_trainer_after_a_pause_resumes_the_engines(server, driver):
    driver.pause()
    with pytest.raises(weightsync.InvalidError, match="nothing to publish"):
        driver.transfer(version=2)
    assert_serves(server, 1)
    assert [each.name for each in driver.resume().failed] == ["engine"]
    driver.update(weights_for(2), version=2)
    assert_serves(server, 2)


def test_workers_that_poll_after_a_cancel_do_not_hold_up_the_retry(server, driver):
    def cancel_first(_):
        driver.producer.cancel()
        while any(row.step != "none" for row in driver.producer.status()):
            server.released.wait(0.01)

    server.before["transfer"] = cancel_first
    with pytest.raises(weightsync.CancelledError):
        driver.update(weights_for(2), version=2)
    assert_serves(server, 1)
    server.before.clear()
    driver.update(weights_for(2), version=2)
    assert_serves(server, 2)


def test_ranks_retry_at_once_after_one_of_them_failed(server, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(server.server_port))

    def train(rank):
        with Driver([server.engine], rank=rank, world_size=2, **FOREVER) as driver:
            name = "ab"[rank]
            with pytest.raises(weightsync.Error, match="'b' is a str"):
                driver.update({name: "text" if rank else weights_for(1)[name]}, version=1)
            driver.update({name: weights_for(1)[name]}, version=1)
            both.wait(PATIENCE)

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    assert server.steps.count("pause") == 1
    assert_serves(server, 1)


def test_the_deadline_stops_a_transfer_that_is_moving(server, monkeypatch):
    batches = []

    def read_slowly(rank):
        for batch in server.consumers[rank].poll().batches():
            batches.append(len(batch))
            server.released.wait(0.5)

    monkeypatch.setattr(server, "receive", read_slowly)
    many = weights_for(1) | {f"extra.{n}": numpy.zeros(128) for n in range(2000)}
    with (
        Driver([server.engine], chunk_size=1024, deadlines=Deadlines(transfer=2)) as driver,
        pytest.raises(EngineError, match="did not finish within 2 s"),
    ):
        driver.update(many, version=1)
    assert 0 < sum(batches) < len(many)
    assert server.is_paused


def test_a_removed_engine_is_offered_nothing(server, driver):
    other = Server("other")
    driver.engines = [other.engine]
    report = driver.update(weights_for(2), version=2)
    other.stop()
    assert [each.name for each in report.transfer.committed] == ["other/0"]
    assert report.transfer.busy + report.transfer.failed == []
    assert_serves(server, 1)


def test_a_consumer_that_is_no_engines_worker_gets_the_version_too(server, driver):
    held = weights_for(0)
    with weightsync.Consumer(driver.producer.endpoint) as saver, ThreadPoolExecutor(1) as thread:
        while len(driver.producer.status()) < 3:
            saver.poll(0.01)
        taken = thread.submit(lambda: saver.poll().apply(held))
        driver.update(weights_for(2), version=2)
        taken.result()
    assert held["b"][0] == 2


def test_two_drivers_with_no_endpoint_never_meet(server, driver):
    with Driver([], required=0) as second:
        assert second.producer.endpoint != driver.producer.endpoint
        assert second.producer.status() == []


def test_ranks_with_no_way_to_agree_on_an_endpoint_are_told_so(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(weightsync.SettingsError, match="give all of them the same endpoint"):
        Driver([], rank=0, world_size=2)


def test_registered_weights_are_sent_when_an_update_names_none(server, driver):
    weights = weights_for(2)
    driver.register(weights)
    driver.update(version=2)
    assert_serves(server, 2)
    driver.unregister()
    with pytest.raises(weightsync.InvalidError, match="nothing to publish"):
        driver.update(version=3)


def test_an_engine_that_pauses_too_late_is_resumed(server, driver):
    def pause_slowly(_):
        server.is_paused = True
        server.hang(None)

    server.before["pause"] = pause_slowly
    driver.deadlines = Deadlines(pause=0.5)
    with pytest.raises(EngineError) as raised:
        driver.update(weights_for(2), version=2)
    (failed,) = raised.value.engines.failed
    assert (failed.step, failed.is_paused) == ("pause", False)
    assert (server.is_paused, server.version, server.holds(1)) == (False, 1, True)


def test_a_pause_with_no_transfer_is_undone_by_resume_or_an_exception(server, driver):
    driver.pause()
    assert driver.resume().version is None
    assert (server.is_paused, server.version, server.holds(1)) == (False, 1, True)
    driver.pause()
    with pytest.raises(weightsync.InvalidError, match="partal"), driver:
        driver.transfer(weights_for(2), version=2, partal=True)
    assert (server.is_paused, server.version, server.holds(1)) == (False, 1, True)


def test_an_engine_that_is_listed_twice_is_refused(server):
    with pytest.raises(weightsync.InvalidError, match="listed twice"):
        Driver([server.engine, type(server.engine)(server.engine.url, name="again")])
