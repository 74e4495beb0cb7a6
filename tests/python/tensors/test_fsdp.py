"""A pretrained model, from a real FSDP2 job into a fused, tensor-parallel engine."""

from concurrent.futures import ThreadPoolExecutor

import torch

import tensor_parallel
from sharding import Replica, assert_same_by_name, poisoned, succeeded
from support import ROOT, run_python
from weightsync import layouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 3  # of the engine too, since the model has 9 heads


def test_an_engines_shards_give_the_logits_of_a_job_under_torchrun(endpoint, tmp_path):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    by_rank = [layouts.from_config(config, rank, RANKS) for rank in range(RANKS)]
    engines = [poisoned(layout.allocate(torch.float32)) for layout in by_rank]
    targets = [layout.bind(engine) for layout, engine in zip(by_rank, engines, strict=True)]
    output = tmp_path / "trainer.pt"
    command = [
        *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        *(ROOT / "tests/python/helpers/fsdp_job.py", MODEL, endpoint, RANKS, output),
    ]

    versions = []
    with Replica(endpoint, RANKS, accept_timeout=240) as replica, ThreadPoolExecutor() as thread:
        job = thread.submit(run_python, *command, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
        for version in (1, 2):
            while replica.consumers[0].poll(0.2) is None:
                assert not job.done(), job.result()
            succeeded(replica.apply(targets))
            assert [consumer.version for consumer in replica.consumers] == [version] * RANKS
            versions.append([{name: t.clone() for name, t in own.items()} for own in engines])
        job.result()
    trainer = torch.load(output, mmap=True)
    output.unlink()

    for rank, engine in enumerate(engines):
        expected = tensor_parallel.cut(trainer["state"], config, rank, RANKS)
        assert_same_by_name(engine, expected)
        wanted = sum(t.nbytes for name, t in expected.items() if name != "lm_head.weight")
        for received in trainer["bytes"]:
            assert wanted <= received[f"r{rank}"] <= 1.02 * wanted
    before, after = trainer["logits"]
    assert (before - after).abs().max() > 0.1
    for shards, logits in zip(versions, trainer["logits"], strict=True):
        computed = tensor_parallel.logits(shards, config, trainer["tokens"])
        torch.testing.assert_close(computed, logits, atol=1e-3, rtol=0)
