"""TRL's own `train()` against a real vLLM, which must follow the trainer from sync to sync."""

import other_jobs
import pytest
import torch
from serving import PATIENCE
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from trl_job import DIFFERS, MATCHES, STEPS, run, save_checkpoint, train

from small_llama import small_model

pytestmark = pytest.mark.timeout(2 * PATIENCE)

MODEL_BYTES = 4 * small_model(0).num_parameters()


def assert_follows(ranks, syncs=STEPS, size=MODEL_BYTES):
    """A colocated engine starts from the checkpoint, so it matches even before the first sync."""
    for rank in ranks:
        before, after = zip(*rank["gaps"], strict=True)
        assert len(after) == syncs
        assert max(after) < MATCHES
        assert min(before[1:]) > DIFFERS
    assert [rank["report"] is None for rank in ranks] == [False] + [True] * (len(ranks) - 1)
    assert ranks[0]["report"].updated[0].loader_tensors == 0
    logs = ranks[0]["logs"]
    assert len(logs) == STEPS
    for row in logs:
        assert row["weightsync/bytes"] == size
        assert row["weightsync/wire_bytes"] > 0
        assert row["weightsync/seconds"] >= row["weightsync/pause_seconds"] > 0


@pytest.fixture(params=["server", "colocated"])
def url(request):
    return request.getfixturevalue("server").url if request.param == "server" else None


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_one_rank(kind, checkpoint, url):
    assert_follows(run(1, train, kind, checkpoint, url))


def test_the_asynchronous_trainer(checkpoint, server):
    ranks = run(1, train, "async", checkpoint, server.url)
    assert_follows(ranks, syncs=STEPS + 1)
    assert server.get("/weight_info") == {"weight_version": str(STEPS + 1)}
    for row in ranks[0]["logs"]:
        parts = [row[f"perf/weight_sync_{part}_s"] for part in ("pause", "barrier", "transfer")]
        assert min(parts) > 0
        assert sum(parts) < row["perf/weight_sync_s"]


def test_lora_is_merged(checkpoint, url):
    assert_follows(run(1, train, "grpo", checkpoint, url, lora=True))


def test_of_ranks_that_each_hold_the_model_no_more_send_than_an_engine_needs(checkpoint, url):
    ranks = run(2, train, "grpo", checkpoint, url)
    assert_follows(ranks)
    assert len(ranks[0]["report"].transfer.committed) == 1


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_ranks_that_hold_shards(checkpoint, url, lora):
    ranks = run(2, train, "grpo", checkpoint, url, fsdp=True, lora=lora)
    assert_follows(ranks)
    assert all(rank["is_sharded"] for rank in ranks)


def test_shards_of_packed_experts_and_a_tied_head(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = Qwen3MoeConfig(vocab_size=500, initializer_range=0.1, **sizes, **heads, **experts)
    model = AutoModelForCausalLM.from_config(config)
    ranks = run(2, train, "grpo", save_checkpoint(tmp_path, model), fsdp=True)
    assert_follows(ranks, size=4 * model.num_parameters())


@pytest.mark.parametrize("lora", ["lora", "dora"])
def test_asynchronous_ranks_that_hold_shards_and_a_lora(checkpoint, server, lora):
    ranks = run(2, train, "async", checkpoint, server.url, fsdp=True, lora=lora)
    assert_follows(ranks, syncs=STEPS + 1)
    assert all(rank["is_sharded"] for rank in ranks)


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_a_colocated_engine_of_two_workers_gets_half_in_each(checkpoint, fsdp):
    ranks = run(2, train, "grpo", checkpoint, fsdp=fsdp, vllm_tensor_parallel_size=2)
    assert_follows(ranks)
    received = [worker.bytes / MODEL_BYTES for worker in ranks[0]["report"].transfer.committed]
    assert received == pytest.approx([0.5, 0.5], abs=0.01)


def test_colocated_engines_share_an_endpoint_that_is_named(checkpoint):
    ranks = run(2, train, "grpo", checkpoint, endpoint="shared")
    assert_follows(ranks)
    assert len(ranks[0]["report"].transfer.committed) == 2


def test_a_colocated_engine_that_discards_its_weights_gets_them_back(checkpoint):
    """By TRL's own comparison of the two, since the engine is awake only while it generates."""
    (logs,) = run(1, other_jobs.train_with_sleep, checkpoint)
    gaps = [row[key] for row in logs for key in row if key.endswith("logp_difference/max")]
    assert len(gaps) == 2 * STEPS
    assert max(gaps) < MATCHES


def test_distillation(checkpoint, url):
    assert_follows(run(1, other_jobs.distil, checkpoint, url))


def test_online_dpo(checkpoint, url):
    assert_follows(run(1, other_jobs.train_online_dpo, checkpoint, url))


def test_online_dpo_syncs_after_every_sleep(checkpoint):
    (rank,) = run(1, other_jobs.train_online_dpo, checkpoint, sleeps=True)
    assert len(rank["gaps"]) == 2 * STEPS
    assert max(rank["gaps"]) < MATCHES


def test_a_colocated_trainer_that_was_not_attached_syncs_in_its_own_way(checkpoint):
    (gaps,) = run(1, other_jobs.train_without_attach, checkpoint)
    assert all(before > DIFFERS and after < MATCHES for before, after in gaps[1:])
    assert len(gaps) == STEPS
