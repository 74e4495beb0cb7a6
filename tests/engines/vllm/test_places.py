"""A worker's place in its replica, when a launcher such as torchrun has started the job."""

from types import SimpleNamespace

import pytest
from vllm.config import ParallelConfig

from weightsync.integrations.vllm._worker import _place_of


@pytest.mark.parametrize(
    ("groups", "is_moe", "expected"),
    [(1, False, ("e/0", 1, 2)), (2, False, ("e/1", 1, 2)), (2, True, ("e", 3, 4))],
)
def test_the_last_of_four_ranks_counts_within_its_replica(monkeypatch, groups, is_moe, expected):
    monkeypatch.setenv("RANK", "3")
    # vLLM changes this one for the launcher, and the other tests must get it back.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    parallel = ParallelConfig(
        tensor_parallel_size=2,
        data_parallel_size=groups,
        distributed_executor_backend="external_launcher",
    )
    parallel.rank = 3
    config = SimpleNamespace(parallel_config=parallel, model_config=SimpleNamespace(is_moe=is_moe))
    place = _place_of(config, "e")
    assert (place["replica"], place["rank"], place["world_size"]) == expected
