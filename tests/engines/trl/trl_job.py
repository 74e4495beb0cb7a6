"""Runs a real trainer on each of some ranks, and compares vLLM with it around every sync."""

import multiprocessing
import os
import signal
import socket
import tempfile
import traceback
from contextlib import suppress

import serving
import stand_ins
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from vllm import SamplingParams

from small_llama import PROMPT
from weightsync.integrations.trl import attach

STEPS = 3
# Bounds for a gap between log-probabilities.
MATCHES, DIFFERS = 1e-3, 2e-2
TRAINERS = {
    "grpo": (GRPOTrainer, GRPOConfig),
    "rloo": (RLOOTrainer, RLOOConfig),
    "async": (AsyncGRPOTrainer, AsyncGRPOConfig),
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


def save_checkpoint(folder, model):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(500)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", pad_token="w1", chat_template=template
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) / 500 for ids in completion_ids]


def common_arguments():
    return {
        "output_dir": tempfile.mkdtemp(dir=os.environ["JOB_FOLDER"]),
        "max_steps": STEPS,
        "learning_rate": 2e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def engine_arguments(url):
    mode = "server" if url else "colocate"
    return {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": url}


def prompts():
    """Each fills a block of the prefix cache."""
    text = " ".join(f"w{token}" for token in PROMPT)
    rows = [[{"role": "user", "content": f"{text} w{last}"}] for last in range(50, 114)]
    return Dataset.from_dict({"prompt": rows})


def make_trainer(kind, checkpoint, url=None, lora=False, fsdp=False, **arguments):
    trainer_type, config_type = TRAINERS[kind]
    arguments = common_arguments() | {"num_generations": 4, "max_completion_length": 4} | arguments
    if kind == "async":
        arguments |= {"vllm_server_base_url": url, "max_concurrent_rollouts": 8, "max_staleness": 1}
    else:
        arguments = engine_arguments(url) | {"vllm_max_model_length": 128} | arguments
    if fsdp:
        stand_ins.allow_fsdp()
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    options = {"r": 4, "lora_alpha": 32, "target_modules": "all-linear", "use_dora": lora == "dora"}
    adapter = LoraConfig(**options) if lora else None
    config = config_type(**arguments)
    return trainer_type(checkpoint, mean_token, config, prompts(), peft_config=adapter)


def answer_of(trainer, url):
    """The engine's greedy tokens after PROMPT, and their log-probabilities."""
    wanted = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    if url:
        salt = f"v{getattr(trainer, 'model_version', 0)}"
        body = wanted | {"prompt": PROMPT, "return_token_ids": True, "cache_salt": salt}
        choice = serving.Server(url).call("/v1/completions", body)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]
    llm = getattr(trainer, "vllm_generation", trainer).llm
    output = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(**wanted), use_tqdm=False)
    tokens, rows = output[0].outputs[0].token_ids, output[0].outputs[0].logprobs
    return list(tokens), [row[token].logprob for token, row in zip(tokens, rows, strict=True)]


def gap(trainer, url=None):
    """Between the engine's log-probabilities and those of the trainer's own forward pass."""
    tokens, served = answer_of(trainer, url)
    config = trainer.model.config
    # The asynchronous trainer's attention takes only its own packed batches.
    attention, config._attn_implementation = config._attn_implementation, "sdpa"
    with torch.no_grad():
        logits = trainer.model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    config._attn_implementation = attention
    own = logits.log_softmax(-1)[range(len(tokens)), tokens]
    return (own - torch.tensor(served)).abs().max().item()


def watch(trainer, url, owner, method):
    """Gives a list that gains the gaps before and after each call of the method."""
    sync, gaps = getattr(owner, method), []

    def watched(*args):
        before = gap(trainer, url)
        result = sync(*args)
        gaps.append((before, gap(trainer, url)))
        return result

    setattr(owner, method, watched)
    return gaps


def logs_of(trainer):
    return [row for row in trainer.state.log_history if "loss" in row]


def train(kind, checkpoint, url=None, endpoint=None, **arguments):
    trainer = make_trainer(kind, checkpoint, url, **arguments)
    transfer = attach(trainer, endpoint)
    if kind == "async":
        gaps = watch(trainer, url, trainer, "_sync_weight_merged")
    else:
        gaps = watch(trainer, url, trainer.vllm_generation, "sync_weights")
    trainer.train()
    shards = [each for each in trainer.model.parameters() if hasattr(each, "to_local")]
    report = transfer and transfer.report
    return {"gaps": gaps, "logs": logs_of(trainer), "report": report, "is_sharded": bool(shards)}


def _as_rank(variables, results, function, args, kwargs):
    os.setpgrp()
    os.environ.update(variables)
    stand_ins.install()
    try:
        results.put((int(os.getenv("RANK", "0")), function(*args, **kwargs), ""))
    except BaseException:
        results.put((0, None, traceback.format_exc()))


def run(ranks, function, *args, **kwargs):
    """Calls the function in a new process for each rank, and gives their results."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    results, processes, found = _context.Queue(), [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
                variables = {"JOB_FOLDER": folder} | (job | place if ranks > 1 else {})
                call = variables, results, function, args, kwargs
                processes.append(_context.Process(target=_as_rank, args=call))
                processes[-1].start()
            for _ in processes:
                rank, found[rank], failure = results.get(timeout=serving.PATIENCE)
                assert not failure, failure
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
    return [found[rank] for rank in range(ranks)]
