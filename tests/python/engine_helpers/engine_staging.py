"""Staging, updates in the background and healing, which every real engine must meet alike.

An engine's test module imports these tests. Its `server` is as for `engine_faults`, of two workers,
and also has `restart()` and a `keeps_requests` as for `engine_lora`.
"""

import multiprocessing
import os
import re
import signal
import time
from contextlib import suppress

import pytest

from engine_faults import (
    MISTAKES,
    assert_refuses_requests,
    assert_serves,
    checkpoint_of,
    mixture,
)
from weightsync import Relay
from weightsync.integrations import Deadline, EngineError

ATOMIC = {"engine_settings": {"apply": "atomic"}, "chunk_size": "16KiB"}


def eventually(is_true, seconds=120):
    end = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < end
        time.sleep(0.1)


def test_a_server_that_has_just_started_refuses_the_version_of_an_update_under_way(server):
    with server.drive() as driver, pytest.raises(EngineError, match="has restarted"):
        driver.engines[0].set_version(7, Deadline(120))
    assert server.version() != "7"


def test_a_dummy_engine_answers_only_after_it_has_staged_its_shards(server):
    model = mixture(1)
    assert_refuses_requests(server)
    settings = {"transport": "tcp", "security": "none", **ATOMIC}
    with server.drive("tcp://127.0.0.1:0", **settings) as driver:
        report = driver.update(model, version=1).transfer
    assert_serves(server, model, 1)
    half = pytest.approx([report.bytes / 2] * 2, rel=0.15)
    assert [each.bytes for each in report.staged] == half


def test_an_engine_answers_with_its_old_version_while_it_stages(server):
    models = [mixture(seed) for seed in (2, 3, 4)]

    def tensors(version):
        for name, tensor in checkpoint_of(models[version]).items():
            if "experts.3.down_proj" in name:
                assert_serves(server, models[version - 1], version - 1)
            yield name, tensor

    with server.drive(pause_mode=server.keeps_requests, **ATOMIC) as driver:
        driver.update(models[0], version=0)
        for version in (1, 2):
            driver.update(tensors(version), version=version)
    assert_serves(server, models[2], 2)


@pytest.mark.parametrize("form", [dict, iter])
@pytest.mark.parametrize("mistake", ["a part of an expert", "an unknown name", "a wrong shape"])
def test_a_mistake_in_a_staged_version_never_pauses_the_engine(server, mistake, form):
    (spoil, message), model = MISTAKES[mistake], mixture(5)
    with server.drive(**ATOMIC) as driver:
        driver.update(model, version=1)
        with pytest.raises(EngineError, match=re.escape(message)) as refusal:
            driver.update(form(spoil(checkpoint_of(mixture(6))).items()), version=2)
    (engine,) = refusal.value.engines.failed
    assert (engine.step, engine.pause_seconds) == ("check", 0)
    assert_serves(server, model, 1)


def die_while_staging(url, client):
    def tensors():
        for name, tensor in checkpoint_of(mixture(7)).items():
            if "experts.3" in name:
                os.kill(os.getpid(), signal.SIGKILL)
            yield name, tensor

    client(url).drive(**ATOMIC).update(tensors(), version=2)


def test_a_trainer_that_dies_while_the_engine_stages_harms_nothing(server):
    model = mixture(8)
    with server.drive(**ATOMIC) as driver:
        driver.update(model, version=1)
    arguments = server.url, type(server).__base__
    trainer = multiprocessing.get_context("spawn").Process(target=die_while_staging, args=arguments)
    trainer.start()
    trainer.join()
    assert trainer.exitcode == -signal.SIGKILL
    assert_serves(server, model, 1)


@pytest.mark.parametrize("apply", ["in-place", "atomic"])
def test_an_engine_behind_a_dead_relay_serves_on_and_then_catches_up(server, endpoint, apply):
    first, second, site = mixture(9), mixture(10), endpoint + "-site"
    with server.drive(endpoint, relay=site, engine_settings={"apply": apply}) as driver:
        with Relay(endpoint, site):
            driver.update(first, version=1, wait=False).wait()
        eventually(lambda: all(row.connection == "lost" for row in driver.producer.status()))
        with pytest.raises(EngineError, match="its relay"):
            driver.update(second, version=2, wait=False).wait()
        # Long enough for the driver to ask whether it has restarted.
        time.sleep(2)
        assert_serves(server, first, 1)
        with Relay(endpoint, site):
            eventually(lambda: server.version() == "2")
    assert_serves(server, second, 2)


def is_refused(server):
    with suppress(EngineError):
        return not server.generate()
    return True


def test_an_engine_that_another_trainer_has_taken_is_left_to_it(server):
    model = mixture(12)
    with server.drive(**ATOMIC) as driver, server.drive() as other:
        driver.update(mixture(11), version=1, wait=False).wait()
        other.update(model, version=7)
        time.sleep(2)
        assert_serves(server, model, 7)


@pytest.mark.parametrize("step", ["check", "transfer"])
def test_a_driver_whose_engine_is_taken_in_mid_update_does_not_name_its_version(server, step):
    model = mixture(15)
    with server.drive(**ATOMIC) as driver, server.drive() as other:
        (engine,) = driver.engines
        own_step = getattr(engine, step)
        setattr(engine, step, lambda *given: (other.update(model, version=7), own_step(*given)))
        with pytest.raises(EngineError, match=f"at {step}.*another trainer has connected"):
            driver.update(mixture(16), version=1)
    assert_serves(server, model, 7)


def test_a_trainer_is_told_that_another_has_updated_its_engine(server):
    ours, theirs = mixture(17), mixture(18)
    with server.drive() as driver, server.drive() as other:
        driver.update(ours, version=1)
        other.update(theirs, version=1)
        with pytest.raises(EngineError, match=r"at connect.*another trainer has connected"):
            driver.update(ours, version=2)
        assert_serves(server, theirs, 1)
        driver.update(ours, version=2)
    assert_serves(server, ours, 2)


def test_drivers_that_have_the_same_engine_object_take_turns(server):
    with server.drive() as driver, server.drive() as other:
        other.engines = list(driver.engines)
        for version, each in enumerate((driver, other, driver, other), 1):
            each.update(mixture(version), version=version)
            assert_serves(server, mixture(version), version)


def test_an_added_engine_is_held_until_the_next_update_if_there_is_no_snapshot(server):
    model = mixture(13)
    with server.drive(required=0) as driver:
        engine = driver.engines.pop()
        driver.update(model, version=1)
        driver.engines.append(engine)
        eventually(lambda: is_refused(server))
        assert_refuses_requests(server)
        driver.update(model, version=2)
    assert_serves(server, model, 2)
    server.probe(server.readiness)


def test_a_restarted_engine_is_healed_from_the_snapshot(server):
    model = mixture(14)
    with server.drive(**ATOMIC) as driver:
        driver.update(model, version=5, wait=False).wait()
        server.restart()
        eventually(lambda: server.version() == "5")
    assert_serves(server, model, 5)
