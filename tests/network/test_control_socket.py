"""Bad input from mock peers, on both kinds of endpoint. It is refused in bounded memory, and the
next update works."""

import contextlib
import random
import socket
import tempfile

import mocks
import pytest
import zmq
from agents import LOOPBACK, MIB, PATIENCE, sync, write_key
from mocks import MockConsumer, MockProducer, pack
from zmq.utils.monitor import recv_monitor_message

HUGE = 2**64 - 1
CHUNK = MockProducer.CHUNK
BAD_MESSAGES = [
    b"",
    b"\xc1",
    pack("hello", consumer=1)[:-3],
    pack("hello", consumer="text", timeout=[]),
    b"\xdd\xff\xff\xff\xff",  # an array of 2^32 - 1 elements
    b"\xdf\xff\xff\xff\xff",  # a map of as many
    b"\x81\xa7entries\xc6\xff\xff\xff\xff",  # as many bytes
    b"\x81\xa1x" + b"\x91" * 100_000,  # deep nesting
    b"\x81\xa1x\xdd\x00\x40\x00\x00" + bytes(4 * MIB),  # 96 MiB, if each element were unpacked
    *(random.Random(size).randbytes(size) for size in range(1, 200)),
]


@pytest.fixture
def context():
    made = zmq.Context()
    yield made
    made.destroy(linger=0)


@pytest.fixture
def key(fleet, tmp_path):
    fleet.settings["key_file"] = write_key(tmp_path / "key")
    return fleet.settings["key_file"]


@pytest.fixture(params=["tcp", "local"])
def endpoint(request):
    # The test's own folder may be too deep for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield LOOPBACK if request.param == "tcp" else f"ipc://{folder}/socket"


def open_pair(fleet, endpoint, **settings):
    producer = fleet.producer(endpoint, chunk_size="1MiB", slots=2, **settings)
    consumer = fleet.consumer(producer.endpoint)
    sync([producer], [consumer], [1])
    producer.mark_memory()
    return producer, consumer


def test_a_producer_hangs_up_on_bytes_that_are_not_its_protocol(fleet, endpoint):
    producer, consumer = open_pair(fleet, endpoint)
    greeted = mocks.PLAIN_GREETING + mocks.ready_command(b"DEALER")
    encrypted = mocks.PLAIN_GREETING.replace(b"NULL\0", b"CURVE")
    for length in (2 * mocks.REQUEST_FRAME_BYTES, 2**40, HUGE):
        declared = length.to_bytes(8, "big")
        for start in (greeted + b"\x02", encrypted + b"\x06", b"\xff"):
            with mocks.connect_plainly(producer.endpoint) as connection:
                connection.sendall(start + declared + b"\0junk")
                mocks.read_until_hung_up(connection)
    with contextlib.ExitStack() as unfinished:
        for size in (0, 1, 11, 63, 70):
            unfinished.enter_context(mocks.connect_plainly(producer.endpoint)).sendall(
                greeted[:size]
            )
        sync([producer], [consumer], [2])
    assert producer.growth < 16 * MIB


def test_a_producer_drops_bad_messages_and_extra_frames(fleet, endpoint, key, context):
    producer, consumer = open_pair(fleet, endpoint, accept_grace=0)
    mock = MockConsumer(context, producer.endpoint, key).connect()
    for message in BAD_MESSAGES:
        mock.send(message)
    # ZeroMQ holds all the frames of a message, but one message's memory must serve the next.
    for turn in range(1, 9):
        mock.send(pack("ping"), *[bytes(1000)] * 5000)
        mock.join(turn)
    mock.say("bye")
    sync([producer], [consumer], [2])
    assert producer.growth < 32 * MIB


def test_a_client_that_knows_only_the_public_key_is_refused(fleet, key, context, tmp_path):
    producer = fleet.producer()
    mock = MockConsumer(context, producer.endpoint, key, write_key(tmp_path / "other"))
    events = mock.socket.get_monitor_socket(
        zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
    )
    mock.connect()
    assert events.poll(PATIENCE * 1000)
    assert recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    mock.socket.disable_monitor()


def test_older_versions_of_zeromq_are_no_way_past_the_key(fleet, key):
    producer = fleet.producer()
    hello = pack("hello", consumer=1, session=1)
    version_1 = b"\x01\x00" + bytes([len(hello) + 1, 0]) + hello
    version_2 = mocks.PLAIN_GREETING[:10] + b"\x01\x05\x00\x00" + bytes([0, len(hello)]) + hello
    for opening in (version_1, version_2):
        with mocks.connect_plainly(producer.endpoint) as connection:
            connection.sendall(opening)
            assert b"welcome" not in mocks.read_until_hung_up(connection)


def test_a_consumer_that_forges_stripes_and_acks_harms_only_itself(fleet, endpoint, key, context):
    producer, consumer = open_pair(fleet, endpoint, accept_grace=30)
    mock = MockConsumer(context, producer.endpoint, key).connect()
    mock.join(5)
    producer.post("publish", 2)
    consumer.post("apply")
    mock.accept()
    for number in range(2000):
        mock.say_stripe(consumer=5)
        mock.say_stripe(consumer=HUGE - number)
        mock.say_part(bytes(20_000), index=number, offset=HUGE)
    mock.say("ack", index=HUGE)
    consumer.expect_ready(2)
    report = producer.result()
    assert (report["committed"], len(report["failed"])) == (["tcp"], 1)
    assert "out of turn" in report["failed"][0]
    mock.say("bye")
    sync([producer], [consumer], [3])
    assert producer.growth < 32 * MIB


def test_a_flood_of_hellos_during_an_update_is_not_remembered(fleet, key, context):
    producer, consumer = open_pair(fleet, LOOPBACK, accept_grace=0)
    mock, witness = (MockConsumer(context, producer.endpoint, key).connect() for _ in range(2))
    producer.post("publish", 2)
    witness.join(1)
    witness.expect("offer")
    for number in range(2, 20_000):
        mock.say("hello", consumer=number, session=number)
    mock.say("locate", rank=1, ranks=2)
    mock.expect("located")
    consumer.post("apply").expect_ready(2)
    assert len(producer.result()["failed"]) < 100
    assert producer.growth < 16 * MIB


@pytest.fixture
def served(fleet, endpoint, key, context):
    """A mock producer, and a consumer that holds its version 1."""
    fleet.model = 1, MockProducer.ROWS
    mock = MockProducer(context, endpoint, key)
    consumer = fleet.consumer(mock.endpoint)
    mock.welcome()
    expect_update(mock, consumer, 1)
    consumer.mark_memory()
    return mock, consumer


def expect_update(mock, consumer, version):
    consumer.post("apply")
    mock.publish(version)
    consumer.expect_ready(version)


# The index, offset and size of each part that is sent for a first chunk.
FORGED_PARTS = {
    "beyond the ring": [(2, 0, CHUNK)],
    "with a huge index": [(HUGE, 0, CHUNK)],
    "at a huge offset": [(0, HUGE, CHUNK)],
    "one byte late": [(0, 1, CHUNK)],
    "larger than a chunk": [(0, 0, CHUNK + 1)],
    "overlapping": [(0, 0, CHUNK // 2)] * 2,
    "empty": [(0, 0, 0), (0, 0, CHUNK)],
    "too many": [(0, offset, 1) for offset in range(600)],
    "without end": [(1, 0, CHUNK)] * 500,
}


def test_a_consumer_refuses_parts_that_do_not_fit(served):
    mock, consumer = served
    for version, (fault, parts) in enumerate(FORGED_PARTS.items(), 2):
        consumer.post("apply")
        assert mock.offer(99)["type"] == "accept"
        mock.say("chunk", index=0, size=CHUNK)
        for index, offset, size in parts:
            mock.say_part(bytes(size), index=index, offset=offset)
        assert "parts do not fit" in mock.answer("ack").get("reason", ""), fault
        assert "ProtocolError" in consumer.failure()
        assert consumer.last["version"] != 99
        expect_update(mock, consumer, version)
    assert consumer.growth < 16 * MIB


def test_pings_are_not_taken_for_the_bytes_of_a_part(fleet, key, context):
    fleet.model = 1, MockProducer.ROWS
    mock = MockProducer(context, LOOPBACK, key)
    consumer = fleet.consumer(mock.endpoint, timeout=1, accept_timeout=PATIENCE)
    mock.welcome()
    consumer.post("apply")
    assert mock.offer(1)["type"] == "accept"
    mock.say("chunk", index=0, size=CHUNK)
    for _ in range(200):
        if (heard := mock.receive())["type"] == "fail":
            break
        for _ in range(20):
            mock.say("ping", working=True)
    assert "nothing arrived over tcp for 1 s" in heard.get("reason", "")


def test_a_consumer_refuses_rings_and_chunks_of_absurd_sizes(served):
    mock, consumer = served
    for chunk_bytes, slots in [(2**40, 2), (2**63, 2), (0, 2), (CHUNK, 0), (CHUNK, 2**60)]:
        consumer.post("apply")
        assert mock.offer(99, chunk_bytes, slots)["type"] == "fail"
        assert "ring" in consumer.failure()
        assert consumer.last["version"] == 1
    for size in (0, CHUNK + 1, HUGE):
        consumer.post("apply")
        mock.offer(99)
        mock.say("chunk", index=0, size=size)
        assert "chunks do not fit" in consumer.failure()
    expect_update(mock, consumer, 2)
    assert consumer.growth < 16 * MIB


def test_a_consumer_drops_bad_messages_and_parts_outside_an_update(served):
    mock, consumer = served
    mock.socket.router_mandatory = True  # so that a full queue waits, and drops nothing
    for message in BAD_MESSAGES:
        mock.send(message)
    for version in range(2, 10):
        mock.send(pack("ping"), *[bytes(1000)] * 5000)
        mock.say_part(bytes(4 * MIB))
        mock.say_stripe(consumer=HUGE)
        expect_update(mock, consumer, version)
    assert consumer.growth < 32 * MIB


def test_a_consumer_that_met_a_huge_frame_still_finds_the_next_producer(fleet):
    fleet.settings["security"] = "none"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        endpoint = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        consumer = fleet.consumer(endpoint)
        consumer.mark_memory()
        with server.accept()[0] as connection:
            connection.settimeout(PATIENCE)
            connection.sendall(mocks.PLAIN_GREETING + mocks.ready_command(b"ROUTER"))
            connection.sendall(b"\x02" + (2**40).to_bytes(8, "big") + b"junk")
            mocks.read_until_hung_up(connection)
    assert consumer.growth < 16 * MIB
    sync([fleet.producer(endpoint)], [consumer], [1])
