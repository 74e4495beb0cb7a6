"""FP8 quantisation as its page prints it."""

import re
from pathlib import Path

TEXT = (Path(__file__).resolve().parents[3] / "docs/internals/fp8.md").read_text()
PAGE = {}
exec(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)[1], PAGE)


def quantized(weights, is_fp8=lambda name: name != "norm"):
    """What a consumer receives, in order."""
    sent = {}
    for name, tensor in weights.items():
        if is_fp8(name):
            sent[name], sent[f"{name}_scale_inv"] = PAGE["quantize"](tensor)
        else:
            sent[name] = tensor.clone()
    return sent
