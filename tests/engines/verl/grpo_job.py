"""Runs verl's own GRPO job on a small Llama, with this process as the controller."""

import json
from contextlib import contextmanager
from pathlib import Path

import pandas
import probes
import ray
import verl
from hydra import compose, initialize_config_dir
from probes import MICRO_BATCH
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from verl.trainer.main_ppo import TaskRunnerV1

from small_llama import small_model

STEPS = 2
ROLLOUT = "actor_rollout_ref.rollout"
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"

JOB = [
    *("algorithm.adv_estimator=grpo", f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.n=4"),
    *("data.train_batch_size=2", "data.max_prompt_length=48", "data.max_response_length=8"),
    *(f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu={MICRO_BATCH}"),
    *(f"{ACTOR}.optim.lr=0.01", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu={MICRO_BATCH}"),
    *(f"trainer.total_training_steps={STEPS}", "trainer.val_before_train=false"),
    *("trainer.n_gpus_per_node=2", "trainer.logger=[file]", "trainer.resume_mode=disable"),
    f"reward.custom_reward_function.path={probes.__file__}",
]
FEW_PROCESSES = [
    *(f"{ROLLOUT}.agent.num_workers=1", "reward.num_workers=1", "data.dataloader_num_workers=0"),
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
ON_CPU = [
    *("trainer.device=cpu", f"{MODEL}.use_remove_padding=false"),
    f"+{MODEL}.override_config.attn_implementation=sdpa",
    *(f"{ROLLOUT}.dtype=float32", f"{ROLLOUT}.enforce_eager=true", f"{ROLLOUT}.max_num_seqs=8"),
    *(f"{ROLLOUT}.max_model_len=128", f"+{ROLLOUT}.enable_sleep_mode=false"),
    f"+{ROLLOUT}.engine_kwargs.vllm={{worker_cls: cpu_worker.Worker, block_size: 32,"
    " kv_cache_memory_bytes: 33554432, compilation_config: {custom_ops: [none]}}",
]


def write_model(folder):
    model = small_model(0)
    model.save_pretrained(folder)
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(3, model.config.vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for each in messages %}<s> {{ each.content }} </s> {% endfor %}"
    template += "{% if add_generation_prompt %}<s> {% endif %}"
    special = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)
    wrapped.save_pretrained(folder)


def write_prompts(path):
    prompts = [" ".join(f"w{start + index}" for index in range(36)) for start in range(3, 19)]
    rest = {"data_source": "words", "reward_model": {"ground_truth": ""}}
    rows = [{"prompt": [{"role": "user", "content": text}], **rest} for text in prompts]
    pandas.DataFrame(rows).to_parquet(path)


def configuration(*overrides):
    folder = Path(verl.__file__).parent / "trainer" / "config"
    with initialize_config_dir(str(folder), version_base=None):
        return compose("ppo_trainer", list(overrides))


@contextmanager
def cluster():
    """Ray only counts these CPUs and GPUs."""
    ray.init(num_cpus=16, num_gpus=4, include_dashboard=False, object_store_memory=100 << 20)
    try:
        yield
    finally:
        ray.shutdown()


def train(folder, monkeypatch, *overrides):
    """Gives the metrics that verl logged for each step."""
    prompts, log = folder / "prompts.parquet", folder / "metrics.jsonl"
    write_model(folder / "model")
    write_prompts(prompts)
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(log))
    monkeypatch.setenv("TRANSFER_QUEUE_ENABLE", "1")
    files = [f"data.train_files={prompts}", f"data.val_files={prompts}"]
    files += [f"{MODEL}.path={folder / 'model'}"]
    with cluster():
        runner = TaskRunnerV1.__ray_actor_class__()
        runner.run(configuration(*JOB, *FEW_PROCESSES, *ON_CPU, *files, *overrides))
    return [json.loads(line)["data"] for line in log.read_text().splitlines()]
