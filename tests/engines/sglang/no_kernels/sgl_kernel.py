"""SGLang imports these names, but PyPI has no CPU build of them. Its PyTorch paths run instead."""

import sys

import torch

# SGLang calls this when it releases memory, even on a CPU.
torch.cuda.synchronize = lambda *_: None


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


# Its LoRA layers pin host memory, which needs a GPU's driver.
if "--enable-lora" in sys.argv:
    torch.Tensor.pin_memory = lambda tensor: tensor
    for _name in ("tensor", "zeros", "empty"):
        setattr(torch, _name, _unpinned(getattr(torch, _name)))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return missing
