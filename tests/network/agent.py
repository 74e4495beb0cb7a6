"""A producer or a consumer in a process of its own. Each line of input is a call, as JSON, and
each line of output its result. It imports no PyTorch, so that it starts quickly."""

import contextlib
import ctypes
import json
import logging
import os
import resource
import sys
import time
import zlib

import numpy as np

import weightsync

COLUMNS = 1024
GUARD = 64
POISON = 0xA5


def contents(name, version, rows):
    generator = np.random.PCG64([version, zlib.crc32(name.encode())])
    return generator.random_raw(rows * COLUMNS // 8).view(np.uint8).reshape(rows, COLUMNS)


class Side:
    def __init__(self):
        self.handle = None
        self.files = []

    def open(self, role, tensors, rows, settings):
        self.rows = rows
        self.memory = np.full((tensors, GUARD + rows * COLUMNS + GUARD), POISON, np.uint8)
        self.weights = {
            f"layer.{index}": each[GUARD:-GUARD].reshape(rows, COLUMNS)
            for index, each in enumerate(self.memory)
        }
        self.rank, self.ranks = settings.get("rank", 0), settings.get("world_size", 1)
        self.handle = getattr(weightsync, role)(**settings)
        return {"endpoint": getattr(self.handle, "endpoint", None)}

    def publish(self, version):
        first, end = (self.rows * rank // self.ranks for rank in (self.rank, self.rank + 1))
        shards = {}
        for name, tensor in self.weights.items():
            tensor[first:end] = contents(name, version, self.rows)[first:end]
            shards[name] = weightsync.Shard(tensor[first:end], tensor.shape, (first, 0))
        report = self.handle.publish(shards if self.ranks > 1 else self.weights, version=version)
        return {
            "committed": [each.transport for each in report.committed],
            "failed": [each.reason for each in report.failed],
            "wire_bytes": report.wire_bytes,
        }

    def _wrong(self, pairs, version):
        return [n for n, got in pairs if not np.array_equal(got, contents(n, version, self.rows))]

    def apply(self):
        update = self.handle.poll()
        update.apply(self.weights)
        guards = np.concatenate([self.memory[:, :GUARD], self.memory[:, -GUARD:]])
        wrong = self._wrong(self.weights.items(), update.version)
        return {"wrong": wrong + ([] if (guards == POISON).all() else ["the guards"])}

    def read_first_batch(self):
        self.update = self.handle.poll()
        self.batches = self.update.batches(framework="numpy")
        batch = next(self.batches)
        self.unread = set(self.weights) - {name for name, _ in batch}
        return {"wrong": self._wrong(batch, self.update.version)}

    def read_rest(self, pause=0):
        wrong = []
        for batch in self.batches:
            wrong += self._wrong(batch, self.update.version)
            self.unread -= {name for name, _ in batch}
            time.sleep(pause)
        return {"wrong": wrong + sorted(self.unread)}

    def poll(self, timeout):
        return {"offered": self.handle.poll(timeout) is not None}

    def limit_descriptors(self, limit, free=None):
        """With `free`, it opens files until only that many descriptors are left."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        if free is not None:
            with contextlib.suppress(OSError):
                while True:
                    self.files.append(os.open(os.devnull, os.O_RDONLY))
            self.close_files(free)
        return {}

    def close_files(self, count):
        for _ in range(min(count, len(self.files))):
            os.close(self.files.pop())
        return {}

    def close(self):
        self.handle.close()
        self.handle = None
        return {}

    def allocate(self, size):
        """glibc marks a block that has a mapping of its own in the word before it."""
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_size_t
        return {"mapped": bool(ctypes.c_size_t.from_address(malloc(size) - 8).value & 2)}

    def add_up(self, settings):
        with weightsync.Group(**settings) as group:
            return {"sum": int(group.all_reduce(np.array([group.rank + 1], np.int64))[0])}


def serve():
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    side = Side()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        started = time.monotonic()
        try:
            result = getattr(side, method)(*arguments)
        except weightsync.Error as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        result["seconds"] = time.monotonic() - started
        if isinstance(side.handle, weightsync.Consumer):
            result |= {"state": side.handle.state, "version": side.handle.version}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve()
