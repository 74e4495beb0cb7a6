"""A producer rank that wakes after the others have given up on its snapshot."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightsync
from support import PATIENCE, assert_same, consumer_on, load_all, producer_on

LATE_RANK = """
import os, signal, sys, time
import numpy, weightsync

def shard(value):
    return {"w": weightsync.Shard(numpy.full(4, value, "float32"), (8,), (4,))}

with weightsync.Producer(sys.argv[1], rank=1, world_size=2) as producer:
    print(flush=True)
    producer.publish(shard(1), version=1)
    producer.publish(shard(2), version=2, wait=False)
    time.sleep(0.2)  # for its thread to tell rank 0 of the snapshot
    os.kill(os.getpid(), signal.SIGSTOP)
    producer.publish(shard(3), version=2)
"""


def shard(value):
    return {"w": weightsync.Shard(torch.full((4,), float(value)), (8,), (0,))}


def test_its_snapshot_is_not_mixed_into_a_later_publish_of_the_same_version(endpoint):
    with (
        subprocess.Popen(
            [sys.executable, "-c", LATE_RANK, endpoint], stdout=subprocess.PIPE
        ) as late,
        producer_on(endpoint, rank=0, world_size=2, accept_timeout=2) as producer,
        consumer_on(endpoint, apply="atomic") as consumer,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            late.stdout.readline()
            assert consumer.poll(0) is None
            producer.publish(shard(1), version=1)
            os.waitpid(late.pid, os.WUNTRACED)
            with pytest.raises(weightsync.TimeoutError):
                producer.publish(shard(2), version=2, wait=False).wait(PATIENCE)
            published = pool.submit(producer.publish, shard(3), version=2)
            late.send_signal(signal.SIGCONT)
            published.result(PATIENCE)
            assert_same(load_all(consumer.poll(PATIENCE)), {"w": torch.full((8,), 3.0)})
        finally:
            late.kill()
