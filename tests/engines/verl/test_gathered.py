"""The gathered sync, with verl's own manager, worker groups and rollout worker, on the CPU."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
import verl
from gathered_job import Replica, Rollout, Trainer, weights_for
from hydra import compose, initialize_config_dir
from verl.checkpoint_engine import (
    CheckpointEngine,
    CheckpointEngineManager,
    CheckpointEngineRegistry,
)
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import import_external_libs
from verl.workers.config import RolloutConfig

import weightsync

pytestmark = pytest.mark.timeout(900)

MODULE = "weightsync.integrations.verl"


def group_of(size, worker, config):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(worker), config))


@pytest.fixture(scope="module")
def cluster():
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def job(cluster):
    section = "actor_rollout_ref.rollout.checkpoint_engine"
    settings = "chunk_size: 64KiB, timeout: 120, spare: [a], snapshots: 1"
    overrides = [
        f"{section}.backend=weightsync",
        f"{section}.custom_backend_module={MODULE}",
        f"+{section}.engine_kwargs.weightsync={{{settings}}}",
    ]
    with initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None
    ):
        whole = compose("ppo_trainer", overrides)
    config = omega_conf_to_dataclass(whole.actor_rollout_ref.rollout.checkpoint_engine)
    trainers = group_of(2, Trainer, config)
    rollouts = group_of(2, Rollout, RolloutConfig(name="vllm", checkpoint_engine=config))
    replicas = [Replica([worker]) for worker in rollouts.workers]
    manager = CheckpointEngineManager(config, trainers, list(replicas))

    def sync(seed, step):
        trainers.train(seed)
        return manager.update_weights(global_steps=step)

    return SimpleNamespace(rollouts=rollouts, replicas=replicas, manager=manager, sync=sync)


@pytest.fixture
def backend():
    import_external_libs(MODULE)
    return CheckpointEngineRegistry.get("weightsync")


def assert_hold(job, seeds, versions):
    held = job.rollouts.held()
    assert [version for _, version in held] == versions
    for (weights, _), seed in zip(held, seeds, strict=True):
        assert list(weights) == list(weights_for(seed))
        torch.testing.assert_close(weights, weights_for(seed), rtol=0, atol=0)


def test_the_module_registers_a_checkpoint_engine(backend):
    assert issubclass(backend, CheckpointEngine)
    assert backend(bucket_size=1).wire_format == "named_tensors"
    assert sys.modules[MODULE].__all__ == []


def test_every_rollout_worker_gets_each_step_from_a_sharded_trainer(job, caplog):
    for step in (0, 1, 2):
        metrics = job.sync(10 + step, step)
        assert_hold(job, [10 + step] * 2, [step] * 2)
    assert metrics["weightsync/bytes"] == sum(t.nbytes for t in weights_for(0).values())
    assert metrics["weightsync/pause_seconds"] > metrics["weightsync/seconds"]
    assert caplog.text.count("gathered tensors through rank 0, since the rollout is not vLLM") == 1
    assert caplog.text.count("this job ignores spare, snapshots in engine_kwargs") == 1


def test_a_step_may_repeat_go_back_or_be_missing(job):
    for seed, (step, version) in enumerate([(7, 7), (7, 7), (3, 3), (None, 4)]):
        job.sync(seed, step)
        assert_hold(job, [seed] * 2, [version] * 2)


def test_replicas_may_leave_and_come_back(job):
    job.sync(20, 20)
    job.manager.remove_replicas(job.replicas[:1])
    job.sync(21, 21)
    assert_hold(job, [20, 21], [20, 21])
    job.manager.add_replicas(job.replicas[:1])
    job.sync(22, 22)
    assert_hold(job, [22, 22], [22, 22])


def test_a_rollout_that_stops_reading_fails_the_sync_but_not_the_next(job):
    job.rollouts.stop_after(2)
    with pytest.raises(Exception, match=r"rollout-\d.*stopped reading before the last tensor"):
        job.sync(30, 30)
    assert [version for _, version in job.rollouts.held()] == [None, None]
    job.rollouts.stop_after(None)
    job.sync(31, 31)
    assert_hold(job, [31, 31], [31, 31])


def test_any_host_means_the_address_that_ray_knows(cluster, backend, tmp_path):
    key = tmp_path / "key"
    subprocess.run([sys.executable, "-m", "weightsync", "keygen", key], check=True)
    settings = {"bucket_size": 1, "endpoint": "tcp://*:0", "key_file": key, "transport": "tcp"}
    sender = backend(is_master=True, **settings)
    receivers = [backend(**settings), backend(**settings)]
    metadata = [sender.prepare(), *({**each.prepare(), "node": "other"} for each in receivers)]
    assert metadata[0]["endpoint"].startswith(f"tcp://{ray.util.get_node_ip_address()}:")
    for engines, columns in zip(
        ([sender], receivers), backend.build_topology(1, 2, metadata), strict=True
    ):
        for row, engine in enumerate(engines):
            engine.init_process_group(**{key: column[row] for key, column in columns.items()})

    async def read(receiver):
        return {name: tensor async for name, tensor in receiver.receive_weights(5)}

    with ThreadPoolExecutor() as pool:
        reads = [pool.submit(asyncio.run, read(receiver)) for receiver in receivers]
        asyncio.run(sender.send_weights(iter(weights_for(5).items()), 5))
    for each in reads:
        torch.testing.assert_close(each.result(), weights_for(5), rtol=0, atol=0)


def test_a_local_endpoint_is_refused_for_workers_on_other_nodes(cluster, backend):
    master = backend(bucket_size=1, is_master=True).prepare()
    with pytest.raises(weightsync.SettingsError, match=r"other nodes.*tcp://\*:0"):
        backend.build_topology(1, 1, [master, {"node": "other", "endpoint": None}])


def test_in_a_cluster_of_several_nodes_the_default_endpoint_is_tcp(cluster, backend, monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True}] * 2)
    endpoint = backend(bucket_size=1).settings.endpoint_to_bind()
    assert endpoint == f"tcp://{ray.util.get_node_ip_address()}:0"
