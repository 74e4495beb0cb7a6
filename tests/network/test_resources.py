"""What a process gives to its connections and its waits: descriptors, memory and wake-ups."""

import contextlib
import time
import uuid
from pathlib import Path

import mocks
import pytest
from agents import LOOPBACK, MIB, free_endpoint, sync

CURVE_GREETING = mocks.PLAIN_GREETING.replace(b"NULL\0", b"CURVE")
LIMIT = 200


@pytest.fixture(params=["tcp", "local"])
def endpoint(request):
    return free_endpoint() if request.param == "tcp" else f"test-{uuid.uuid4().hex[:16]}"


def test_a_producer_with_no_descriptor_left_lives_and_takes_the_consumer_later(fleet, endpoint):
    producer = fleet.producer(endpoint)
    producer.post("limit_descriptors", LIMIT, 0).result()
    consumer = fleet.consumer(endpoint)
    assert not consumer.post("poll", 1).result()["offered"]
    producer.post("close_files", LIMIT).result()
    sync([producer], [consumer], [1])
    assert producer.log.count("cannot accept a connection") == 1
    assert "ulimit -n" in producer.log


@pytest.mark.parametrize("role", ["Producer", "Consumer"])
def test_opening_with_any_number_of_descriptors_left_fails_or_works(role, fleet, endpoint):
    agent = fleet.start()
    opening = ("open", role, 1, 1, fleet.settings | {"endpoint": endpoint})
    agent.post(*opening).result()
    agent.post("close").result()
    outcomes = []
    for free in range(48):
        agent.post("close_files", LIMIT).result()
        agent.post("limit_descriptors", LIMIT, free).result()
        outcomes.append(agent.post(*opening).wait().get("error"))
        if outcomes[-1] is None:
            agent.post("close").result()
    assert (outcomes[0] is None, outcomes[-1]) == (False, None)
    assert [error for error in outcomes if error and "ulimit -n" not in error] == []


def test_a_client_with_no_key_cannot_begin_a_large_frame(fleet):
    producer = fleet.producer(LOOPBACK)
    with mocks.connect_plainly(producer.endpoint) as connection:
        connection.settimeout(5)  # half of what ZeroMQ allows for any handshake
        connection.sendall(CURVE_GREETING + b"\x06" + MIB.to_bytes(8, "big"))
        assert len(mocks.read_until_hung_up(connection)) <= len(CURVE_GREETING)
    sync([producer], [fleet.consumer(producer.endpoint)], [1])


@pytest.mark.parametrize("opening", [b"", CURVE_GREETING], ids=["silent", "greeting"])
def test_idle_clients_with_no_key_give_way_to_consumers(opening, fleet):
    producer = fleet.producer(LOOPBACK)
    producer.post("limit_descriptors", LIMIT).result()
    early = fleet.consumer(producer.endpoint)
    sync([producer], [early], [1])
    with contextlib.ExitStack() as idle:
        connections = []
        for _ in range(2 * LIMIT):
            connections.append(idle.enter_context(mocks.connect_plainly(producer.endpoint)))
            connections[-1].sendall(opening)
        for connection in connections[:LIMIT]:
            connection.settimeout(5)  # half of what ZeroMQ allows for any handshake
            mocks.read_until_hung_up(connection)
        late = fleet.consumer(producer.endpoint)
        late.post("poll", 0.5).result()
        sync([producer], [early, late], [2])
    assert producer.log.count("have not finished their handshake") == 1
    assert "lost its connection" not in producer.log


def test_tcp_leaves_large_blocks_of_the_application_to_their_own_mappings(fleet):
    producer = fleet.producer()
    consumer = fleet.consumer(producer.endpoint)
    sync([producer], [consumer])
    assert consumer.post("allocate", 24 * MIB).result()["mapped"]


def count_sleeps(agent):
    statuses = (
        path.read_text() for path in Path(f"/proc/{agent.process.pid}/task").glob("*/status")
    )
    return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in statuses)


@pytest.mark.parametrize("has_producer", [True, False])
def test_a_consumer_that_waits_wakes_far_less_often_than_every_5_ms(has_producer, fleet, endpoint):
    producer = fleet.producer(endpoint) if has_producer else None
    consumer = fleet.consumer(endpoint).post("apply")
    time.sleep(1.5)
    before, began = count_sleeps(consumer), time.monotonic()
    time.sleep(2)
    assert count_sleeps(consumer) - before < (time.monotonic() - began) / 0.01
    (producer or fleet.producer(endpoint)).post("publish", 1)
    consumer.expect_ready(1)
