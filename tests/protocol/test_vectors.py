"""This release must take the bytes of recorded peers, and answer as the recording does."""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest
import wire
import zmq
from record import EMBED, TENSORS, blank, readable

import weightsync

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
# Chosen afresh by whoever sends them.
CHOSEN = {"epoch", "consumer", "host", "manifest", "generation", "routes", "request", "endpoint"}


def frames_of(recorded):
    return [bytes.fromhex(frame) for frame in recorded["frames"]]


def test_the_readable_fields_are_those_of_the_frames():
    for recorded in (each for conversation in VECTORS.values() for each in conversation):
        fields = msgpack.unpackb(frames_of(recorded)[0])
        assert {key: readable(value) for key, value in fields.items()} == recorded["fields"]


def place_of(fields):
    return fields["type"], fields.get("index"), fields.get("session"), fields.get("body")


def play(end, conversation, role):
    """Says what `role` said, up to the end of the update, and checks what the other end says."""
    chosen, heard = {}, []
    kinds = {each["fields"]["type"] for each in VECTORS[conversation] if each["from"] != role}
    for recorded in VECTORS[conversation]:
        fields, *bulk_frames = frames_of(recorded)
        fields = msgpack.unpackb(fields)
        if fields["type"] == "inquire":
            return
        if fields["type"] == "transport" and recorded["from"] == "consumer":
            continue
        if recorded["from"] == role:
            fields |= {key: chosen[key] for key in fields if key in chosen}
            end.send_frames(msgpack.packb(fields), *bulk_frames)
        else:
            # Parts and announcements may pass each other.
            while place_of(fields) not in map(place_of, heard):
                heard.append(end.receive(*kinds))
            got = next(each for each in heard if place_of(each) == place_of(fields))
            if fields["type"] in ("hello", "welcome", "offer", "route"):
                chosen |= {key: got[key] for key in CHOSEN & set(fields)}
            # What an error says is not part of the protocol, and padding may hold anything.
            for key in set(fields) - CHOSEN - {"reason"}:
                assert got.get(key) == fields[key] or (
                    key == "entries" and fields.get("shard_map")
                ), key
            assert len(got.get("bulk_frame", b"")) == sum(map(len, bulk_frames))


def shard_of(array, offset):
    return {"embed": weightsync.Shard(array, (5, 8), offset)}


@pytest.mark.parametrize("conversation", ["tcp", "shards"])
def test_a_recorded_producer_is_understood(conversation, endpoint, meanwhile):
    corner = np.zeros((2, 4), np.int16)
    destinations = blank() if conversation == "tcp" else shard_of(corner, (2, 4))
    with (
        wire.End(zmq.ROUTER) as end,
        weightsync.Consumer(endpoint, name="gen-0", transport="tcp") as consumer,
    ):
        end.socket.bind(endpoint)
        taken = meanwhile(lambda: consumer.poll(timeout=wire.PATIENCE).apply(destinations))
        play(end, conversation, "producer")
        taken.result()
        assert consumer.version == 7
    if conversation == "tcp":
        np.testing.assert_equal(destinations, TENSORS)
    else:
        np.testing.assert_equal(corner, EMBED[2:4, 4:8])


@pytest.mark.parametrize("conversation", ["tcp", "shards"])
def test_a_recorded_consumer_is_served(conversation, endpoint, meanwhile):
    sent = TENSORS if conversation == "tcp" else shard_of(EMBED[1:4], (1, 0))
    with (
        weightsync.Producer(endpoint, chunk_size=64, slots=2) as producer,
        wire.End(zmq.DEALER) as end,
    ):
        end.socket.connect(endpoint)
        report = meanwhile(producer.publish, sent, version=7)
        play(end, conversation, "consumer")
        assert [each.name for each in report.result().committed] == ["gen-0"]


@pytest.mark.parametrize(("conversation", "state"), [("checked", "ready"), ("dropped", "empty")])
def test_a_rank_that_checks_understands_a_recorded_producer(
    conversation, state, endpoint, meanwhile
):
    rank = {"name": "gen-0", "replica": "gen", "rank": 0, "world_size": 2, "transport": "tcp"}
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint, **rank) as consumer:

        def take():
            update = consumer.poll(timeout=wire.PATIENCE)
            unused = update.find_unused([1, 2])
            if conversation == "checked":
                update.report_loader(1, "it is repacked")
                update.apply(blank())
            return unused

        end.socket.bind(endpoint)
        taken = meanwhile(take)
        play(end, conversation, "producer")
        assert (taken.result(), consumer.state) == ([1], state)


@pytest.mark.parametrize("conversation", ["reset", "withdrawn"])
def test_an_idle_consumer_answers_a_recorded_producer(conversation, endpoint):
    with wire.End(zmq.ROUTER) as end, weightsync.Consumer(endpoint, name="gen-0"):
        end.socket.bind(endpoint)
        play(end, conversation, "producer")


@pytest.mark.parametrize("conversation", ["unwelcome", "located"])
def test_an_idle_producer_answers_a_recorded_peer(conversation, endpoint):
    with weightsync.Producer(endpoint, rank=0, world_size=2), wire.End(zmq.DEALER) as end:
        end.socket.connect(endpoint)
        play(end, conversation, "consumer")
