"""Turns a trainer's model into views and shards under its checkpoint's names.

producer.publish(sources.from_model(model), version=step)

A driver does this by itself for any model that it is given.
"""

from weightsync.sources._choose import from_model, lora_adapter
from weightsync.sources._megatron import megatron

__all__ = ["from_model", "lora_adapter", "megatron"]

for _name in __all__:
    globals()[_name].__module__ = __name__
