"""What a producer, a consumer and a group share: settings, closing and cancelling."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Generic, Literal, NoReturn, TypeVar

from weightsync import _native
from weightsync._errors import InvalidError, SettingsError
from weightsync._tensors.streams import Streams

Path = str | os.PathLike[str]
Subclass = TypeVar("Subclass", bound="Handle[_native.Handle]")
Native_co = TypeVar("Native_co", bound=_native.Handle, covariant=True)

_PATTERN_KEYS = ("fp8", "keep_dtype")


def _text_of(key: str, value: object) -> str:
    """A setting's value as a file would hold it. The library judges it."""
    if key.lower().replace("-", "_") in _PATTERN_KEYS and not isinstance(value, str):
        patterns: list[Any] = list(value) if isinstance(value, Iterable) else [value]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise SettingsError(f"{key} must be names or shell patterns, not {value!r}")
        return ",".join(patterns)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple | set | Mapping):
        raise SettingsError(f"{key} takes one value, not {value!r}")
    if key == "endpoint" and not isinstance(value, str | int):
        raise SettingsError(
            "the first argument is the endpoint, such as 'my-run' or 'tcp://HOST:PORT', not a "
            f"{type(value).__name__}; weights go to publish or apply"
        )
    if key == "dtype":
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    return str(value)


def _path_of(config: Path | None) -> bytes | None:
    if config is None:
        return None
    if not isinstance(config, str | bytes | os.PathLike) or b"\0" in os.fsencode(config):
        raise SettingsError(f"config must be the path of a YAML or INI file, not {config!r}")
    return os.fsencode(config)


def _texts_of(settings: Mapping[str, object]) -> dict[str, str]:
    return {key: _text_of(key, value) for key, value in settings.items() if value is not None}


def settings_in_effect(
    role: Literal["producer", "consumer"], config: Path | None, given: Mapping[str, object]
) -> dict[str, str]:
    """What `Handle.setting` would give for every key, without opening a handle."""
    if role not in ("producer", "consumer"):
        raise InvalidError(f"role must be 'producer' or 'consumer', not {role!r}")
    return _native.settings_in_effect(role == "producer", _path_of(config), _texts_of(given))


def seconds_of(duration: str) -> float:
    """The text of a setting that is a duration, in seconds."""
    return _native.seconds_of(duration)


class Handle(Generic[Native_co]):
    """Owns one handle of the C library, and closes it at the latest when Python exits."""

    def __init__(
        self, kind: type[Native_co], config: Path | None, settings: Mapping[str, object]
    ) -> None:
        self._native = kind(_path_of(config), _texts_of(settings))
        self._streams = Streams(self._native)
        self._finalizer = weakref.finalize(self, self._native.close)

    def setting(self, key: str) -> str:
        """The value in effect for a setting, as text."""
        return self._native.setting(key)

    def cancel(self) -> None:
        """Makes the current or next wait raise `CancelledError`. Any thread may call it."""
        self._native.cancel()

    def close(self) -> None:
        """Frees everything. From another thread, it also cancels the call in progress."""
        self._native.close()
        self._finalizer.detach()

    def __enter__(self: Subclass) -> Subclass:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidError(
            f"a {type(self).__name__} cannot be copied or pickled; "
            "open one in the process that uses it"
        )
