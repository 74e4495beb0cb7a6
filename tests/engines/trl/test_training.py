"""TRL's own `train()` against a real vLLM, which must follow the trainer from sync to sync."""

import hard_cases
import pytest
from serving import PATIENCE
from trl_job import DIFFERS, MATCHES, STEPS, run, train

from small_llama import small_model

pytestmark = pytest.mark.timeout(2 * PATIENCE)

MODEL_BYTES = 4 * small_model(0).num_parameters()


def assert_follows(ranks, syncs=STEPS):
    """A colocated engine starts from the checkpoint, so it matches even before the first sync."""
    for rank in ranks:
        before, after = zip(*rank["gaps"], strict=True)
        assert len(after) == syncs
        assert max(after) < MATCHES
        assert min(before[1:]) > DIFFERS
    assert [rank["report"] is None for rank in ranks] == [False] + [True] * (len(ranks) - 1)
    logs = ranks[0]["logs"]
    assert len(logs) == STEPS
    for row in logs:
        assert row["weightsync/bytes"] == MODEL_BYTES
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


def test_of_ranks_that_each_hold_the_model_no_more_send_than_an_engine_needs(checkpoint, url):
    ranks = run(2, train, "grpo", checkpoint, url)
    assert_follows(ranks)
    assert len(ranks[0]["report"].transfer.committed) == 1


def test_ranks_that_hold_shards(checkpoint, url):
    ranks = run(2, train, "grpo", checkpoint, url, fsdp=True)
    assert_follows(ranks)
    assert all(rank["is_sharded"] for rank in ranks)


def test_asynchronous_ranks_that_hold_shards(checkpoint, server):
    ranks = run(2, train, "async", checkpoint, server.url, fsdp=True)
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
    (logs,) = run(1, hard_cases.train_with_sleep, checkpoint)
    gaps = [row[key] for row in logs for key in row if key.endswith("logp_difference/max")]
    assert len(gaps) == 2 * STEPS
    assert max(gaps) < MATCHES


def test_online_dpo(checkpoint, url):
    assert_follows(run(1, hard_cases.train_online_dpo, checkpoint, url))


def test_online_dpo_syncs_after_every_sleep(checkpoint):
    (rank,) = run(1, hard_cases.train_online_dpo, checkpoint, sleeps=True)
    assert len(rank["gaps"]) == 2 * STEPS
    assert max(rank["gaps"]) < MATCHES


def test_a_colocated_trainer_that_was_not_attached_syncs_in_its_own_way(checkpoint):
    (gaps,) = run(1, hard_cases.train_without_attach, checkpoint)
    assert all(before > DIFFERS and after < MATCHES for before, after in gaps[1:])
    assert len(gaps) == STEPS
