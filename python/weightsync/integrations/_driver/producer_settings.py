"""The settings of a driver's producer, and those that it gives to the engines' workers."""

from __future__ import annotations

import hashlib
import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightsync._errors import InvalidError, SettingsError
from weightsync._handle import Path, _texts_of, settings_in_effect
from weightsync.integrations._driver.deadlines import Deadlines

# Engines may wait for rank 0 paused. The other ranks wait for it to connect and pause them.
_ACCEPT_TIMEOUT_OF_RANK_0 = "60s"
_ACCEPT_TIMEOUT_OF_OTHERS = "10min"
_PLACE_KEYS = ("name", "replica", "rank", "world_size")
_ENGINES_KEYS = ("pause_mode", "ignore", "spare", "headers", "relay")
_WORKERS_KEYS = ("apply", "cast", "spare_device", "stripes", "verify")


class DriverSettings(NamedTuple):
    producer: dict[str, Any]
    workers: dict[str, str]
    is_rank_0: bool
    is_staged: bool

    def check_deadlines(self, deadlines: Deadlines) -> None:
        if not isinstance(deadlines, Deadlines):
            raise InvalidError(f"deadlines must be a Deadlines, not {deadlines!r}")
        if self.is_staged and None in (deadlines.check, deadlines.transfer):
            raise InvalidError(
                "with apply = atomic the workers agree on a version in the check, and switch to it "
                "in the transfer; give both of those steps a deadline"
            )


def refuse_count(options: Mapping[str, object]) -> None:
    if "consumers" in options:
        raise InvalidError("a driver counts the engines' workers itself; set required instead")


def _checked_for_workers(settings: Mapping[str, str]) -> dict[str, str]:
    """Gives all that are in effect. A bad one would otherwise show only when an engine connects."""
    for key in _PLACE_KEYS:
        if key in settings:
            raise SettingsError(f"each worker gets its own {key}; leave it out of engine_settings")
    # The file lies on the engines' hosts.
    given = {key: text for key, text in settings.items() if key != "config"}
    return settings_in_effect("consumer", None, given)


def _private_endpoint(is_alone: bool) -> str:
    """A name that all ranks of this trainer arrive at, and no other job does."""
    job = uuid.uuid4().hex
    distributed = sys.modules.get("torch.distributed")
    if is_alone:
        pass
    elif distributed and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
        job = store.compare_set("weightsync/job", "", job).decode()
    elif "MASTER_PORT" in os.environ:
        job = f"{os.getenv('MASTER_ADDR')}:{os.environ['MASTER_PORT']}"
    else:
        raise SettingsError(
            "the trainer's ranks have no way to agree on a private endpoint; give all of them the "
            "same endpoint, or initialise torch.distributed first"
        )
    return f"driver-{hashlib.sha256(job.encode()).hexdigest()[:16]}"


def choose(
    config: Path | None,
    settings: Mapping[str, object],
    for_workers: Mapping[str, object] | None,
    tells_endpoint: bool,
) -> DriverSettings:
    """`tells_endpoint` is false if the workers connect by themselves."""
    if not isinstance(for_workers, Mapping | None):
        raise InvalidError(f"engine_settings must be a mapping, not a {type(for_workers).__name__}")
    refuse_count(settings)
    for key in _ENGINES_KEYS:
        if key in settings:
            raise SettingsError(f"{key} is an option of each engine, as in Vllm(url, {key}=...)")
    given = _texts_of(settings)
    # A producer would accept them, and the workers would never hear of them.
    for key in _WORKERS_KEYS:
        if key in given:
            raise SettingsError(f"only the workers read {key}; put it in engine_settings")
    found = settings_in_effect("producer", config, given)
    is_rank_0 = found["rank"] in ("0", "auto")
    # It follows `timeout` unless an argument, a variable or the file sets it, so those still win.
    otherwise = {"timeout": _ACCEPT_TIMEOUT_OF_RANK_0 if is_rank_0 else _ACCEPT_TIMEOUT_OF_OTHERS}
    patience = settings_in_effect("producer", config, given | otherwise)["accept_timeout"]
    workers = {"apply": "in-place", "accept_timeout": patience, **_texts_of(for_workers or {})}
    is_staged = _checked_for_workers(workers)["apply"] == "atomic"
    if "endpoint" not in given | workers and found["endpoint"] == "default" and tells_endpoint:
        given["endpoint"] = _private_endpoint(found["world_size"] in ("1", "auto"))
    return DriverSettings(
        given | {"accept_timeout": patience, "consumers": "1"}, workers, is_rank_0, is_staged
    )
