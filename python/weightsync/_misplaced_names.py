"""Says where a name is, to whoever imports it from another of the package's modules."""

from typing import NoReturn

_MODULES = {
    "Consumer": "weightsync",
    "Producer": "weightsync",
    "Deadlines": "weightsync.integrations",
    "Driver": "weightsync.integrations",
    "Engine": "weightsync.integrations",
    "EngineError": "weightsync.integrations",
    "Sglang": "weightsync.integrations.sglang",
    "Vllm": "weightsync.integrations.vllm",
    "attach": "weightsync.integrations.trl",
}


def refuse(module: str, name: str) -> NoReturn:
    """For a module's `__getattr__`. An import would drop the message of an `AttributeError`."""
    if name in _MODULES:
        raise ImportError(f"{name} is not in {module}; write `from {_MODULES[name]} import {name}`")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
