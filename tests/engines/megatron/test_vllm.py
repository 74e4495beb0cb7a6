"""Megatron's ranks update real servers, which start with dummy weights."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoints import random_checkpoint, served_config, small_config, write_checkpoint
from loading import load
from megatron_models import build, logits_of_megatron
from ranks import on_ranks, place
from serving import PATIENCE, SYNCED, serve
from training import PROMPTS, assert_engine_follows_training

from weightsync import sources
from weightsync.integrations import Driver
from weightsync.integrations.vllm import Vllm

pytestmark = pytest.mark.timeout(3 * PATIENCE)

sys.path.append(str(Path(__file__).parents[3] / "bench" / "vllm_update"))
PAIR = ["--tensor-parallel-size=2", "--skip-tokenizer-init", "--worker-extension-cls=probe.Probe"]


def digests_of(server):
    workers = server.call("/collective_rpc", {"method": "probe_digests"})["results"]
    return {(n, name): each for n, found in enumerate(workers) for name, each in found.items()}


def generate(server, prompt):
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = server.call("/v1/completions", body)["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def update_from_ranks(server, config, weights, version, size, parallelism):
    """Megatron's own logits must then give the server's tokens and log-probabilities."""

    def job():
        chunks = load(build(config, **parallelism), weights)
        with Driver([Vllm(server.url)], timeout=PATIENCE, **place()) as driver:
            report = driver.update(sources.megatron(chunks, config), version=version)
        assert len(report.transfer.committed) == 2
        answer = [None if dist.get_rank() else generate(server, PROMPTS[1])]
        dist.broadcast_object_list(answer)
        tokens, served = answer[0]
        logits = logits_of_megatron(chunks, config, PROMPTS[1] + tokens[:-1])[-len(tokens) :]
        best = logits.log_softmax(-1).max(-1)
        assert best.indices.tolist() == tokens
        torch.testing.assert_close(best.values, torch.tensor(served), atol=1e-3, rtol=0)

    on_ranks(size, job)


def test_a_moe_with_tp_pp_and_ep_reaches_two_workers_exactly(tmp_path):
    config = small_config("qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    weights, others = random_checkpoint(config, 1), random_checkpoint(config, 2)
    write_checkpoint(config, weights, tmp_path / "cold")
    config.save_pretrained(tmp_path / "synced")
    with serve(tmp_path / "cold", *PAIR) as server:
        cold, answer = digests_of(server), generate(server, PROMPTS[0])
    assert {worker for worker, _ in cold} == {0, 1}

    sizes = {"tp": 2, "pp": 2, "ep": 2}
    with serve(tmp_path / "synced", *PAIR, *SYNCED) as server:
        update_from_ranks(server, config, others, 1, 4, sizes | {"etp": 1, "vpp": 2})
        assert [key for key, each in digests_of(server).items() if each == cold[key]] == []
        update_from_ranks(server, config, weights, 2, 8, sizes | {"etp": 2})
        assert digests_of(server) == cold
        assert generate(server, PROMPTS[0]) == answer


def test_an_engine_follows_megatrons_training(tmp_path):
    config = served_config()
    config.save_pretrained(tmp_path)
    with serve(tmp_path, *SYNCED, "--skip-tokenizer-init") as server:

        def engine():
            return server.url, lambda prompt: generate(server, prompt)

        on_ranks(1, lambda: assert_engine_follows_training(config, engine))
