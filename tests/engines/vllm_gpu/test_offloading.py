"""A colocated job: the trainer offloads while vLLM generates, and vLLM sleeps while it trains.

It watches the whole GPU's memory, so nothing else may allocate there meanwhile.
"""

from dataclasses import replace

import pytest
import torch
from models import expandable_segments, give_back, take_again
from qwen import write_config
from servers import GRAPHS, SHARED_GPU, START_SECONDS, Server, dummy_start
from setups import DENSE
from trainer import Trainer

from weightsync.integrations import Deadlines, Driver
from weightsync.integrations.vllm import Vllm

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(2 * START_SECONDS)]

CYCLES = 100
WARM_CYCLES = 5
# The embedding and the head each span three pages.
SHAPE = replace(DENSE, vocabulary=51_200)
PAGE_BYTES = 20 << 20


def run_cycles(server, trainer, driver):
    """Gives the GPU's free bytes after each offload."""
    free = []
    for _ in range(CYCLES):
        server.post("/sleep?level=2")
        take_again(trainer.weights)
        version = trainer.step()
        server.post("/wake_up?tags=weights")
        (worker,) = driver.update(version=version).transfer.committed
        assert (worker.transport, worker.loader_tensors) == ("cuda-direct", 0), worker.passed_over
        trainer.verify(server)
        torch.cuda.empty_cache()
        before = torch.cuda.mem_get_info()[0]
        give_back(trainer.weights)
        free.append(torch.cuda.mem_get_info()[0])
        # A page at either end may also hold something else.
        assert free[-1] - before >= trainer.bytes - 2 * PAGE_BYTES
        server.post("/wake_up")
        assert len(server.generate([1, 2, 3])[0]) == 8
    return free


def test_a_hundred_cycles_of_sleep_and_offload_are_exact_and_leak_nothing(tmp_path):
    write_config(tmp_path, SHAPE)
    flags = [*dummy_start(), *GRAPHS, *SHARED_GPU, "--enable-sleep-mode"]
    server = Server(tmp_path, tmp_path / "server.log", flags)
    try:
        with expandable_segments():
            trainer = Trainer(SHAPE)
            assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            server.wait()
            with Driver([Vllm(server.url)]) as driver:
                # Waking the cache is what resumes it.
                driver.deadlines = Deadlines(resume=None)
                driver.register(trainer.weights)
                free = run_cycles(server, trainer, driver)[WARM_CYCLES:]
        assert max(free) - min(free) < PAGE_BYTES, free
    finally:
        print(server.log_tail(30))
        server.stop()
