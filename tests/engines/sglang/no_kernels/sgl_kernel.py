"""SGLang imports these names, but PyPI has no CPU build of them. Its PyTorch paths run instead."""

import torch

# SGLang calls this when it releases memory, even on a CPU.
torch.cuda.synchronize = lambda *_: None


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return missing
