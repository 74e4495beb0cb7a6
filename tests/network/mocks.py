"""Peers that speak the protocol as docs/internals/protocol.md gives it, and can break it."""

import socket
import time
from pathlib import Path

import msgpack
import zmq
from agent import COLUMNS, contents
from agents import PATIENCE
from zmq.utils import z85

# What ZeroMQ's wire protocol, ZMTP 3.0, starts with when nothing is encrypted.
PLAIN_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
REQUEST_FRAME_BYTES = 64 << 10


def ready_command(socket_type):
    body = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4, "big") + socket_type
    return bytes([4, len(body)]) + body


def pack(kind, **fields):
    return msgpack.packb({"type": kind, "protocol": 2, **fields})


def keypair(key_file):
    secret = z85.encode(bytes.fromhex(Path(key_file).read_text().split()[1]))
    return zmq.curve_public(secret), secret


def connect_plainly(endpoint):
    kind, address = endpoint.split("://")
    connection = socket.socket(socket.AF_UNIX if kind == "ipc" else socket.AF_INET)
    connection.settimeout(PATIENCE)
    host, _, port = address.rpartition(":")
    connection.connect(address if kind == "ipc" else (host, int(port)))
    return connection


def read_until_hung_up(connection):
    heard = b""
    try:
        while data := connection.recv(4096):
            heard += data
    except ConnectionResetError:
        pass
    return heard


class Mock:
    def __init__(self, context, kind):
        self.socket = context.socket(kind)
        self.socket.rcvtimeo = self.socket.sndtimeo = PATIENCE * 1000
        self.common = {}

    def expect(self, *kinds, **fields):
        """Skips other messages."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            heard = self.receive()
            if heard["type"] in kinds and fields.items() <= heard.items():
                return heard
        raise AssertionError(f"no {kinds} came")

    def say(self, kind, *frames, **fields):
        self.send(pack(kind, **self.common | fields), *frames)

    def say_stripe(self, consumer):
        self.say("transport", transport="tcp", consumer=consumer)

    def say_part(self, data, **place):
        self.say("transport", data, transport="tcp", body=msgpack.packb(place))


class MockConsumer(Mock):
    def __init__(self, context, endpoint, key_file, own_key_file=None):
        super().__init__(context, zmq.DEALER)
        if endpoint.startswith("tcp://") and key_file:
            self.socket.curve_serverkey = keypair(key_file)[0]
            public, secret = keypair(own_key_file or key_file)
            self.socket.curve_publickey, self.socket.curve_secretkey = public, secret
        self.endpoint = endpoint

    def connect(self):
        self.socket.connect(self.endpoint)
        return self

    def send(self, *pieces):
        """The producer joins a message's frames."""
        frames = [
            piece[start : start + REQUEST_FRAME_BYTES]
            for piece in pieces
            for start in range(0, len(piece) or 1, REQUEST_FRAME_BYTES)
        ]
        self.socket.send_multipart(frames, copy=False)

    def receive(self):
        return msgpack.unpackb(self.socket.recv_multipart()[0])

    def join(self, identity):
        """Once this returns, the producer has read all that was sent before."""
        self.say("hello", consumer=identity, session=identity, name="mock")
        self.common["epoch"] = self.expect("welcome", session=identity)["epoch"]

    def accept(self):
        self.common["update"] = self.expect("offer")["update"]
        self.say("attach", transport="tcp")
        self.say("accept", transport="tcp", generation=self.expect("route")["generation"])


class MockProducer(Mock):
    """Serves one tensor of two chunks, over the control connection."""

    ROWS = 8
    CHUNK = ROWS * COLUMNS // 2

    def __init__(self, context, endpoint, key_file):
        super().__init__(context, zmq.ROUTER)
        if endpoint.startswith("tcp://"):
            self.socket.curve_secretkey = keypair(key_file)[1]
            self.socket.curve_server = True
        self.socket.bind(endpoint)
        self.endpoint = self.socket.last_endpoint.decode()
        self.common = {"epoch": 77, "update": 0}

    def send(self, *frames):
        self.socket.send_multipart([self.consumer, *frames], copy=False)

    def receive(self):
        self.last_peer, message = self.socket.recv_multipart()
        return msgpack.unpackb(message)

    def welcome(self):
        session = self.expect("hello")["session"]
        self.consumer = self.last_peer
        self.say("welcome", session=session)

    def offer(self, version, chunk_bytes=CHUNK, slots=2):
        """Gives the consumer's answer."""
        self.common["update"] += 1
        update = self.common["update"]
        entry = msgpack.packb({"name": "layer.0", "dtype": "uint8", "shape": [self.ROWS, COLUMNS]})
        self.say("offer", version=version, manifest=1, entries=entry, routes=update)
        self.expect("attach", update=update)
        ticket = msgpack.packb({"chunk_bytes": chunk_bytes, "slots": slots})
        self.say("route", transport="tcp", generation=update, ticket=ticket)
        return self.answer("accept")

    def answer(self, kind):
        return self.expect(kind, "fail", update=self.common["update"])

    def publish(self, version):
        """Its parts come last first, and before their chunks are announced, which is allowed."""
        assert self.offer(version)["type"] == "accept"
        stream = contents("layer.0", version, self.ROWS).tobytes()
        part = self.CHUNK // 4
        for start in reversed(range(0, len(stream), part)):
            index, offset = divmod(start, self.CHUNK)
            self.say_part(stream[start : start + part], index=index, offset=offset)
        for index in range(2):
            self.say("chunk", index=index, size=self.CHUNK)
        self.say("done", index=2)
        assert self.answer("prepared")["type"] == "prepared"
        self.say("commit")
        assert self.answer("committed")["type"] == "committed"
