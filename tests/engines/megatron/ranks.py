"""Runs a function on several ranks, forked from this process since importing Megatron is slow."""

import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from without_cuda import pretend_cuda

import weightsync

PATIENCE = 240


def _main(rank, size, store, job):
    patience = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store, patience, size, rank)
    with pretend_cuda():
        job()
    dist.barrier()


def on_ranks(size, job):
    """A failure on one rank ends the others, and is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, f"file://{folder}/store", job
        ranks = torch.multiprocessing.start_processes(
            _main, arguments, size, join=False, start_method="fork"
        )
        try:
            while not ranks.join():
                pass
        finally:
            for process in ranks.processes:
                process.kill()


def place():
    return {"rank": dist.get_rank(), "world_size": dist.get_world_size()}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name].dtype != expected[name].dtype] == []
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


class Link:
    """A producer on every rank, and on rank 0 a consumer that takes whole tensors."""

    def __init__(self, producer, consumer):
        self.producer, self._consumer, self._version = producer, consumer, 0
        self.report = None

    def _receive(self):
        found = {}
        update = self._consumer.poll(PATIENCE)
        update.load(lambda batch: found.update((name, each.clone()) for name, each in batch))
        return found

    def send(self, weights):
        """Gives every rank what has arrived."""
        self._version += 1
        received = self._consumer and ThreadPoolExecutor(1).submit(self._receive)
        self.report = self.producer.publish(weights, version=self._version)
        found = [received and received.result()]
        dist.broadcast_object_list(found)
        return found[0]

    def assert_sends(self, weights, expected):
        assert_equal(self.send(weights), expected)


@contextmanager
def linked():
    endpoint = [f"test-{uuid.uuid4().hex[:16]}"]
    dist.broadcast_object_list(endpoint)
    settings = {"accept_timeout": PATIENCE, "timeout": PATIENCE}
    with weightsync.Producer(*endpoint, **settings, **place()) as producer:
        consumer = None if dist.get_rank() else weightsync.Consumer(*endpoint, **settings)
        try:
            yield Link(producer, consumer)
        finally:
            if consumer:
                consumer.close()
