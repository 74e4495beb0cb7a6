"""Times an update of 32 workers behind two relays, beside that of one worker with no relay.

Every process has a network namespace of its own, so it needs root. What the trainer sends is paced
to --mbit, and the other links are as fast as the processors allow. All links are encrypted tcp.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy

import weightsync

NAMESPACES = Path(__file__).resolve().parents[1] / "tests/network/namespaces.py"
TENSORS = 16


def endpoint_of(host: int) -> str:
    return f"tcp://10.77.0.{host}:7000"


def weights_of(version: int, mebibytes: int) -> dict[str, Any]:
    words = numpy.random.PCG64(version).random_raw(mebibytes << 17)
    return {f"layer.{n}": part for n, part in enumerate(numpy.split(words, TENSORS))}


def checksum(weights: dict[str, Any]) -> list[int]:
    return [zlib.crc32(tensor) for tensor in weights.values()]


def tell(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def ask(process: Any) -> Any:
    process.stdin.write(b"\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())


def bytes_sent() -> int:
    """By this namespace's interface, with every header and retransmission."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)


def train(mebibytes: int, direct: int, everyone: int) -> None:
    """Publishes a version for each line of input."""
    with weightsync.Producer(endpoint_of(1), consumers=direct) as producer:
        while len(producer.status()) < everyone:
            time.sleep(0.05)
        for version, _ in enumerate(sys.stdin, 1):
            weights = weights_of(version, mebibytes)
            expected, before, started = checksum(weights), bytes_sent(), time.monotonic()
            report = producer.publish(weights, version=version)
            copies, link = report.wire_bytes / report.bytes, (bytes_sent() - before) / report.bytes
            tell(at=started, seconds=report.seconds, sum=expected, copies=copies, link=link)


def work(mebibytes: int, source: int) -> None:
    weights = weights_of(0, mebibytes)
    with weightsync.Consumer(endpoint_of(source)) as consumer:
        while update := consumer.poll():
            update.apply(weights)
            tell(at=time.monotonic())
            # Until the last worker has committed, a checksum would take processor time from it.
            sys.stdin.readline()
            tell(sum=checksum(weights))


def measure(given: argparse.Namespace, relays: int, workers: int) -> float:
    """Prints the updates' figures, and gives the median time until the last worker's commit."""
    with ExitStack() as stack:
        network = runpy.run_path(str(NAMESPACES))["Network"]()
        stack.callback(network.close)
        network.build(1 + relays + workers)
        shaper = f"tc qdisc add dev eth0 root tbf burst 32kb latency 200ms rate {given.mbit}mbit"
        subprocess.run([*network.host(1), *shaper.split()], check=True)

        def start(host: int, *arguments: object) -> Any:
            command = [*network.host(host), sys.executable, *map(str, arguments)]
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            stack.callback(process.kill)
            return process

        size = f"--mib={given.mib}"
        trainer = start(1, __file__, size, "--train", relays or workers, relays + workers)
        for host in range(2, 2 + relays):
            ends = "--from", endpoint_of(1), "--endpoint", endpoint_of(host)
            start(host, "-m", "weightsync", "relay", "--quiet", *ends)
        fleet = [
            start(2 + relays + n, __file__, size, "--work", 2 + n % relays if relays else 1)
            for n in range(workers)
        ]
        times = []
        for _ in range(given.updates):
            sent = ask(trainer)
            commits = [json.loads(each.stdout.readline()) for each in fleet]
            if any(ask(each)["sum"] != sent["sum"] for each in fleet):
                sys.exit("a worker does not hold the trainer's bytes")
            times.append(max(each["at"] for each in commits) - sent["at"])
            print(
                f"{workers} behind {relays} relays: {times[-1]:.2f} s; the trainer sent "
                f"{sent['copies']:.2f} copies in {sent['seconds']:.2f} s, and its interface "
                f"{sent['link']:.2f}",
                flush=True,
            )
        return float(median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=8, help="the model's size")
    parser.add_argument("--mbit", type=int, default=10, help="the trainer's link, in Mbit/s")
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--relays", type=int, default=2)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--train", type=int, nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--work", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.train:
        train(given.mib, *given.train)
    elif given.work:
        work(given.mib, given.work)
    else:
        with tempfile.TemporaryDirectory() as home:
            os.environ |= {"XDG_CONFIG_HOME": home, "OPENBLAS_NUM_THREADS": "1"}
            alone = measure(given, 0, 1)
            relayed = measure(given, given.relays, given.workers)
        print(f"medians: {relayed:.2f} s against {alone:.2f} s, or {relayed / alone:.2f} times")


if __name__ == "__main__":
    main()
