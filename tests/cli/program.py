"""Runs the weightsync program as a user would, and makes and compares checkpoints."""

import json
import os
import pty
import select
import subprocess
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("WEIGHTSYNC_PROGRAM", ROOT / "build/bin/weightsync")).resolve()
PATIENCE = 120


class Run:
    """One process. With `terminal`, its standard error is a pseudo-terminal."""

    def __init__(self, command, terminal=False, **options):
        reader, writer = pty.openpty() if terminal else os.pipe()
        self.process = subprocess.Popen(
            [str(word) for word in command], stdout=subprocess.PIPE, stderr=writer, **options
        )
        os.close(writer)
        self._log = reader
        self._heard = {reader: b"", self.process.stdout.fileno(): b""}
        self._open = set(self._heard)
        self._results_taken = 0

    @property
    def log(self):
        return self._heard[self._log].decode()

    @property
    def output(self):
        return self._heard[self.process.stdout.fileno()].decode()

    def _listen_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._open, f"it ended with {self.process.wait()}: {self.log}"
            assert time.monotonic() < deadline, f"it hangs: {self.log}"
            for descriptor in select.select(self._open, [], [], 1)[0]:
                try:
                    data = os.read(descriptor, 65536)
                except OSError:  # how a terminal says that its other end closed
                    data = b""
                self._heard[descriptor] += data
                if not data:
                    self._open.remove(descriptor)

    def await_log(self, text, after=""):
        self._listen_until(lambda: after in self.log and text in self.log[self.log.index(after) :])
        return self

    def next_result(self):
        self._listen_until(lambda: self.output.count("\n") > self._results_taken)
        self._results_taken += 1
        return json.loads(self.output.splitlines()[self._results_taken - 1])

    def finish(self, code=0):
        self._listen_until(lambda: not self._open)
        assert self.process.wait(PATIENCE) == code, self.log
        return self

    def failure(self, code=1):
        """Its one error message."""
        errors = [line for line in self.finish(code).log.splitlines() if "error: " in line]
        assert len(errors) == 1, self.log
        return errors[0]

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        os.close(self._log)


def await_status(start, condition):
    deadline = time.monotonic() + PATIENCE
    while True:
        status = json.loads(start("status", "--json", "--timeout", PATIENCE).finish().output)
        consumers = {each["name"]: each for each in status["consumers"]}
        if condition(consumers):
            return status, consumers
        assert time.monotonic() < deadline, status
        time.sleep(0.05)


def weights(seed, size=1000):
    generator = torch.Generator().manual_seed(seed)
    return {
        "embed": torch.randn(size, 8, generator=generator).bfloat16(),
        "bias": torch.randn(7, generator=generator),
        "table": torch.randint(1 << 40, (size,), generator=generator),
    }


def write_sharded(folder, seed=2, names=None):
    """One shard for each tensor, and then the index."""
    folder.mkdir(parents=True, exist_ok=True)
    names = names or [f"model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]
    weight_map = dict(zip(weights(seed), names, strict=True))
    for name, tensor in weights(seed).items():
        save_file({name: tensor}, folder / weight_map[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def load_folder(folder):
    shards = [load_file(path) for path in sorted(Path(folder).glob("*.safetensors"))]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def assert_holds(path, expected):
    found = load_file(path)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bytes_of(found[name]), bytes_of(tensor)), name


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)


def small_language_model(seed):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(seed)
    config = Qwen3Config(
        vocab_size=4000,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
    )
    return Qwen3ForCausalLM(config).bfloat16()
