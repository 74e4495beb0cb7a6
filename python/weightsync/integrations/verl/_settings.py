"""What a job gives in `checkpoint_engine.engine_kwargs.weightsync`."""

from __future__ import annotations

import importlib.util
import uuid
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import ray

from weightsync._errors import SettingsError
from weightsync._handle import settings_in_effect
from weightsync.integrations._driver.deadlines import Deadlines
from weightsync.integrations._models import checked_patterns

BACKEND = "weightsync"
VERL_RELEASE = "0.9.1"
ANY_HOST = "tcp://*:"

_LAYOUT_KEYS = ("consumers", "name", "rank", "replica", "world_size")
_PATTERN_KEYS = ("ignore", "spare")
_DIRECT_KEYS = (*_PATTERN_KEYS, "deadlines")
_METRICS_KEY = "metrics_address"
_OWN_KEYS = (*_DIRECT_KEYS, _METRICS_KEY)
_SNAPSHOT_KEYS = ("snapshots", "snapshot_device")
_WORKERS_KEYS = ("apply", "cast", "spare_device", "stripes", "verify")


def _checked_deadlines(given: object) -> Deadlines:
    steps = [field.name for field in fields(Deadlines)]
    if not (isinstance(given, Mapping) and given.keys() <= set(steps)):
        raise SettingsError(f"deadlines maps any of {', '.join(steps)} to seconds, not {given!r}")
    deadlines = Deadlines(**given)
    if off := [step for step in given if given[step] is None]:
        raise SettingsError(f"a sync in verl needs the step {off[0]}; give its deadline in seconds")
    return deadlines


def _checked_address(given: object) -> tuple[str, int] | None:
    if given is None:
        return None
    host, _, port = str(given).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise SettingsError(f'{_METRICS_KEY} is HOST:PORT, such as "0.0.0.0:9400", not {given!r}')
    if importlib.util.find_spec("prometheus_client") is None:
        raise SettingsError(f"for {_METRICS_KEY}, pip install prometheus-client")
    return host.strip("[]"), int(port)


class Settings:
    """Making one checks every key and value."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        for key in _LAYOUT_KEYS:
            if key in given:
                raise SettingsError(f"{key} comes from verl's worker groups; leave it out")
        self._keys = list(given)
        self.patterns = {key: checked_patterns(key, given.get(key, ())) for key in _PATTERN_KEYS}
        """For `Vllm`."""
        self.deadlines = _checked_deadlines(given.get("deadlines", {}))
        self.metrics_address = _checked_address(given.get(_METRICS_KEY))
        self.shared = {key: given[key] for key in given if key not in (*_OWN_KEYS, "endpoint")}
        """For the producer and the consumers alike."""
        arguments = {key: given[key] for key in given if key not in (*_OWN_KEYS, "config")}
        self._endpoint = settings_in_effect("producer", given.get("config"), arguments)["endpoint"]
        apply = settings_in_effect("consumer", given.get("config"), arguments)["apply"]
        self.is_atomic = apply == "atomic"

    def endpoint_to_bind(self) -> str:
        endpoint = self._endpoint
        if endpoint == "default":
            if sum(node["Alive"] for node in ray.nodes()) == 1:
                return f"verl-{uuid.uuid4().hex[:12]}"
            endpoint = f"{ANY_HOST}0"
        if not endpoint.startswith(ANY_HOST):
            return endpoint
        # Ray chooses the trainer's node, so a user cannot know its address.
        host = ray.util.get_node_ip_address()
        return endpoint.replace("*", f"[{host}]" if ":" in host else host, 1)

    def for_driver(self) -> dict[str, Any]:
        producer = {key: value for key, value in self.shared.items() if key not in _WORKERS_KEYS}
        workers = dict(self.shared)
        # Each of verl's processes sees one GPU as cuda:0, while vLLM's workers see several.
        if str(workers.get("device")).startswith("cuda"):
            del workers["device"]
        return {**producer, "engine_settings": workers}

    def unused(self, is_direct: bool) -> list[str]:
        """The keys that were given, and have no effect on that kind of sync."""
        idle = _SNAPSHOT_KEYS if is_direct else (*_SNAPSHOT_KEYS, *_DIRECT_KEYS)
        return [key for key in self._keys if key in idle]
