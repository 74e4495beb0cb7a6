"""vLLM's CPU worker, with what RL needs beyond greedy decoding."""

import torch
from eager_kernels import replace_kernels
from vllm import _cpu_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


def sample(logits, *_):
    """At a temperature of 1. All workers of a replica have the same seed."""
    return (logits.float() - torch.empty(logits.shape).exponential_().log()).argmax(-1)


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        # Under Ray a worker is spawned, so it inherits nothing from the server.
        replace_kernels()
        ops.gumbel_sample_cpu = sample
        super().__init__(*args, **kwargs)

    def sleep(self, level=1):
        """On a GPU, level 2 discards the weights, so a sync has to write every one again."""
        if level == 2:
            for parameter in self.model_runner.model.parameters():
                parameter.data.fill_(torch.nan)
