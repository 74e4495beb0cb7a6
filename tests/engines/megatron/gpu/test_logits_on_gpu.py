"""Megatron trains and vLLM serves on one GPU. test_vllm.py makes the same comparison on a CPU."""

import pytest
import torch
import torch.distributed as dist
from checkpoints import served_config
from servers import SHARED_GPU, START_SECONDS, Server, dummy_start

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(2 * START_SECONDS)]


@pytest.fixture
def server(tmp_path):
    """It starts while Megatron is imported and builds its model."""
    assert torch.cuda.is_available(), "PyTorch sees no GPU"
    served_config().save_pretrained(tmp_path / "model")
    flags = [*SHARED_GPU, *dummy_start(), "--enforce-eager"]
    started = Server(tmp_path / "model", tmp_path / "server.log", flags, OMP_NUM_THREADS="1")
    yield started
    started.stop()
    print(started.log_tail(30))


@pytest.fixture
def one_rank(server, tmp_path, monkeypatch):
    # Megatron would otherwise spend longer compiling small functions than the whole test takes.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def test_the_engine_has_megatrons_logits_after_each_update(server, one_rank):
    from training import assert_engine_follows_training

    def engine():
        server.wait()
        return server.url, server.generate

    (worker,) = assert_engine_follows_training(served_config(), engine)
    assert (worker.transport, worker.loader_tensors) == ("cuda-direct", 0)
