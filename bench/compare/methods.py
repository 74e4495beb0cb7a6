"""A way to move weights between two processes, and weightsync's own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch
from models import Weights

import weightsync

PATIENCE = 60


@dataclass
class Method:
    """Each side has a copy. `send` and `receive` overlap, and end with the engine's GPU idle."""

    title: str
    layout: str = "bfloat16"
    """Of the trainer's tensors; see `models.allocate`."""
    models: tuple[str, ...] = ("dense", "moe", "tiny")
    endpoint: str = ""
    offloads: bool = False
    """Whether the trainer's tensors get new pages before each update."""

    def listen(self) -> None:
        """Runs on the trainer before anything is timed."""

    def send(self, weights: Weights, link: Connection) -> None:
        raise NotImplementedError

    def receive(self, target: Weights, link: Connection) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Runs on the engine, and then on the trainer."""


def load_by_copying(target: Weights, batch: Iterable[tuple[str, torch.Tensor]]) -> None:
    """The least that an engine's own loader does."""
    for name, tensor in batch:
        target[name].copy_(tensor)


@dataclass
class Weightsync(Method):
    transport: str = "cuda-direct"
    """Only for this one are the tensors registered."""
    way: str = "apply"
    """Or, from an iterator, `iterate` (into apply), `load` or `borrow`."""
    settings: dict[str, object] = field(default_factory=dict)
    producer: weightsync.Producer | None = None
    consumer: weightsync.Consumer | None = None
    version: int = 0

    def _settings(self) -> dict[str, object]:
        return {"transport": self.transport, "timeout": PATIENCE, **self.settings}

    def listen(self) -> None:
        self.producer = weightsync.Producer(self.endpoint, **self._settings())

    def send(self, weights: Weights, link: Connection) -> None:
        assert self.producer
        self.version += 1
        if self.way != "apply":
            self.producer.publish((pair for pair in weights.items()), version=self.version)
        elif self.transport != "cuda-direct":
            self.producer.publish(weights, version=self.version)
        else:
            if self.version == 1:
                self.producer.register(weights)
            self.producer.publish(version=self.version)

    def receive(self, target: Weights, link: Connection) -> None:
        self.consumer = self.consumer or weightsync.Consumer(self.endpoint, **self._settings())
        update = self.consumer.poll(timeout=PATIENCE)
        if not update:
            raise TimeoutError("nothing was offered")
        if self.way in ("apply", "iterate"):
            update.apply(target)
        else:
            update.load(lambda batch: load_by_copying(target, batch), borrow=self.way == "borrow")

    def close(self) -> None:
        for end in filter(None, (self.consumer, self.producer)):
            end.close()


def weightsync_methods(on_gpu: bool) -> list[Method]:
    ring = "cuda-ipc" if on_gpu else "shm"
    dense = ("dense", "tiny")
    every = ("dense", "moe", "moe-16", "moe-48", "tiny")
    unchecked = {"digest": False}
    rings: list[Method] = [
        Weightsync(f"weightsync {ring}", transport=ring, models=every),
        Weightsync(
            f"weightsync {ring}, no digest", models=dense, transport=ring, settings=unchecked
        ),
        Weightsync(
            f"weightsync {ring}, 2 GiB ring", transport=ring, settings={"chunk_size": "1GiB"}
        ),
        Weightsync(f"weightsync {ring}, iterator to apply", transport=ring, way="iterate"),
        Weightsync(f"weightsync {ring}, iterator to borrowing load", transport=ring, way="borrow"),
        Weightsync(f"weightsync {ring}, iterator to load", transport=ring, way="load"),
        *(
            Weightsync(
                f"weightsync {ring}, iterator to {title}, 2 GiB ring",
                transport=ring,
                way=way,
                settings={"chunk_size": "1GiB"},
            )
            for title, way in (("borrowing load", "borrow"), ("load", "load"))
        ),
        Weightsync(f"weightsync {ring}, transposed", "transposed", dense, transport=ring),
    ]
    direct: list[Method] = [
        Weightsync("weightsync cuda-direct", models=every),
        Weightsync("weightsync cuda-direct, no digest", models=dense, settings=unchecked),
        Weightsync(
            "weightsync cuda-direct, from float32", "float32", dense, settings={"cast": True}
        ),
        Weightsync("weightsync cuda-direct, transposed", "transposed", dense),
        Weightsync("weightsync cuda-direct, expandable segments", "expandable"),
        Weightsync(
            "weightsync cuda-direct, expandable segments, after an offload",
            "expandable",
            dense,
            offloads=True,
        ),
    ]
    return direct + rings if on_gpu else rings
