"""Turns a trainer's model into views and shards under its checkpoint's names.

producer.publish(sources.from_model(model), version=step)

A driver does this by itself for any model that it is given.
"""

from weightsync.sources._megatron import megatron
from weightsync.sources._model import from_model

__all__ = ["from_model", "megatron"]

for _name in __all__:
    globals()[_name].__module__ = __name__
