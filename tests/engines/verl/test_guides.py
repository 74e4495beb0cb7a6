"""The guide to verl and the recipe for Ray, from their own text."""

import pytest
import ray
from grpo_job import ROLLOUT, STEPS, cluster, configuration, train

import manual
from manual import Page
from small_llama import small_model

pytestmark = pytest.mark.timeout(1800)


def options_in(words, folder):
    """What the shell gives to verl's command, in the block that has these words."""
    page = Page("docs/guides/verl.md", {"python -m verl.trainer.main_ppo": r"printf '%s\n'"})
    return manual.run(page.block(words), folder).split()


def test_the_options_for_one_node_select_the_backend(tmp_path):
    rollout = configuration(*options_in("backend=", tmp_path)).actor_rollout_ref.rollout
    assert (rollout.name, rollout.checkpoint_engine.backend) == ("vllm", "weightsync")


def test_a_job_with_the_options_for_a_cluster_sends_bfloat16(tmp_path, monkeypatch):
    one_rank = "trainer.n_gpus_per_node=1", f"{ROLLOUT}.tensor_model_parallel_size=1"
    logged = train(tmp_path, monkeypatch, *options_in("trusted-network", tmp_path), *one_rank)
    size = 2 * small_model(0).num_parameters()
    assert [metrics["weightsync/bytes"] for metrics in logged] == [size] * STEPS


def test_the_recipe_for_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    names = {"__name__": "__main__"}
    with cluster():
        exec(Page("docs/guides/launchers.md").program("ray_job.py"), names)
        assert ray.get(names["calls"])[1:] == [(3, "shm", 3.0)] * 2
