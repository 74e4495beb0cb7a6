"""Other processes to run a side in, and weights whose every byte depends on version and name."""

import multiprocessing
import os
import subprocess
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

import weightsync

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = os.environ.get("WEIGHTSYNC_PROGRAM", Path(weightsync.__file__).parent / "bin/weightsync")
PATIENCE = 120

LAYOUTS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t(),
    "stepped": lambda tensor: tensor[::2, ::2],
    "permuted": lambda tensor: tensor.permute(2, 0, 1),
    "offset": lambda tensor: tensor[1:],
}

SMALL = {
    "embed.weight": (torch.bfloat16, (50, 24)),
    "layer.0.weight": (torch.float32, (33, 17)),
    "layer.1.weight": (torch.float16, (19, 31)),
    "steps": (torch.int64, ()),
}


class Peer(ProcessPoolExecutor):
    """One process. `submit` runs a module-level function there."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))


def tensor_of(name, version, dtype, shape, layout="plain", *, device="cpu"):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{version} {name}".encode()))
    size = torch.Size(shape).numel() * dtype.itemsize
    top = 2 if dtype == torch.bool else 256
    data = torch.randint(top, (size + 8,), dtype=torch.uint8, generator=generator).to(device)
    return LAYOUTS[layout](data[:size].view(dtype).reshape(shape))


def weights_of(spec, version, device="cpu"):
    """`spec` maps names to (dtype, shape) or (dtype, shape, layout)."""
    return {name: tensor_of(name, version, *row, device=device) for name, row in spec.items()}


def bytes_of(tensor):
    tensor = tensor.detach()
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8)


def assert_same(actual, expected):
    """Bit for bit, and in the same order."""
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bytes_of(actual[name]), bytes_of(tensor)), name


def producer_on(endpoint, **settings):
    return weightsync.Producer(endpoint, **{"timeout": 60} | settings)


def consumer_on(endpoint, **settings):
    return weightsync.Consumer(endpoint, **{"timeout": 60} | settings)


def overwriting(weights):
    """Yields each tensor, and spoils it as soon as the next is asked for."""
    for name, tensor in weights.items():
        yield name, tensor
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).zero_()


def produce(endpoint, spec, versions=(1,), device="cpu", source="mapping", **settings):
    """Gives each version's report, or the error that `publish` raised."""
    outcomes = []
    with producer_on(endpoint, **settings) as producer:
        for version in versions:
            weights = weights_of(spec, version, device)
            try:
                if source == "registered":
                    producer.register(weights)
                    outcomes.append(producer.publish(version=version))
                else:
                    given = overwriting(weights) if source == "iterator" else weights
                    outcomes.append(producer.publish(given, version=version))
            except weightsync.Error as error:
                outcomes.append(error)
    return outcomes


def load_all(update, **options):
    kept = {}
    update.load(kept.update, **options)
    return kept


def consume(endpoint, updates=1, **settings):
    """Gives each update's tensors, packed, or the error that ended it."""
    outcomes = []
    with consumer_on(endpoint, **settings) as consumer:
        for _ in range(updates):
            try:
                outcomes.append(packed(load_all(consumer.poll())))
            except weightsync.Error as error:
                outcomes.append(error)
    return outcomes


def packed(weights):
    """Plain data. PyTorch's own pickling between processes would share the memory."""
    return {
        name: (tensor.dtype, tensor.shape, bytes_of(tensor).numpy().tobytes())
        for name, tensor in weights.items()
    }


class Link:
    """Both ends in this process, for tests that must see the very objects on each side."""

    def __init__(self, endpoint, producer=None, consumer=None):
        self.producer = producer_on(endpoint, **producer or {})
        self.consumer = consumer_on(endpoint, **consumer or {})
        self.thread = ThreadPoolExecutor(1)
        self.version = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.consumer.close()
        self.producer.close()
        self.thread.shutdown()

    def offer(self, weights=None, **options):
        """Publishes the next version on another thread. Gives its future and the update."""
        self.version += 1
        sent = self.thread.submit(self.producer.publish, weights, version=self.version, **options)
        while (update := self.consumer.poll(0.05)) is None:
            assert not sent.done(), sent.result()
        return sent, update

    def apply(self, weights, target, **options):
        sent, update = self.offer(weights)
        update.apply(target, **options)
        return sent.result(PATIENCE)

    def load(self, weights=None, **options):
        sent, update = self.offer(weights, **options)
        kept = load_all(update)
        sent.result(PATIENCE)
        return kept


def run_python(*arguments, folder=None, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
