"""An HTTP server around real consumers, with faults to order, and the Engine that drives it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy

import weightsync
from weightsync.integrations import Engine

PATIENCE = 120


def weights_for(version):
    return {"a": numpy.arange(5000, dtype=numpy.float32) + version, "b": numpy.full(7, version)}


class Client(Engine):
    def connect(self, settings, deadline):
        return self.request("/connect", deadline, dict(settings))

    def pause(self, deadline):
        self.request("/pause", deadline)

    def transfer(self, version, deadline):
        self.request("/transfer", deadline)

    def finish(self, deadline):
        self.request("/finish", deadline)

    def cancel(self, deadline):
        self.request("/cancel", deadline)

    def reset_cache(self, deadline):
        self.request("/reset_cache", deadline)

    def set_version(self, version, deadline):
        self.request("/set_version", deadline, version)

    def resume(self, deadline):
        self.request("/resume", deadline)


class CheckingClient(Client):
    def check(self, version, deadline):
        self.request("/check", deadline)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        try:
            status, answer = 200, self.server.take(self.path[1:], body, self)
        except Exception as error:
            status, answer = 500, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`before[step]` runs first in that step, with the handler, and may raise or block."""

    def __init__(self, name, workers=1, client=Client):
        super().__init__(("127.0.0.1", 0), Handler)
        self.engine = client(f"http://127.0.0.1:{self.server_port}", name=name)
        self.weights = [weights_for(0) for _ in range(workers)]
        self.consumers = []
        self.steps = []
        self.before = {}
        self.is_paused = self.is_staged = False
        self.version = None
        self.hides_errors = False
        self.idle_ranks = ()
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, address):
        """A client that has given up is no error."""

    def hang(self, handler):
        self.released.wait(PATIENCE)
        raise RuntimeError("too late")

    def take(self, step, body, handler):
        self.steps.append(step)
        self.before.get(step, lambda _: None)(handler)
        if step == "connect":
            return self.connect(body)
        if step in ("check", "transfer"):
            work = self.receive if step == "transfer" else self.check
            with ThreadPoolExecutor(len(self.weights)) as workers:
                # `map` would cancel the other ranks when one raises.
                for call in [workers.submit(work, n) for n in range(len(self.weights))]:
                    call.result()
        elif step == "set_version":
            self.version = body
        elif step in ("pause", "resume"):
            self.is_paused = step == "pause"
        return None

    def connect(self, settings):
        self.disconnect()
        name, size = settings.pop("name"), len(self.weights)
        self.is_staged = settings.get("apply") == "atomic"
        self.consumers = [
            weightsync.Consumer(
                name=f"{name}/{rank}", replica=name, rank=rank, world_size=size, **settings
            )
            for rank in range(size)
        ]
        for consumer, weights in zip(self.consumers, self.weights, strict=True):
            if self.is_staged:
                consumer.bind(weights, strict=False)
        return size

    def restart(self):
        """It then serves weights of its own."""
        self.disconnect()
        self.weights = [weights_for(0) for _ in self.weights]
        self.is_paused, self.version = False, None

    def check(self, rank):
        update = self.consumers[rank].poll()
        update.hold(PATIENCE)
        if missing := self.weights[rank].keys() - {each.name for each in update.tensors}:
            update.abort(f"it lacks {min(missing)}")
            # The producer has finished with a staged version, and would never hear of it.
            assert not self.is_staged, f"it lacks {min(missing)}"
        elif not self.is_staged:
            with suppress(weightsync.Error):
                update.find_unused([])

    def receive(self, rank):
        if rank in self.idle_ranks:
            return
        try:
            update = self.consumers[rank].poll()
            update.hold(PATIENCE)
            update.apply(self.weights[rank])
            update.commit()
        except weightsync.Error:
            if not self.hides_errors:
                raise

    def holds(self, version):
        expected = weights_for(version)
        return all((held[key] == expected[key]).all() for held in self.weights for key in expected)

    def disconnect(self):
        for consumer in self.consumers:
            consumer.close()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()
        self.disconnect()
