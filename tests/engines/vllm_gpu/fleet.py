"""Starts every server that the selected tests need side by side, since each takes a minute."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from servers import SHARED_GPU, Server, dummy_start
from setups import SETUPS
from state import state_of


class Fleet:
    def __init__(self, folder):
        self._folder = folder
        # A start spends part of its time waiting.
        self._threads = ThreadPoolExecutor(2 * len(os.sched_getaffinity(0)))
        self._synced, self._cold = {}, {}
        self._lock, self._started, self._is_closed = Lock(), [], False

    def prepare(self, name):
        cold = SETUPS[name].cold or name
        if name not in self._synced:
            self._synced[name] = self._threads.submit(self._start_synced, name)
        if cold not in self._cold:
            self._cold[cold] = self._threads.submit(self._load_cold, cold)

    def server(self, name):
        """It started with dummy weights. One that an earlier test killed or hung is replaced."""
        server = self._synced[name].result()
        if not server.is_responsive():
            server.stop()
            self._synced[name] = self._threads.submit(self._start_synced, name)
        return self._synced[name].result()

    def cold(self, name):
        """The state of another server, which loaded its weights from a file."""
        return self._cold[SETUPS[name].cold or name].result()

    def _start(self, setup, model, flags):
        flags = [*SHARED_GPU, *setup.flags, *flags]
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the tests have ended")
            log = model.with_suffix(".log")
            server = Server(model, log, flags, setup.workers, OMP_NUM_THREADS="1")
            self._started.append(server)
        server.wait()
        return server

    def _start_synced(self, name):
        SETUPS[name].write_config(self._folder / name)
        server = self._start(SETUPS[name], self._folder / name, dummy_start())
        # The first answers compile kernels, which is best done side by side too.
        state_of(server)
        return server

    def _load_cold(self, name):
        model = self._folder / f"{name}-cold"
        SETUPS[name].write_checkpoint(model)
        server = self._start(SETUPS[name], model, [])
        try:
            return state_of(server)
        finally:
            server.stop()

    def close(self):
        with self._lock:
            self._is_closed = True
        with ThreadPoolExecutor(len(self._started) + 1) as threads:
            list(threads.map(Server.stop, self._started))
        self._threads.shutdown(cancel_futures=True)
