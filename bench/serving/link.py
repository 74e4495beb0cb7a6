"""A slow link on loopback: a proxy, in a process of its own, whose connections share one rate."""

from __future__ import annotations

import multiprocessing
import socket
import threading
import time
from contextlib import suppress
from typing import Any

_BLOCK_BYTES = 256 << 10
# A sleep that overshoots by up to this much is made up for.
_BURST_SECONDS = 0.005


class _Pace:
    def __init__(self, rate: Any, carried: Any) -> None:
        self._rate, self._carried = rate, carried
        self._lock = threading.Lock()
        self._free_at = 0.0

    def wait(self, size: int) -> None:
        with self._lock:
            self._carried.value += size
            now, rate = time.monotonic(), self._rate.value
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + (size / rate if rate else 0)
            left = self._free_at - now
        time.sleep(max(left, 0))


def _forward(source: socket.socket, target: socket.socket, pace: _Pace | None) -> None:
    block = memoryview(bytearray(_BLOCK_BYTES))
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(block):
            if pace:
                pace.wait(size)
            target.sendall(block[:size])
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _serve(listener: socket.socket, port: Any, rate: Any, carried: Any) -> None:
    pace = _Pace(rate, carried)
    while True:
        worker, _ = listener.accept()
        try:
            trainer = socket.create_connection(("127.0.0.1", port.value))
        except OSError:
            worker.close()
            continue
        for arguments in ((trainer, worker, pace), (worker, trainer, None)):
            threading.Thread(target=_forward, args=arguments, daemon=True).start()


class Link:
    """Workers connect to `endpoint`. Only what the trainer sends is paced and counted."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._port, self._carried = context.RawValue("i"), context.RawValue("q")
        self._rate = context.RawValue("d")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
            arguments = listener, self._port, self._rate, self._carried
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()

    def lead_to(self, endpoint: str) -> None:
        self._port.value = int(endpoint.rpartition(":")[2])

    def pace(self, bytes_per_second: float) -> None:
        """0 is as fast as it can."""
        self._rate.value = bytes_per_second

    @property
    def carried_bytes(self) -> int:
        return int(self._carried.value)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
