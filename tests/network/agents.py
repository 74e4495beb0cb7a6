"""Directs agents. Nothing here waits without a deadline."""

import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

PATIENCE = 60
MIB = 1 << 20
LOOPBACK = "tcp://127.0.0.1:0"


class Agent:
    def __init__(self, log, home, prefix=()):
        self._log = log
        environment = os.environ | {"XDG_CONFIG_HOME": str(home), "OPENBLAS_NUM_THREADS": "1"}
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, Path(__file__).with_name("agent.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                bufsize=0,
            )

    @property
    def log(self):
        return self._log.read_text()

    def post(self, method, *arguments):
        self.process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        return self

    def wait(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"it hangs: {self.log}"
        line = self.process.stdout.readline()
        assert line, f"it ended with {self.process.wait()}: {self.log}"
        self.last = json.loads(line)
        return self.last

    def result(self):
        assert "error" not in self.wait(), self.last["error"] + "\n" + self.log
        return self.last

    def failure(self):
        assert "error" in self.wait(), self.last
        return self.last["error"]

    def expect_ready(self, version):
        result = self.result()
        assert (result["wrong"], result["state"], result["version"]) == ([], "ready", version)

    def _memory(self, field):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def mark_memory(self):
        self._marked = self._memory("VmRSS")

    @property
    def growth(self):
        """From the mark to the highest that its resident memory has ever been."""
        return self._memory("VmHWM") - self._marked

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Fleet:
    """A test's agents. They share a home folder, and so a default key."""

    def __init__(self, folder):
        self.folder = folder
        self.agents = []
        self.model = 6, 1001  # tensors, and the KiB of each
        self.settings = {"transport": "tcp", "device": "cpu", "timeout": 30}

    def start(self, prefix=()):
        log = self.folder / f"agent-{len(self.agents)}.log"
        self.agents.append(Agent(log, self.folder / "config", prefix))
        return self.agents[-1]

    def _open(self, role, prefix, settings):
        agent = self.start(prefix).post("open", role, *self.model, self.settings | settings)
        agent.endpoint = agent.result()["endpoint"]
        return agent

    def producer(self, endpoint=LOOPBACK, on=(), **settings):
        return self._open("Producer", on, {"endpoint": endpoint, **settings})

    def consumer(self, endpoint, on=(), **settings):
        return self._open("Consumer", on, {"endpoint": endpoint, **settings})

    def close(self):
        for agent in self.agents:
            agent.close()


def sync(producers, consumers, versions=(1, 2, 1), transport="tcp"):
    """Each version must reach every consumer exactly, over that transport."""
    for version in versions:
        for consumer in consumers:
            consumer.post("apply")
        for producer in producers:
            producer.post("publish", version)
        for producer in producers:
            assert producer.result()["committed"] == [transport] * len(consumers), producer.last
        for consumer in consumers:
            consumer.expect_ready(version)


def free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def write_key(path):
    path.write_text(f"weightsync-key-v1 {os.urandom(32).hex()}\n")
    path.chmod(0o600)
    return str(path)
