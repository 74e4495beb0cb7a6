"""Updates between network namespaces, over links that are slow or cut. They need root."""

import time

import pytest
from agents import sync

ENDPOINT = "tcp://10.77.0.1:7000"
TIMEOUT = 2


def test_auto_finds_tcp_and_every_host_gets_exact_weights(network, fleet):
    fleet.settings["transport"] = "auto"
    producer = fleet.producer("tcp://*:7000", network.host(1), consumers=2, chunk_size="1500KiB")
    sync([producer], [fleet.consumer(ENDPOINT, network.host(number)) for number in (2, 3)])


def test_a_delay_of_50_ms_each_way_changes_no_byte(network, fleet):
    network.delay(0.05)
    producer = fleet.producer(ENDPOINT, network.host(1), chunk_size="1500KiB", slots=3)
    sync([producer], [fleet.consumer(ENDPOINT, network.host(2))])
    # The offer, two windows of chunks and the commit each take a round trip, so the line did delay.
    assert producer.last["seconds"] > 0.4


@pytest.mark.parametrize("stripes", [1, 4])
def test_a_link_is_alive_though_no_part_crosses_it_within_the_timeout(stripes, network, fleet):
    fleet.model = stripes, 1024
    fleet.settings |= {"timeout": TIMEOUT, "accept_timeout": 30}
    network.throttle(2, f"{2 * stripes}mbit")
    producer = fleet.producer(ENDPOINT, network.host(1))
    sync([producer], [fleet.consumer(ENDPOINT, network.host(2), stripes=stripes)], [1])
    assert producer.last["seconds"] > 2 * TIMEOUT


def cut_during_update(network, producers, consumer, host):
    for producer in producers:
        producer.post("publish", 2)
    assert consumer.post("read_first_batch").result()["wrong"] == []
    network.cut(host)
    cut_at = time.monotonic()
    consumer.post("read_rest")
    failures = [side.failure() for side in (*producers, consumer)]
    assert consumer.last["state"] == "dirty"
    return failures, time.monotonic() - cut_at


def await_recovery(producers, consumer):
    """TCP backs off while a link is down, so for a moment after it an update may still time out."""
    for version in range(10, 15):
        consumer.post("apply")
        for producer in producers:
            producer.post("publish", version)
        if not [side for side in (*producers, consumer) if "error" in side.wait()]:
            assert (consumer.last["wrong"], consumer.last["version"]) == ([], version)
            return
        assert consumer.last["state"] == "dirty" or consumer.last["wrong"] == []
    pytest.fail(f"no update has worked since: {producers[0].last}, {consumer.last}")


def test_a_cut_link_fails_both_sides_in_time_and_works_once_restored(network, fleet):
    fleet.settings |= {"timeout": TIMEOUT, "accept_timeout": 10}
    producer = fleet.producer(ENDPOINT, network.host(1), chunk_size="512KiB", slots=2)
    consumer = fleet.consumer(ENDPOINT, network.host(2))
    sync([producer], [consumer], [1])
    failures, seconds = cut_during_update(network, [producer], consumer, 2)
    assert all(f"for {TIMEOUT} s" in failure for failure in failures), failures
    assert seconds < 2 * TIMEOUT
    network.restore(2)
    await_recovery([producer], consumer)
    sync([producer], [consumer])


def test_two_ranks_on_two_hosts_serve_a_third_and_outlast_its_cut_link(network, fleet):
    fleet.settings |= {"transport": "auto", "timeout": TIMEOUT, "accept_timeout": 10}
    ring = {"chunk_size": "256KiB", "slots": 2}
    ranks = [
        fleet.producer(ENDPOINT, network.host(1 + rank), rank=rank, world_size=2, **ring)
        for rank in range(2)
    ]
    consumer = fleet.consumer(ENDPOINT, network.host(3))
    sync(ranks, [consumer])
    tensors, kibibytes = fleet.model
    assert ranks[0].last["wire_bytes"] == tensors * kibibytes << 10
    cut_during_update(network, ranks, consumer, 3)
    network.restore(3)
    await_recovery(ranks, consumer)
