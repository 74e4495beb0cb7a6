"""Which jobs get a direct sync, and what the others are told. Nothing here starts Ray."""

from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest
import vllm
from grpo_job import MODEL, ROLLOUT, configuration
from verl import checkpoint_engine
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

import weightsync
from weightsync.integrations.verl._replica import _with_other_gpus
from weightsync.integrations.verl._settings import Settings
from weightsync.integrations.verl._trainer import TrainerRank

SECTION = f"{ROLLOUT}.checkpoint_engine"
SELECTED = f"{SECTION}.backend=weightsync"


def replica_of(*overrides):
    config = configuration(f"{ROLLOUT}.name=vllm", *overrides).actor_rollout_ref
    replica = get_rollout_replica_class("vllm")(0, config.rollout, config.model)
    replica.rollout_mode = RolloutMode.HYBRID
    return replica


def sync_colocated(replica, backend="naive"):
    """Gives the `mode` of each of two syncs that verl's own manager asked the trainer for."""
    modes = []
    trainer = SimpleNamespace(update_weights=lambda global_steps, mode: modes.append(mode))
    config = omega_conf_to_dataclass(replica.config.checkpoint_engine)
    config = type(config)(**{**config, "backend": backend})
    manager = checkpoint_engine.CheckpointEngineManager(config, trainer, [replica])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray.get", lambda _: None)
        assert [manager.update_weights(step) for step in (0, 1)] == [{}, {}]
    return modes


@pytest.mark.parametrize("overrides", [[], [f"{MODEL}.lora_rank=8", f"{MODEL}.lora.merge=true"]])
def test_a_default_job_is_direct_and_so_is_merged_lora(overrides):
    assert replica_of(SELECTED, *overrides).why_not_direct() == ""


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ([f"{MODEL}.lora_rank=8"], "set model.lora.merge"),
        ([f"{ROLLOUT}.quantization=fp8"], "quantises"),
        ([f"{MODEL}.mtp.enable=true", f"{MODEL}.mtp.enable_rollout=true"], "draft model"),
        ([f"+{ROLLOUT}.engine_kwargs.vllm.weight_transfer_config.backend=ipc"], "of its own"),
        ([f"+{SECTION}.engine_kwargs.weightsync.apply=atomic"], "apply is atomic"),
    ],
)
def test_a_colocated_job_that_verl_must_sync_is_told_why_once(overrides, reason, caplog):
    assert sync_colocated(replica_of(SELECTED, *overrides)) == ["naive"] * 2
    (warning,) = (each.message for each in caplog.records if each.name == "weightsync")
    assert "ignores weightsync and its settings" in warning
    assert reason in warning


@pytest.mark.parametrize("backend", ["naive", "weightsync"], ids=["v1", "legacy-trainer"])
def test_another_vllm_keeps_verls_own_server_and_is_named(backend, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.24.0")
    replica = replica_of(SELECTED)
    assert replica.server_class.__ray_actor_class__ is vLLMHttpServer
    assert sync_colocated(replica, backend) == ["naive"] * 2
    assert "since vLLM is 0.24.0, not 0.36" in caplog.text


def test_a_job_with_another_backend_is_left_alone(caplog):
    replica = replica_of()
    assert replica.server_class.__ray_actor_class__ is vLLMHttpServer
    assert sync_colocated(replica) == ["naive"] * 2
    assert "weightsync" not in [each.name for each in caplog.records]


@pytest.mark.parametrize(
    "override",
    [
        f"+{SECTION}.engine_kwargs.weightsync.timeout=60",
        f"{SECTION}.custom_backend_module=weightsync.integrations.verl",
    ],
)
def test_a_job_that_forgot_to_select_the_backend_is_told_once(override, caplog):
    sync_colocated(replica_of(override))
    assert caplog.text.count("backend is naive, so weightsync and its settings are ignored") == 1


def test_a_job_without_the_plugin_is_told(monkeypatch, caplog):
    (verls_own,) = checkpoint_engine.CheckpointEngineManager.__bases__
    monkeypatch.setattr(checkpoint_engine, "CheckpointEngineManager", verls_own)
    CheckpointEngineRegistry.new("weightsync", bucket_size=1, is_master=True)
    assert "verl has not loaded weightsync's plugin" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"consumers": 2}, "consumers comes from verl"),
        ({"chunk_sise": 64}, "did you mean chunk_size"),
        ({"metrics_address": 9400}, "metrics_address is HOST:PORT"),
        ({"deadlines": {"paws": 3}}, "deadlines maps any of connect, pause"),
        ({"deadlines": {"reset_cache": None}}, "needs the step reset_cache"),
    ],
)
def test_bad_settings_are_refused_when_the_workers_start(settings, message):
    with pytest.raises(weightsync.SettingsError, match=message):
        CheckpointEngineRegistry.new("weightsync", bucket_size=1, **settings)


def test_rank_0_of_a_direct_sync_serves_its_drivers_metrics(tmp_path):
    def open_rank_0():
        # The network namespace is ours, so any port is free.
        given = {"metrics_address": "127.0.0.1:9400", "endpoint": f"ipc://{tmp_path}/{len(ranks)}"}
        actor, engine = SimpleNamespace(engine=None), SimpleNamespace(settings=Settings(given))
        worker = SimpleNamespace(rank=0, world_size=1, actor=actor, checkpoint_engine=engine)
        ranks.append(TrainerRank(worker))
        ranks[-1].open(None)

    ranks = []
    open_rank_0()
    with build_opener(ProxyHandler({})).open("http://127.0.0.1:9400/metrics") as answer:
        assert 'weightsync_pause_seconds_count{endpoint="verl"} 0' in answer.read().decode()
    with pytest.raises(weightsync.SettingsError, match="give as metrics_address a free port"):
        open_rank_0()


def test_each_side_of_a_direct_sync_gets_the_settings_that_it_reads():
    given = Settings({"verify": True, "dtype": "bfloat16", "device": "cuda:0", "spare": "a"})
    assert given.for_driver() == {
        "dtype": "bfloat16",
        "device": "cuda:0",
        "engine_settings": {"verify": True, "dtype": "bfloat16"},
    }


def test_a_server_sees_its_own_gpus_first_and_then_only_those_that_ray_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert _with_other_gpus("6,7") == "6,7,4,5"
