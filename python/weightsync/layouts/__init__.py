"""Says how an engine's fused and split tensors are made of the trainer's.

layout = layouts.from_config(config, rank, world_size)
targets = layout.bind(model)
update.apply(targets)

For an engine that has a `load_weights`, `layouts.Recorder(model).apply(update)` needs no layout.
"""

import typing as _typing

from weightsync.layouts._layout import Layout, Targets
from weightsync.layouts._parts import Part, fuse, source, stack
from weightsync.layouts._recipes import from_config

if _typing.TYPE_CHECKING:
    from weightsync._recorder.recorder import Recorder as Recorder

__all__ = ["Layout", "Part", "Targets", "from_config", "fuse", "source", "stack"]

for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> _typing.Any:
    """`Recorder` needs PyTorch, which the rest does not."""
    if name != "Recorder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from weightsync._recorder.recorder import Recorder

    return Recorder
