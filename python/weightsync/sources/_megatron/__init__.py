"""The source of a model of Megatron Core. It imports neither Megatron nor PyTorch."""

from weightsync.sources._megatron.source import megatron
from weightsync.sources._megatron.wrappers import is_megatron

__all__ = ["is_megatron", "megatron"]
