"""Run by torchrun: trains a pretrained model with FSDP2, and publishes it before and after a step.

Only afterwards does it gather the weights, which it saves with its logits for the test to compare.
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightsync


def main(model_name, endpoint, consumers, output):
    dist.init_process_group("gloo")
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    text = "The quick brown fox jumps over the lazy dog."
    tokens = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt")["input_ids"]

    with weightsync.Producer(endpoint, consumers=consumers, timeout=60, **place) as producer:
        producer.register(model)
        reports = [producer.publish(version=1)]

        output_before = model(tokens, labels=tokens, use_cache=False)
        output_before.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        # This leaves gathered copies of the root's parameters in the module.
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits
        with CommDebugMode() as communication:
            reports.append(producer.publish(version=2))
        assert communication.get_total_counts() == 0

    state = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        saved = {
            "state": state,
            "tokens": tokens[0],
            "logits": [output_before.logits[0].detach(), logits[0]],
            "bytes": [{c.name: c.bytes for c in report.committed} for report in reports],
        }
        torch.save(saved, output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
