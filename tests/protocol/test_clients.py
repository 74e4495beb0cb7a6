"""The library against peers that were written from the protocol page alone."""

import numpy as np
import pytest
import wire
import zmq

import weightsync


def model():
    random = np.random.default_rng(1)
    embed = random.standard_normal((300, 17)).astype(np.float16)
    return {
        "flag": np.array([True]),
        "embed": embed,
        "nothing": np.zeros((2, 0), np.float32),
        "step": np.array(5, np.int64),
        "head": embed,
        "odd é": random.integers(0, 255, 4099, np.uint8),
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "key"
    path.touch(0o600)
    path.write_text("weightsync-key-v1 " + "5a" * 32 + "\n")
    return path


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("way", [dict, lambda tensors: iter(tensors.items())], ids=["list", "add"])
def test_a_consumer_from_the_page_reads_the_library(transport, way, key_file, meanwhile):
    with weightsync.Producer("tcp://127.0.0.1:0", key_file=key_file, chunk_size=1000) as producer:
        taken = meanwhile(wire.consume, producer.endpoint, transport, key_file)
        report = producer.publish(way(model()), version=-3)
    assert [(each.name, each.transport) for each in report.committed] == [
        ("from the page", transport)
    ]
    assert taken.result()[0] == -3
    assert_same(taken.result()[1], model())


def test_the_library_reads_a_producer_from_the_page(key_file, meanwhile):
    destinations = {name: np.zeros_like(array) for name, array in model().items()}
    with wire.End(zmq.ROUTER, key_file) as end:
        port = end.socket.bind_to_random_port("tcp://127.0.0.1")
        with weightsync.Consumer(f"tcp://127.0.0.1:{port}", key_file=key_file) as consumer:
            sent = meanwhile(wire.produce, end, 12, model(), 4096)
            consumer.poll(timeout=wire.PATIENCE).apply(destinations)
            sent.result()
            assert consumer.version == 12
    assert_same(destinations, model())


@pytest.mark.parametrize("was_dropped", [False, True], ids=["kept", "dropped"])
@pytest.mark.parametrize("fault", ["digest", "tie"])
def test_wrong_bytes_are_blamed_only_if_no_abort_was_on_its_way(
    fault, was_dropped, endpoint, meanwhile
):
    sent = model() | {"head": np.zeros_like(model()["head"])}
    destinations = {name: np.zeros_like(array) for name, array in sent.items()}
    if fault == "tie":
        destinations["head"] = destinations["embed"]

    def produce(end):
        wire.send_payload(end, 12, sent, 4096, digests_of=model() if fault == "digest" else sent)
        end.receive("echo")
        if was_dropped:
            end.send("abort", reason="it was silent")
        end.send("echo")
        return end.receive("aborted" if was_dropped else "fail")

    expected, text = {
        "digest": (weightsync.CorruptError, "differ from those sent for head"),
        "tie": (weightsync.MismatchError, "sends different values"),
        "drop": (weightsync.AbortedError, "went on without this consumer: it was silent"),
    }["drop" if was_dropped else fault]
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint) as consumer:
        end.socket.bind(endpoint)
        produced = meanwhile(produce, end)
        with pytest.raises(expected, match=text):
            consumer.poll(timeout=wire.PATIENCE).apply(destinations)
        assert was_dropped or text in produced.result()["reason"]
        produced.result()
        assert consumer.dirty


OTHER_PROTOCOLS = [wire.PROTOCOL - 1, wire.PROTOCOL + 1]
REMEDY = "install the same release of weightsync on both sides"


@pytest.mark.parametrize("other", OTHER_PROTOCOLS)
def test_a_producer_refuses_a_consumer_of_another_protocol(other, endpoint):
    reason = f"protocol version {wire.PROTOCOL} and the consumer version {other}; {REMEDY}"
    with weightsync.Producer(endpoint, accept_timeout=0) as producer, wire.End(zmq.DEALER) as end:
        end.socket.connect(endpoint)
        end.send("hello", protocol=other, consumer=7, session=1, name="gen-0")
        assert reason in end.receive("reset")["reason"]
        assert producer.status() == []
        with pytest.raises(weightsync.Error, match=f"consumer gen-0 was refused: .*{reason}"):
            producer.publish(model(), version=1)


@pytest.mark.parametrize("other", OTHER_PROTOCOLS)
def test_a_consumer_refuses_a_producer_of_another_protocol(other, endpoint):
    reason = f"protocol version {other} and the consumer version {wire.PROTOCOL}; {REMEDY}"
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint) as consumer:
        end.socket.bind(endpoint)
        end.common["protocol"] = other
        wire.offer(end, 1, wire.pack(name="x", dtype="int8"))
        assert reason in end.receive("fail")["reason"]
        with pytest.raises(weightsync.ProtocolError, match=reason):
            consumer.poll(timeout=wire.PATIENCE)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"name": "x" * 4097}, "longer than 4096 bytes"),
        ({"shape": [1] * 17}, "at most 16 integers"),
        ({"shape": [1 << 40, 1 << 40]}, "too large"),
        ({"shape": [-1]}, "negative"),
        ({"dtype": "float7"}, "not a dtype"),
        ({"tied": 1}, "tied to a tensor that differs"),
    ],
)
def test_a_manifest_past_a_limit_is_refused_with_the_reason(entry, reason, endpoint, meanwhile):
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint) as consumer:
        end.socket.bind(endpoint)
        offered = meanwhile(wire.offer, end, 1, wire.pack(**{"name": "x", "dtype": "int8"} | entry))
        with pytest.raises(weightsync.Error, match=reason):
            consumer.poll(timeout=wire.PATIENCE)
        offered.result()
        assert reason in end.receive("fail")["reason"]
        assert not consumer.dirty


def test_more_tensors_than_the_limit_are_refused(endpoint, meanwhile):
    template = wire.pack(name="0000000", dtype="int8")
    entries = b"".join(template.replace(b"0000000", b"%07d" % i) for i in range(2**21 + 1))
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint) as consumer:
        end.socket.bind(endpoint)
        offered = meanwhile(wire.offer, end, 1, entries)
        with pytest.raises(weightsync.Error, match="more than 2097152 tensors"):
            consumer.poll(timeout=wire.PATIENCE)
        offered.result()


def test_a_million_tensors_arrive_over_tcp(key_file, meanwhile):
    names = [f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.weight" for i in range(1_000_000)]
    source = np.arange(2 * len(names), dtype=np.int32).reshape(-1, 2)
    target = np.zeros_like(source)
    with (
        weightsync.Producer("tcp://127.0.0.1:0", key_file=key_file, transport="tcp") as producer,
        weightsync.Consumer(producer.endpoint, key_file=key_file) as consumer,
    ):
        destinations = dict(zip(names, target, strict=True))
        taken = meanwhile(lambda: consumer.poll(timeout=10 * wire.PATIENCE).apply(destinations))
        report = producer.publish(dict(zip(names, source, strict=True)), version=1)
        taken.result()
    assert (report.tensors, report.bytes) == (len(names), source.nbytes)
    np.testing.assert_array_equal(target, source)
