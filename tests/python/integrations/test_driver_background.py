"""Updates that the trainer does not wait for, and what the driver does between updates."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path

import pytest

import weightsync
from engine_server import PATIENCE, CheckingClient, Server, weights_for
from scraping import eventually
from weightsync.integrations import Driver, EngineError
from weightsync.integrations._driver import fleet


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(fleet, "_WATCH_SECONDS", 0.05)


@pytest.fixture
def servers():
    started = [Server(f"engine-{number}", 2, CheckingClient) for number in range(3)]
    yield started
    for server in started:
        server.stop()


@pytest.fixture(params=["in-place", "atomic"])
def drive(request, servers, endpoint):
    def drive(count=3, **options):
        engines = [each.engine for each in servers[:count]]
        return Driver(engines, endpoint, engine_settings={"apply": request.param}, **options)

    return drive


def send(driver, version):
    return driver.update(weights_for(version), version=version, wait=False)


def serve(version, *servers):
    return all(not s.is_paused and s.version == version and s.holds(version) for s in servers)


def block(server, step):
    """Gives the events that it has reached the step, and that it may go on."""
    reached, goes_on = threading.Event(), threading.Event()
    server.before[step] = lambda _: (reached.set(), goes_on.wait(PATIENCE))
    return reached, goes_on


def test_the_weights_may_change_as_soon_as_the_call_returns(servers, drive):
    _, goes_on = block(servers[0], "connect")
    weights = weights_for(1)
    with drive() as driver:
        driver.register(weights)
        pending = driver.update(version=1, wait=False)
        weights["a"][:] = -1
        with pytest.raises(weightsync.PendingError):
            pending.wait(0)
        assert not pending.done
        goes_on.set()
    report = pending.wait(0)
    assert (report.version, len(report.updated)) == (1, 3)
    assert report.stall_seconds == pending.stall_seconds
    assert serve(1, *servers)


def test_an_update_that_has_begun_ends_and_only_the_newest_follows_it(servers, drive):
    reached, goes_on = block(servers[0], "connect")
    with drive(max_paused=1) as driver:
        first = send(driver, 1)
        assert reached.wait(PATIENCE)
        skipped, last = send(driver, 2), send(driver, 3)
        goes_on.set()
        assert len(first.wait().updated) == len(last.wait().updated) == 3
        with pytest.raises(weightsync.SupersededError):
            skipped.wait(0)
    assert serve(3, *servers)
    assert [each.steps.count("resume") for each in servers] == [2] * 3


def test_an_update_that_waits_comes_after_those_that_do_not(servers, drive):
    with drive() as driver:
        pending = send(driver, 1)
        driver.update(weights_for(2), version=2, partial=True)
        assert pending.done
        assert serve(2, *servers)
        send(driver, 3).wait()
        assert serve(3, *servers)


@pytest.mark.parametrize("most", [1, 2])
def test_only_so_many_engines_are_paused_at_a_time(servers, drive, most):
    paused = []
    for server in servers:
        server.before["finish"] = lambda _: paused.append(sum(each.is_paused for each in servers))
    with drive(max_paused=most) as driver:
        report = send(driver, 1).wait()
    assert max(paused) <= most
    assert len(report.transfer.committed + report.transfer.staged) == 6
    assert serve(1, *servers)


def test_groups_that_read_in_place_need_a_snapshot(servers):
    with (
        Driver([servers[0].engine], max_paused=1) as driver,
        pytest.raises(weightsync.InvalidError, match="pass wait=False"),
    ):
        driver.update(weights_for(1), version=1)
    assert servers[0].steps == []


def test_the_trainers_mistakes_are_raised_at_once(servers, drive):
    with drive() as driver:
        send(driver, 1).wait()
        with pytest.raises(weightsync.InvalidError, match="'a' is a str"):
            driver.update({"a": "text"}, version=2, wait=False)
        with pytest.raises(weightsync.UnsupportedError, match="partial"):
            driver.update(weights_for(2), version=2, wait=False, partial=True)
        assert serve(1, *servers)
        send(driver, 3).wait()
    assert serve(3, *servers)


def test_a_failed_engine_is_in_the_handle_and_the_log_and_then_catches_up(servers, drive, caplog):
    servers[0].before["finish"] = lambda _: 1 / 0
    with drive(max_paused=1) as driver:
        with pytest.raises(EngineError, match="2 of 3 engines took version 1"):
            send(driver, 1).wait()
        assert "engine-0 failed at finish" in caplog.text
        servers[0].before.clear()
        eventually(lambda: serve(1, *servers))
    assert servers[1].steps.count("pause") == 1


def test_restarted_and_added_engines_are_healed_with_no_call(servers, drive):
    with drive(2) as driver:
        send(driver, 1).wait()
        servers[0].restart()
        driver.engines.append(servers[2].engine)
        eventually(lambda: serve(1, *servers))
    assert servers[2].steps[0] == "pause"
    assert servers[1].steps.count("pause") == 1


def test_with_no_snapshot_a_restarted_engine_is_held_until_an_update_succeeds(servers, drive):
    with drive(1) as driver:
        send(driver, 1)
        driver.update(weights_for(2), version=2)
        servers[0].restart()
        eventually(lambda: servers[0].is_paused)
        with pytest.raises(EngineError, match="stays paused"):
            driver.update({"a": weights_for(3)["a"]}, version=3)
        assert (servers[0].is_paused, servers[0].version) == (True, None)
        driver.update(weights_for(4), version=4)
    assert serve(4, servers[0])


def test_a_restart_is_noticed_while_another_engine_is_still_updating(servers, drive):
    with drive(2) as driver:
        send(driver, 1).wait()
        reached, goes_on = block(servers[0], "resume")
        send(driver, 2)
        assert reached.wait(PATIENCE)
        eventually(lambda: serve(2, servers[1]))
        servers[1].restart()
        eventually(lambda: servers[1].is_paused)
        goes_on.set()
        eventually(lambda: serve(2, *servers[:2]))


def test_the_ranks_of_a_trainer_serve_every_group_and_a_restarted_engine(servers, drive):
    def train(rank):
        def send_own(version):
            name = "ab"[rank]
            return driver.update({name: weights_for(version)[name]}, version=version, wait=False)

        with drive(rank=rank, world_size=2, max_paused=1) as driver:
            assert len(send_own(1).wait().updated) == (0 if rank else 3)
            if rank == 0:
                servers[1].restart()
                eventually(lambda: serve(1, *servers))
            both.wait(PATIENCE)
            for version in (2, 3, 4):
                send_own(version)

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    assert serve(4, *servers)


def test_a_script_that_ends_without_a_close_still_delivers_its_last_update(servers):
    code = (
        "from engine_server import Client, weights_for\n"
        "from weightsync.integrations import Driver\n"
        f"driver = Driver([Client({servers[0].engine.url!r})])\n"
        "driver.update(weights_for(1), version=1, wait=False)\n"
    )
    helpers = Path(__file__).parents[1] / "engine_helpers"
    subprocess.run([sys.executable, "-c", code], cwd=helpers, check=True, timeout=PATIENCE)
    assert serve(1, servers[0])


def test_ctrl_c_in_close_lets_an_update_that_is_nearly_done_resume(servers, drive, ctrl_c):
    reached, goes_on = block(servers[0], "pause")
    driver = drive()
    send(driver, 1)
    assert reached.wait(PATIENCE)
    ctrl_c(0.1)
    threading.Timer(0.5, goes_on.set).start()
    with pytest.raises(KeyboardInterrupt):
        driver.close()
    assert serve(1, *servers)


def test_ctrl_c_in_close_names_the_engines_that_stay_paused(
    servers, drive, ctrl_c, caplog, monkeypatch
):
    monkeypatch.setattr("weightsync.integrations._driver.driver.SECONDS_AFTER_CTRL_C", 0.1)
    reached, goes_on = block(servers[0], "resume")
    driver = drive(1)
    send(driver, 1)
    assert reached.wait(PATIENCE)
    ctrl_c(0.1)
    with pytest.raises(KeyboardInterrupt):
        driver.close()
    goes_on.set()
    assert "engines engine-0 stay paused until an update succeeds" in caplog.text


@pytest.mark.parametrize(
    "step", ["connect", "check", "pause", "transfer", "finish", "reset_cache", "resume"]
)
def test_ctrl_c_in_an_update_that_waits_leaves_no_engine_paused(servers, drive, ctrl_c, step):
    def interrupt(_):
        ctrl_c(0)
        time.sleep(0.2)

    with pytest.raises(KeyboardInterrupt), drive(2) as driver:  # noqa: PT012
        driver.update(weights_for(1), version=1)
        servers[0].before[step] = interrupt
        if step in ("connect", "check"):
            driver.engines[0] = copy(driver.engines[0])
        driver.update(weights_for(2), version=2)
    assert all(serve(1, each) or serve(2, each) for each in servers[:2])
