"""Which engines the driver takes out of service between updates, and which it leaves alone."""

import gc
import subprocess
import sys
import time
from pathlib import Path

import pytest

import weightsync
from engine_server import PATIENCE, CheckingClient, Server, weights_for
from scraping import eventually
from weightsync.integrations import Deadlines, Driver, EngineError
from weightsync.integrations._driver import fleet

SOME_LOOKS = 0.3


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(fleet, "_WATCH_SECONDS", 0.05)
    monkeypatch.setattr(fleet, "_FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture
def servers():
    started = [Server(f"engine-{number}", 1, CheckingClient) for number in range(2)]
    yield started
    for server in started:
        server.stop()


def update(driver, version, **options):
    return driver.update(weights_for(version), version=version, **options)


def serves(server, version):
    return not server.is_paused and server.version == version and server.holds(version)


def test_a_new_object_for_a_server_that_is_up_to_date_does_not_stop_it(servers):
    server = servers[0]
    with Driver([server.engine]) as driver:
        update(driver, 1)
        driver.engines = [CheckingClient(server.engine.url, name=server.engine.name)]
        time.sleep(SOME_LOOKS)
        assert serves(server, 1)
        driver.engines = [CheckingClient(server.engine.url, name=server.engine.name)]
        with pytest.raises(EngineError, match="lacks b"):
            driver.update({"a": weights_for(2)["a"]}, version=2)
        assert serves(server, 1)
        update(driver, 3)
        server.restart()
        eventually(lambda: server.is_paused)


def test_an_added_engine_that_refuses_the_snapshot_is_not_asked_again(servers):
    servers[1].weights[0]["extra"] = weights_for(0)["a"]
    with Driver([servers[0].engine]) as driver:
        update(driver, 1, wait=False).wait()
        driver.engines.append(servers[1].engine)
        eventually(lambda: "check" in servers[1].steps)
        time.sleep(3 * SOME_LOOKS)
    assert (servers[1].steps.count("check"), servers[1].is_paused) == (1, True)


def test_a_host_that_does_not_answer_is_waited_for_only_once(servers, monkeypatch):
    monkeypatch.setattr(fleet, "_HOLD_SECONDS", 0.2)
    good, dead = servers
    with Driver([good.engine, dead.engine], required=1, deadlines=Deadlines(connect=1)) as driver:
        update(driver, 1)
        dead.before = dict.fromkeys(["connect", "pause"], dead.hang)
        dead.restart()
        eventually(lambda: dead.steps[-1] == "pause")
        for version in (2, 3, 4):
            assert [each.step for each in update(driver, version).failed] == ["connect"]
        assert dead.steps.count("connect") == 2
        update(driver, 5, wait=False).wait()
        dead.before = {}
        eventually(lambda: serves(dead, 5))


def test_a_refused_call_ends_neither_healing_nor_a_pause(servers):
    server = servers[0]
    with Driver([server.engine]) as driver:
        update(driver, 1, wait=False).wait()
        driver.pause()
        with pytest.raises(weightsync.InvalidError, match="nothing to publish"):
            driver.update(version=2, wait=False)
        driver.resume()
        assert serves(server, 1)
        driver.engines.append("not an engine")
        with pytest.raises(weightsync.InvalidError, match="expected an Engine"):
            driver.pause()
        driver.engines.pop()
        server.restart()
        eventually(lambda: serves(server, 1))


def test_a_driver_that_is_dropped_frees_its_endpoint_at_once(servers, endpoint):
    gc.disable()
    try:
        for version in range(1, 6):
            update(Driver([servers[0].engine], endpoint), version)
    finally:
        gc.enable()
    assert serves(servers[0], 5)


def test_a_forked_trainer_that_ends_without_a_close_delivers_its_last_update(servers):
    code = (
        "import multiprocessing\n"
        "from engine_server import Client, weights_for\n"
        "from weightsync.integrations import Driver\n"
        "def train():\n"
        f"    driver = Driver([Client({servers[0].engine.url!r})])\n"
        "    driver.update(weights_for(1), version=1, wait=False)\n"
        "multiprocessing.get_context('fork').Process(target=train).start()\n"
    )
    helpers = Path(__file__).parents[1] / "engine_helpers"
    subprocess.run([sys.executable, "-c", code], cwd=helpers, check=True, timeout=PATIENCE)
    assert serves(servers[0], 1)


@pytest.mark.parametrize("relay", ["http://site:1", "site:5000", "tcp://site", ""])
def test_a_relay_that_is_no_endpoint_is_refused(relay):
    with pytest.raises(weightsync.InvalidError, match="tcp://HOST:PORT"):
        CheckingClient("http://127.0.0.1:1", relay=relay)
