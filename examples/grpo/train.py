"""TRL's GRPOTrainer teaches a model to answer in digits, and weightsync keeps vLLM up to date.

    pip install -r examples/grpo/requirements.txt
    python examples/grpo/train.py

It uses a GPU if there is one. Without --model it makes a tiny model, and downloads nothing. Each
step prints the largest gap between vLLM's log-probabilities and the trainer's, which would grow if
vLLM fell behind. On a GPU, rounding to bfloat16 also opens a gap, most of all with --model.
"""

import argparse
import contextlib
import tempfile
from typing import Any

import torch

import on_cpu

if not torch.cuda.is_available():
    on_cpu.set_up()

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import tiny_model
from server import serve
from weightsync.integrations.trl import attach


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--server", action="store_true", help="run vLLM in a process of its own")
    parser.add_argument("--sleep", action="store_true", help="let a colocated vLLM free its memory")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, help="3e-3, or 1e-5 with --model")
    return parser.parse_args()


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class PrintSteps(TrainerCallback):
    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict, **_: Any) -> None:
        if "weightsync/seconds" in logs:
            print(
                f"step {state.global_step}: reward {logs['reward']:.3f}; "
                f"synced {logs['weightsync/bytes'] / 1e6:.1f} MB "
                f"in {logs['weightsync/seconds'] * 1e3:.0f} ms; "
                f"gap {logs['sampling/sampling_logp_difference/max']:.5f}"
            )


def train(options: argparse.Namespace, model: str, url: str | None, folder: str) -> None:
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server" if url else "colocate",
        vllm_server_base_url=url,
        vllm_enable_sleep_mode=options.sleep,
        vllm_max_model_length=128,
        max_completion_length=8,
        per_device_train_batch_size=32,
        max_steps=options.steps,
        learning_rate=options.learning_rate or (1e-5 if options.model else 3e-3),
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": [f"{number} and one more is " for number in range(64)]})
    trainer = GRPOTrainer(model, share_of_digits, config, prompts, callbacks=[PrintSteps()])
    trainer.remove_callback(PrinterCallback)

    attach(trainer)  # This is all that weightsync needs.
    trainer.train()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or tiny_model.save(f"{folder}/model")
        with serve(model) if options.server else contextlib.nullcontext() as url:
            train(options, model, url, folder)


if __name__ == "__main__":
    main()
