"""What the log says while an update takes long."""

import logging
import re
import time

import numpy as np
import pytest

from support import PATIENCE, Link

WEIGHTS = {f"w{index}": np.ones(1000, np.uint8) for index in range(400)}


@pytest.fixture
def slow_link(endpoint, caplog):
    caplog.set_level(logging.INFO, "weightsync")
    with Link(endpoint, {"chunk_size": 1000}) as link:
        yield link


def lines_of(caplog, verb):
    return [message for message in caplog.messages if message.startswith(f"{verb} version")]


@pytest.mark.parametrize("source", ["mapping", "iterator", "snapshot"])
def test_both_ends_log_a_long_transfer_and_not_a_short_one(slow_link, caplog, capfd, source):
    def load_slowly(batch):
        if not (lines_of(caplog, "sending") and lines_of(caplog, "receiving")):
            time.sleep(0.03)
            if source == "snapshot":
                assert not delivery.done  # this delivers what its thread has logged

    weights = iter(WEIGHTS.items()) if source == "iterator" else WEIGHTS
    if source == "snapshot":
        delivery = slow_link.producer.publish(weights, version=1, wait=False)
        slow_link.consumer.poll().load(load_slowly)
        delivery.wait(PATIENCE)
    else:
        sent, update = slow_link.offer(weights)
        update.load(load_slowly)
        sent.result(PATIENCE)

    share = "" if source == "iterator" else r" of 400\.0 kB \(\d\d?%\)"
    for verb in ("sending", "receiving"):
        line = lines_of(caplog, verb)[0]
        found = re.fullmatch(rf"{verb} version 1: ([\d.]+) kB{share}, ([\d.]+) kB/s", line)
        assert found, line
        done, rate = map(float, found.groups())
        assert 0 < rate <= done / 5 + 0.1

    caplog.clear()
    slow_link.version = 1
    slow_link.load({"w0": WEIGHTS["w0"]})
    assert lines_of(caplog, "sending") + lines_of(caplog, "receiving") == []
    assert capfd.readouterr() == ("", "")


def test_a_long_wait_for_consumers_is_logged_once(slow_link, caplog, endpoint):
    sent = slow_link.thread.submit(slow_link.producer.publish, WEIGHTS, version=7)
    expected = f"version 7 is waiting for consumers on endpoint {endpoint}"
    while expected not in caplog.messages:
        assert not sent.done()
        time.sleep(0.1)
    time.sleep(0.2)
    slow_link.consumer.poll().load(len)
    sent.result(PATIENCE)
    assert caplog.messages.count(expected) == 1
