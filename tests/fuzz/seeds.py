"""Writes the fuzzers' first inputs: python seeds.py FOLDER"""

import json
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def conversations():
    for recorded in json.loads((ROOT / "tests/protocol/vectors.json").read_text()).values():
        frames = [bytes.fromhex(each["frames"][0]) for each in recorded]
        yield b"".join(bytes([len(frame)]) + frame for frame in frames if len(frame) < 256)


def headers():
    tensors = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
        "b": {"dtype": "F4", "shape": [4], "data_offsets": [12, 14]},
        "c": {"dtype": "I64", "shape": [0], "data_offsets": [14, 14]},
    }
    header = json.dumps(tensors).encode()
    yield header + bytes([14])
    yield len(header).to_bytes(8, "little") + header + bytes(14)


def deltas():
    planes = bytes.fromhex("0200 0000 0525 0001 0203 0000")
    runs = bytes([1 << 2 | 1, 43, 0, 2])
    yield b"\x81" + runs + planes
    planes = planes.replace(b"\0\0\0", b"\0\xff\xff", 1)
    frame = bytes.fromhex("28b52ffd 200c 610000") + planes  # one block, which is not compressed
    yield b"\x01" + runs + struct.pack("<3I", 2, len(frame), 3) + frame + b"abc"


def relayed():
    def pack(value):
        if isinstance(value, dict):
            return bytes([0x80 | len(value)]) + b"".join(map(pack, sum(value.items(), ())))
        if isinstance(value, str):
            return b"\xda" + struct.pack(">H", len(value.encode())) + value.encode()
        return b"\xc3" if value is True else b"\xcf" + struct.pack(">Q", value)

    row = {"id": 7, "name": "gen/0", "connection": 0, "state": 1, "version": 3, "step": 2}
    head = {"has_report": True, "rows": 1, "waiting": 1 << 62, "copying": 1 << 62}
    outcome = {"name": "gen/0", "outcome": 1, "status": 0, "transport": "tcp", "reason": "none"}
    parts = pack(row | {"error": "late"}), pack(head) + pack(outcome), pack(row), b""
    yield b"".join(bytes([len(part)]) + part for part in parts) * 4
    for key in ("name", "error"):
        yield b"\xff" + pack(row | {key: "é" * 1000})
    for key in ("name", "reason", "why_full"):
        yield b"\0\xff" + pack(head) + pack(outcome | {key: "é" * 1000})


def settings():
    yield from (path.read_bytes() for path in sorted((ROOT / "configs").glob("*.*")))
    yield from b"chunk_size=1.5GiB timeout=2min device=cuda:1 endpoint=tcp://[::1]:5".split()
    yield from b"keep_dtype=a,*.b key_file=~/key cast=yes dtype=bf16 name=x slots=3".split()


for target, seeds in {
    "messages": conversations,
    "relayed": relayed,
    "delta": deltas,
    "safetensors": headers,
    "settings": settings,
}.items():
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number}").write_bytes(seed)
