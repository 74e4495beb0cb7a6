"""Records conversations between a real producer and consumer: python record.py NAME... >> new.json

Add a new conversation to vectors.json. Unless the protocol's version rises, never record again one
that is there: it stands for the programs that were written against it.
"""

import contextlib
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import wire
import zmq

import weightsync

EMBED = np.arange(40, dtype=np.int16).reshape(5, 8)
TENSORS = {"embed": EMBED, "scale": np.array(0.5, np.float32), "head": EMBED}


def readable(value):
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def relay(front, back_endpoint, stop, heard, cut):
    """When `cut` is set, it reaches the producer by new connections."""
    backs = {}

    def note(sender, frames):
        fields = {key: readable(value) for key, value in msgpack.unpackb(frames[0]).items()}
        heard.append({"from": sender, "fields": fields, "frames": [each.hex() for each in frames]})

    while not stop.is_set():
        if cut.is_set():
            cut.clear()
            while backs:
                backs.popitem()[1].close(0)
        for ready in zmq.select([front, *backs.values()], [], [], 0.01)[0]:
            frames = ready.recv_multipart()
            if ready is not front:
                note("producer", frames)
                front.send_multipart([next(k for k in backs if backs[k] is ready), *frames])
                continue
            if frames[0] not in backs:
                backs[frames[0]] = front.context.socket(zmq.DEALER)
                backs[frames[0]].connect(back_endpoint)
            note("consumer", frames[1:])
            backs[frames[0]].send_multipart(frames[1:])
    for socket in front, *backs.values():
        socket.close(0)


@contextlib.contextmanager
def relayed(back=None):
    """Gives the consumer's endpoint, the producer's, what has been heard, and the relay's `cut`."""
    heard, stop, cut = [], threading.Event(), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        socket = zmq.Context.instance().socket(zmq.ROUTER)
        socket.bind("tcp://127.0.0.1:0" if back else f"ipc://{folder}/front")
        front, back = socket.last_endpoint.decode(), back or f"ipc://{folder}/back"
        pool.submit(relay, socket, back, stop, heard, cut)
        try:
            yield front, back, heard, cut
        finally:
            stop.set()


def without(chatter, heard):
    return [each for each in heard if each["fields"]["type"] not in chatter]


def converse(sent, destinations, chatter=wire.CHATTER, **consumer_settings):
    with (
        relayed() as (front, back, heard, _),
        ThreadPoolExecutor() as pool,
        weightsync.Consumer(front, name="gen-0", stripes=1, **consumer_settings) as consumer,
    ):
        with weightsync.Producer(back, chunk_size=64, slots=2) as producer:
            pool.submit(lambda: consumer.poll(timeout=60).apply(destinations))
            with contextlib.suppress(weightsync.Error, RuntimeError):
                producer.publish(sent, version=7)
            with wire.End(zmq.DEALER) as asker:
                asker.socket.connect(front)
                asker.send("inquire")
                asker.receive("survey")
        time.sleep(0.1)
    return without(chatter, heard)


def reconnect():
    """An idle consumer's connection is replaced, so that its ping comes from a stranger."""
    with (
        relayed() as (front, back, heard, cut),
        weightsync.Producer(back),
        weightsync.Consumer(front, name="gen-0"),
    ):
        time.sleep(0.45)
        cut.set()
        time.sleep(0.3)
        return heard.copy()


def unwelcome():
    """The hello has its fields in the library's order, as every vector must."""
    with (
        relayed() as (front, back, heard, _),
        weightsync.Producer(back),
        wire.End(zmq.DEALER) as end,
    ):
        end.socket.connect(front)
        end.send("hello", consumer=7, session=1, rank=2, ranks=2, replica="gen")
        end.receive("reset")
    return heard


def supersede():
    """A newer snapshot comes while the consumer's caller has not seen the offer of the last."""
    with (
        relayed() as (front, back, heard, _),
        weightsync.Producer(back) as producer,
        weightsync.Consumer(front, name="gen-0"),
    ):
        for version in 7, 8:
            producer.publish(TENSORS, version=version, wait=False)
            time.sleep(0.5)
        return without(wire.CHATTER, heard)


def gather_ranks():
    """Rank 1 stands in the consumer's place. No consumer comes, so the update then fails."""
    ranks = {"world_size": 2, "security": "none", "accept_timeout": 1}
    with (
        weightsync.Producer("tcp://127.0.0.1:0", rank=0, **ranks) as first,
        relayed(first.endpoint) as (front, _, heard, _),
        weightsync.Producer(front, rank=1, **ranks) as second,
        ThreadPoolExecutor() as pool,
    ):
        for producer in first, second:
            pool.submit(producer.publish, TENSORS, version=7)
            time.sleep(0.3)
    return heard


def check_in_replica(drops):
    """Rank 0 of a replica is heard. Both look for unused tensors, and apply or are dropped."""
    ranks = {"replica": "gen", "world_size": 2, "transport": "tcp", "stripes": 1}
    with (
        relayed() as (front, back, heard, _),
        ThreadPoolExecutor() as pool,
        weightsync.Producer(back, chunk_size=64, slots=2) as producer,
        weightsync.Consumer(front, name="gen-0", rank=0, **ranks) as first,
        weightsync.Consumer(back, name="gen-1", rank=1, **ranks) as second,
    ):

        def check(consumer, unused):
            update = consumer.poll(timeout=60)
            update.find_unused(unused)
            update.report_loader(1, "it is repacked")
            return update

        def invite(_):
            ids = [each.id for each in producer.status()]
            producer.invite(ids)
            for update in list(pool.map(check, [first, second], [[1, 2], [1]])):
                if not drops:
                    pool.submit(update.apply, blank())
            if drops:
                producer.drop(ids, "no rank uses scale")

        time.sleep(0.5)
        with contextlib.suppress(weightsync.Error):
            producer.publish(TENSORS, version=7, before_offer=invite)
        time.sleep(0.1)
        return without(wire.CHATTER, heard)


def blank():
    return {name: np.zeros_like(array) for name, array in TENSORS.items()}


def cut_short():
    yield "embed", EMBED
    raise RuntimeError("the loss is NaN")


def slowly():
    for pair in TENSORS.items():
        yield pair
        time.sleep(0.15)


CONVERSATIONS = {
    "tcp": lambda: converse(TENSORS, blank(), transport="tcp"),
    "shm": lambda: converse(iter(TENSORS.items()), blank()),
    "refused": lambda: converse(TENSORS, {"embed": np.zeros(3)}),
    "aborted": lambda: converse(cut_short(), blank()),
    "shards": lambda: converse(
        {"embed": weightsync.Shard(EMBED[1:4], (5, 8), (1, 0))},
        {"embed": weightsync.Shard(np.zeros((2, 4), np.int16), (5, 8), (2, 4))},
        transport="tcp",
    ),
    "working": lambda: converse(slowly(), blank(), chatter={"keep_awake", "offer_soon"}),
    "reset": reconnect,
    "unwelcome": unwelcome,
    "withdrawn": supersede,
    "located": gather_ranks,
    "checked": lambda: check_in_replica(drops=False),
    "dropped": lambda: check_in_replica(drops=True),
}

if __name__ == "__main__":
    conversations = (
        f'"{name}": [\n' + ",\n".join(map(json.dumps, CONVERSATIONS[name]())) + "\n]"
        for name in sys.argv[1:]
    )
    print("{\n" + ",\n".join(conversations) + "\n}")
