"""Syncs NumPy arrays between two processes, with no PyTorch installed."""

import importlib.util
import multiprocessing
import os

import numpy as np

import weightsync


def weights(version):
    return {"w": np.arange(600, dtype=np.float32).reshape(20, 30).T * version}


def train(endpoint):
    with weightsync.Producer(endpoint, timeout=60, chunk_size=500) as producer:
        for version in (1, 2):
            producer.publish(weights(version), version=version)


if __name__ == "__main__":
    assert importlib.util.find_spec("torch") is None
    endpoint = f"package-{os.getpid()}"
    trainer = multiprocessing.get_context("spawn").Process(target=train, args=(endpoint,))
    trainer.start()
    applied, loaded = weights(0), {}
    with weightsync.Consumer(endpoint, timeout=60) as consumer:
        consumer.poll().apply(applied)
        consumer.poll().load(loaded.update)
    trainer.join()
    assert trainer.exitcode == 0
    np.testing.assert_array_equal(applied["w"], weights(1)["w"], strict=True)
    np.testing.assert_array_equal(loaded["w"], weights(2)["w"], strict=True)
    print(weightsync.__version__, os.path.dirname(weightsync.__file__))
