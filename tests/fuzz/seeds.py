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


def settings():
    yield from (path.read_bytes() for path in sorted((ROOT / "configs").glob("*.*")))
    yield from b"chunk_size=1.5GiB timeout=2min device=cuda:1 endpoint=tcp://[::1]:5".split()
    yield from b"keep_dtype=a,*.b key_file=~/key cast=yes dtype=bf16 name=x slots=3".split()


for target, seeds in {
    "messages": conversations,
    "delta": deltas,
    "safetensors": headers,
    "settings": settings,
}.items():
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number}").write_bytes(seed)
