"""A newcomer's likely mistakes in Python, and what each message says to do."""

import re
import subprocess
import sys
from importlib import import_module

import pytest
from torch.nn import Linear

import weightsync
from support import PATIENCE, ROOT, Link, consumer_on, producer_on
from weightsync.integrations import Driver

STATE = Linear(4, 4).state_dict()


@pytest.mark.parametrize(
    ("weights", "remedy"),
    [
        (lambda: STATE, "start one with the same endpoint"),
        (lambda: Linear(4, 4).parameters(), r"pairs as named_parameters\(\) does"),
        (lambda: {"model": STATE, "step": 1}, "in a flat mapping"),
        (lambda: Linear(4, 4, device="meta"), "load it first"),
    ],
)
def test_of_a_publish(endpoint, weights, remedy):
    producer = producer_on(endpoint, accept_timeout=0.05)
    with producer, pytest.raises(weightsync.Error, match=remedy):
        producer.publish(weights(), version=1)


@pytest.mark.parametrize(
    ("take", "remedy"),
    [
        (lambda update: update.apply(Linear(4, 5)), "build the same model on both sides"),
        (lambda update: update.apply(Linear(4, 4).half()), "set cast = true"),
        (lambda update: update.apply(Linear(4, 4, bias=False)), "pass allow_unexpected"),
        (lambda update: update.apply(STATE | {"x": STATE["bias"] + 1}), "pass allow_missing"),
        (lambda update: update.apply({"module.bias": STATE["bias"]}), "use the same names"),
        (lambda update: update.apply(Linear(4, 4).parameters()), "give the module itself"),
        (lambda update: update.load(Linear(4, 4)), "call apply"),
    ],
)
def test_of_an_update_at_both_ends(link, take, remedy):
    sent, update = link.offer(STATE)
    with pytest.raises(weightsync.Error, match=remedy):
        take(update)
    assert remedy in str(sent.exception(PATIENCE))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"endpoint": Linear(4, 4)}, "weights go to publish or apply"),
        ({"rank": 1}, "set world_size to the number of ranks"),
        ({"device": "cuda:60"}, "leave it at auto"),
    ],
)
def test_of_a_setting(endpoint, settings, remedy):
    with pytest.raises(weightsync.Error, match=remedy):
        weightsync.Producer(**{"endpoint": endpoint} | settings)


def test_of_a_missing_producer(endpoint):
    consumer = consumer_on(endpoint, accept_timeout=0.05)
    with consumer, pytest.raises(TimeoutError, match="start one with the same endpoint"):
        consumer.poll()


def test_of_both_ends_on_one_thread(endpoint):
    with Link(endpoint, {"accept_timeout": 0.05}) as link:
        while not link.producer.status():
            link.consumer.poll(0.01)
        with pytest.raises(TimeoutError, match="must poll while the producer publishes"):
            link.producer.publish(STATE, version=1)


def test_of_two_transports(endpoint):
    link = Link(endpoint, {"transport": "shm"}, {"transport": "tcp"})
    with link, pytest.raises(weightsync.TransportError, match="name the same on both sides"):
        link.load(STATE)


def test_of_a_slow_loader(endpoint):
    with Link(endpoint, {"timeout": 1, "accept_timeout": 60}) as link:
        sent, update = link.offer(STATE)
        with pytest.raises(weightsync.AbortedError, match="raise the producer's timeout"):
            update.load(lambda batch: sent.exception(PATIENCE))


def test_of_importing_the_sources():
    command = [sys.executable, "-B", "-c", "import weightsync"]
    result = subprocess.run(command, cwd=ROOT / "python", capture_output=True, text=True)
    assert "run `pip install .`" in result.stderr


@pytest.mark.parametrize("module", ["weightsync", "weightsync.integrations"])
@pytest.mark.parametrize("name", ["Producer", "Driver", "Vllm", "Sglang"])
def test_of_an_import_from_the_wrong_module(module, name):
    try:
        found = getattr(import_module(module), name)
    except ImportError as error:
        right = re.fullmatch(rf".*write `from (\S+) import {name}`", str(error))[1]
        found = getattr(import_module(right), name)
    assert found.__name__ == name
    assert not hasattr(import_module(module), "Trainer")


def test_of_an_engines_option_that_is_given_to_the_driver():
    with pytest.raises(weightsync.SettingsError, match=r"as in Vllm\(url, pause_mode="):
        Driver([], pause_mode="keep")
