"""verl's own trainers, training engines and vLLM servers take GRPO steps on the CPU."""

import uuid
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import probes
import pytest
import ray
import verl.checkpoint_engine
from grpo_job import ACTOR, MODEL, ROLLOUT, STEPS, train
from verl.utils.ray_utils import auto_await

from small_llama import PROMPT, small_model
from weightsync.integrations import EngineError

pytestmark = pytest.mark.timeout(1800)

SELECTED = [
    f"{ROLLOUT}.checkpoint_engine.backend=weightsync",
    # A busy CPU can be slow.
    f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.weightsync={{timeout: 120}}",
]
FLOAT32 = f"+{ACTOR}.fsdp_config.mixed_precision={{param_dtype: fp32}}"
ONE_WORKER = f"{ROLLOUT}.tensor_model_parallel_size=1"
APART = [
    *("trainer.v1.trainer_mode=separate_async", ONE_WORKER),
    *("trainer.v1.separate_async.parameter_sync_step=1", f"{ROLLOUT}.nnodes=1"),
    f"{ROLLOUT}.n_gpus_per_node=1",
]
LORA = [f"{MODEL}.lora_rank=8", f"{MODEL}.lora.merge=true"]
MEGATRON = [
    *("model_engine=megatron", f"{ACTOR}.megatron.vanilla_mbridge=true"),
    *(f"{ACTOR}.megatron.tensor_model_parallel_size=2", f"{ACTOR}.megatron.param_offload=true"),
    f"+{MODEL}.override_config.rope_theta=10000",
    f"++{ACTOR}.megatron.override_transformer_config={{attention_backend: unfused,"
    " sequence_parallel: false, use_cpu_initialization: true, masked_softmax_fusion: false,"
    " persist_layer_norm: false, bias_activation_fusion: false, bias_dropout_fusion: false,"
    " gradient_accumulation_fusion: false}",
]


class Job(NamedTuple):
    overrides: list[str]
    element_bytes: int = 4
    tolerance: float = 1e-3


JOBS = {
    "fsdp2": Job([FLOAT32, f"{ACTOR}.strategy=fsdp2", f"{ACTOR}.fsdp_config.param_offload=true"]),
    "apart": Job([FLOAT32, *APART, "actor_rollout_ref.hybrid_engine=false"]),
    # By default such a job also has a colocated replica, so one driver serves two managers.
    "lora": Job([FLOAT32, *APART, *LORA, "trainer.n_gpus_per_node=1"]),
    # verl's Megatron engine computes only in 16 bits.
    "megatron": Job([*MEGATRON, ONE_WORKER], element_bytes=2, tolerance=0.5),
}


def on_ranks(manager, probe, *arguments):
    ranks = manager.actor_wg
    ray.get([each.__ray_call__.remote(probes.admit_probes) for each in ranks.workers])
    columns = ([each] * ranks.world_size for each in ("run", probe, arguments))
    return ray.get(ranks.execute_checkpoint_engine(*columns))


def generate(manager):
    """An answer from each replica. The prompt fills a block, so a stale cache would show."""
    options = {"max_tokens": 8, "logprobs": True, "ignore_eos": True}
    servers = (replica.server_handle for replica in manager.replicas)
    return ray.get([each.generate.remote(PROMPT, options, uuid.uuid4().hex) for each in servers])


def distances(manager, answers):
    """Between the engine's log-probabilities in each answer, and the trainer's now."""

    def distance(answer):
        trainers = on_ranks(manager, probes.log_probabilities, PROMPT, answer.token_ids)[0]
        return float(abs(numpy.subtract(trainers, answer.log_probs)).max())

    return [distance(answer) for answer in answers]


def observe(manager, name, earlier_answers):
    sync = SimpleNamespace(memory=on_ranks(manager, probes.held_memory))
    if name == "megatron":
        sync.megatron_bytes = on_ranks(manager, probes.megatron_bytes)
    sync.answers = generate(manager)
    sync.steps = {answer.extra_fields["global_steps"] for answer in sync.answers}
    sync.distances = distances(manager, sync.answers)
    sync.distances_without = distances(manager, earlier_answers)
    return sync


async def try_without_a_tensor(manager, update_weights):
    """Gives the error, what is seen after it, and what is seen after a sync that is whole again."""
    on_ranks(manager, probes.leave_out, "model.norm.weight")
    with pytest.raises(EngineError) as error:
        await update_weights(manager, 10)
    refused = observe(manager, "apart", [])
    on_ranks(manager, probes.leave_out, ())
    await update_weights(manager, 11)
    return str(error.value), refused, observe(manager, "apart", [])


def run(name, folder):
    kind = verl.checkpoint_engine.CheckpointEngineManager
    original = kind.update_weights
    job = SimpleNamespace(name=name, syncs=[], other_syncs=[], **JOBS[name]._asdict())

    @auto_await
    async def update_weights(manager, step):
        if not job.syncs:
            on_ranks(manager, probes.refuse_gathering)
            if name == "fsdp2":
                on_ranks(manager, probes.make_offloading_move)
        metrics = await original(manager, step)
        syncs = job.other_syncs if name == "lora" and manager.backend == "naive" else job.syncs
        syncs.append(observe(manager, name, syncs[-1].answers if syncs else []))
        if name == "apart" and step == STEPS:
            job.refusal = await try_without_a_tensor(manager, original)
        return metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "update_weights", update_weights)
        patch.setenv("TRAINER_IS_MEGATRON", "1" if name == "megatron" else "")
        job.logged = train(folder, patch, *SELECTED, *job.overrides)
    assert len(job.syncs) == STEPS + 1
    # pytest shows it when a test fails.
    print(job.syncs, [{k: v for k, v in each.items() if "weights" in k} for each in job.logged])
    return job


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    return run(request.param, tmp_path_factory.mktemp("job"))


def test_after_each_sync_the_engines_have_the_trainers_log_probabilities(job):
    assert len(job.other_syncs) == (job.name == "lora")
    for sync in job.syncs + job.other_syncs:
        assert all(distance < job.tolerance for distance in sync.distances)
        assert len(sync.distances) == (2 if job.name == "megatron" else 1)


def test_without_the_sync_they_would_not(job):
    for sync in job.syncs[1:]:
        assert min(sync.distances_without) > 2 * job.tolerance


def test_answers_are_marked_with_the_step_of_their_weights(job):
    assert [sync.steps for sync in job.syncs] == [{step} for step in range(STEPS + 1)]


def test_verl_logs_each_syncs_time_bytes_and_pause(job):
    assert len(job.logged) == STEPS
    for metrics in job.logged:
        assert metrics["weightsync/bytes"] == small_model(0).num_parameters() * job.element_bytes
        assert 0 < metrics["weightsync/seconds"] < metrics["timing_s/update_weights"]
        assert 0 < metrics["weightsync/pause_seconds"] < metrics["timing_s/update_weights"]


def test_after_a_sync_no_ring_and_no_offloaded_shard_is_kept(job):
    for sync in job.syncs:
        for vacated, kept, rings in sync.memory:
            assert (vacated > 0, kept, rings) == (job.name == "fsdp2", 0, 0)
        if job.name == "megatron":
            assert sync.megatron_bytes == [0, 0]


def test_a_replica_apart_serves_on_after_a_refused_sync_and_takes_the_next(job):
    if job.name != "apart":
        pytest.skip("only that job tries it")
    error, refused, repaired = job.refusal
    assert "replica-0 failed at check" in error
    assert "model.norm.weight" in error
    assert (refused.steps, repaired.steps) == ({STEPS}, {11})
    assert all(each < job.tolerance for each in refused.distances + repaired.distances)
    assert [rings for _, _, rings in refused.memory] == [0, 0]
