"""Three ranks on the CPU, which are kept for the whole run, in a network of their own."""

import multiprocessing
import os
import signal
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

import loopback

loopback.isolate()
pytest.register_assert_rewrite("saved_models")
os.environ.update(CUDA_VISIBLE_DEVICES="-1", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")


@pytest.fixture
def endpoint():
    return f"test-{uuid.uuid4().hex[:16]}"


@pytest.fixture
def link(endpoint):
    from support import Link

    with Link(endpoint) as ends:
        yield ends


@pytest.fixture(scope="session", autouse=True)
def processes(tmp_path_factory):
    """They are forked before any test has run, which spares each of them the long imports."""
    from ranks import SIZE, join, results

    store, fork = tmp_path_factory.mktemp("ranks") / "store", multiprocessing.get_context("fork")
    peers = [ProcessPoolExecutor(1, fork) for _ in range(SIZE)]
    pids = results([peer.submit(join, store, rank) for rank, peer in enumerate(peers)])
    yield peers
    # After a failure, a rank may be waiting in a collective call.
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
