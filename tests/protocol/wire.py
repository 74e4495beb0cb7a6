"""A consumer and a producer written from docs/internals/protocol.md, without the library."""

import ctypes
import io
import math
import mmap
import struct
import time

import msgpack
import numpy as np
import zmq
from zmq.utils import z85

PROTOCOL = 2
PATIENCE = 60
CHATTER = {"ping", "keep_awake", "offer_soon"}


def pack(**fields):
    return msgpack.packb({key: value for key, value in fields.items() if value})


def unpack_run(data):
    return list(msgpack.Unpacker(io.BytesIO(data)))


def digest(data):
    words = np.frombuffer(bytes(data) + bytes(-len(data) % 4), "<u4").astype(np.uint64)
    keys = np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    weights = (keys ^ keys >> np.uint64(32)) & np.uint64(0xFFFFFFFF) | np.uint64(1)
    return int((words * weights).sum(dtype=np.uint64))


def lay_out(entries):
    """Each entry's slice of the stream."""
    places, end = [], 0
    for entry in entries:
        size = math.prod(entry.get("shape", [])) * np.dtype(entry["dtype"]).itemsize
        if "tied" in entry:
            places.append(places[entry["tied"] - 1])
            continue
        start = end + -end % (256 if size >= 4096 else 16 if size else 1)
        end = start + size
        places.append(slice(start, end))
    return places


class End:
    """One socket. A ROUTER talks to whoever spoke first."""

    def __init__(self, kind, key_file=None):
        self.socket = zmq.Context.instance().socket(kind)
        self.socket.linger = 1000
        self.peer = []
        self.common = {"protocol": PROTOCOL}
        if key_file:
            secret = z85.encode(bytes.fromhex(key_file.read_text().split()[1]))
            self.socket.curve_secretkey = secret
            if kind == zmq.ROUTER:
                self.socket.curve_server = True
            else:
                self.socket.curve_publickey = self.socket.curve_serverkey = zmq.curve_public(secret)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.socket.close()

    def send(self, kind, *bulk_frames, **fields):
        self.send_frames(pack(type=kind, **self.common | fields), *bulk_frames)

    def send_frames(self, *frames):
        self.socket.send_multipart([*self.peer, *frames])

    def receive(self, *kinds):
        """The next message of one of these types, with any second frame as its `bulk_frame`."""
        deadline = time.monotonic() + PATIENCE
        while self.socket.poll(1000 * max(deadline - time.monotonic(), 0)):
            frames = self.socket.recv_multipart()
            if self.socket.type == zmq.ROUTER:
                sender = [frames.pop(0)]
                self.peer = self.peer or sender
            message = msgpack.unpackb(frames[0]) | ({"bulk_frame": frames[1]} if frames[1:] else {})
            if message["type"] in kinds:
                return message
            assert message["type"] in CHATTER | {"hello", "transport"}, message
        raise TimeoutError(kinds)


def map_ring(buffer):
    token, segment = struct.unpack_from("<Qq", buffer["handle"])
    attach = ctypes.CDLL(None).shmat
    attach.restype = ctypes.c_void_p
    start = attach(segment, None, 0)
    assert ctypes.c_uint64.from_address(start).value == token
    return (ctypes.c_char * buffer["size"]).from_address(start + mmap.PAGESIZE)


def read_chunks(end, ticket):
    """Gives the stream, the entries that came with it, and `done`."""
    ring = map_ring(msgpack.unpackb(ticket["buffer"])) if "buffer" in ticket else None
    stride = ticket["chunk_bytes"] + -ticket["chunk_bytes"] % 256
    stream, entries, sizes, parts, acked, done = b"", b"", [], {}, 0, None
    while not done or acked < done.get("index", 0):
        message = end.receive("chunk", "transport", "done")
        entries += message.get("entries", b"")
        if message["type"] == "transport":
            part = msgpack.unpackb(message["body"])
            arrived = parts.setdefault(part.get("index", 0), {})
            arrived[part.get("offset", 0)] = message["bulk_frame"]
        elif message["type"] == "chunk":
            sizes.append(message["size"])
        else:
            done = message
        while acked < len(sizes):
            start = acked % ticket["slots"] * stride
            arrived = b"".join(data for _, data in sorted(parts.get(acked, {}).items()))
            chunk = ring[start : start + sizes[acked]] if ring else arrived
            if len(chunk) < sizes[acked]:
                break
            stream += chunk
            end.send("ack", index=acked)
            acked += 1
    return stream, entries, done


def consume(endpoint, transport, key_file=None):
    """Takes one update, and gives its version and tensors."""
    with End(zmq.DEALER, key_file) as end:
        end.socket.connect(endpoint)
        end.send("hello", consumer=7, session=1, name="from the page")
        end.common["epoch"] = end.receive("welcome")["epoch"]
        offer = end.receive("offer")
        end.common["update"] = offer["update"]
        end.send("attach", transport=transport)
        route = end.receive("route")
        end.send("accept", transport=transport, generation=route["generation"])
        stream, listed, done = read_chunks(end, msgpack.unpackb(route["ticket"]))
        entries = unpack_run(offer.get("entries", listed))
        digests = np.frombuffer(done["digests"], "<u8")
        tensors = {}
        for index, (entry, place) in enumerate(zip(entries, lay_out(entries), strict=True)):
            assert digest(stream[place]) == digests[entry.get("tied", index + 1) - 1]
            array = np.frombuffer(stream[place], entry["dtype"])
            tensors[entry["name"]] = array.reshape(entry.get("shape", []))
        end.send("prepared")
        end.receive("commit")
        end.send("committed")
        end.send("bye")
    return offer.get("version", 0), tensors


def offer(end, version, entries):
    end.common |= {"epoch": 99}
    end.send("welcome", session=end.receive("hello")["session"])
    end.common |= {"update": 1}
    end.send("offer", version=version, manifest=1, entries=entries, transport="tcp")


def send_payload(end, version, tensors, chunk_bytes, digests_of=None):
    """Sends over tcp, through a ring of one slot, with each chunk's parts backwards."""
    entries = [
        {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
        for name, array in tensors.items()
    ]
    places = lay_out(entries)
    stream = bytearray(places[-1].stop)
    for array, place in zip(tensors.values(), places, strict=True):
        stream[place] = array.tobytes()
    offer(end, version, b"".join(pack(**entry) for entry in entries))
    end.receive("attach")
    end.send("route", transport="tcp", generation=1, ticket=pack(chunk_bytes=chunk_bytes, slots=1))
    end.receive("accept")
    starts = range(0, len(stream), chunk_bytes)
    for index, start in enumerate(starts):
        chunk = bytes(stream[start : start + chunk_bytes])
        for offset in reversed(range(0, len(chunk), 333)):
            part = pack(index=index, offset=offset)
            end.send("transport", chunk[offset : offset + 333], transport="tcp", body=part)
        end.send("chunk", index=index, size=len(chunk))
        assert end.receive("ack").get("index", 0) == index
    digests = [digest(array.tobytes()) for array in (digests_of or tensors).values()]
    end.send("done", index=len(starts), digests=np.array(digests, "<u8").tobytes())


def produce(end, version, tensors, chunk_bytes):
    send_payload(end, version, tensors, chunk_bytes)
    end.receive("prepared")
    end.send("commit")
    end.receive("committed")
