"""Hosts on a switch, made of namespaces that reach nothing else. They have no names, so the kernel
removes them with their last process, however the test ends."""

import subprocess
import sys
from pathlib import Path


class Network:
    """Host N has the address 10.77.0.N, and shares no memory with the others."""

    def __init__(self):
        self._processes = []
        self._hosts = {}

    def _start(self, *command):
        """It says when it is ready, and lasts until its input ends."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._processes.append(process)
        if process.stdout.readline() != b"ready\n":
            raise OSError(f"{command[0]} failed")
        return process.pid

    def _make_namespace(self):
        return self._start("unshare", "--net", "--ipc", "sh", "-c", "echo ready; exec cat")

    def _enter(self, pid):
        return ["nsenter", f"--target={pid}", "--net", "--ipc"]

    def _configure(self, pid, *commands):
        command = [*self._enter(pid), "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands) + "\n", text=True, check=True)

    def build(self, hosts):
        self._switch = self._make_namespace()
        self._configure(self._switch, "link add name switch up type bridge")
        for number in range(1, hosts + 1):
            pid = self._hosts[number] = self._make_namespace()
            self._configure(
                self._switch,
                f"link add name port{number} up master switch type veth peer name eth0 netns {pid}",
            )
            self._configure(
                pid,
                f"address add 10.77.0.{number}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            )

    def host(self, number):
        """The start of a command that runs there."""
        return self._enter(self._hosts[number])

    def cut(self, number):
        """Its frames vanish, and nobody is told."""
        self._configure(self._switch, f"link set port{number} nomaster")

    def restore(self, number):
        self._configure(self._switch, f"link set port{number} master switch")

    def throttle(self, number, rate):
        """Limits what it receives."""
        shaper = f"tc qdisc add dev port{number} root tbf burst 16kb latency 50ms rate {rate}"
        subprocess.run([*self._enter(self._switch), *shaper.split()], check=True)

    def delay(self, seconds):
        """Joins hosts 1 and 2 by a line that takes this long each way, in place of the switch."""
        self.cut(1)
        self.cut(2)
        program = Path(__file__).with_name("delay_line.py")
        self._start(
            *self._enter(self._switch), sys.executable, program, str(seconds), "port1", "port2"
        )

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
