"""Moves a model's weights from a trainer to its inference workers."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _find_spec("weightsync._native") is None:
    raise ImportError(
        f"{__path__[0]} has weightsync's sources, but not its compiled extension; run "
        "`pip install .` in the repository, and keep its folder `python` out of Python's path"
    )

from weightsync import _native, layouts
from weightsync._consumer.consumer import Consumer
from weightsync._consumer.update import TensorInfo, Update
from weightsync._errors import (
    AbortedError,
    AuthError,
    CancelledError,
    CorruptError,
    DeviceError,
    Error,
    InUseError,
    InvalidError,
    MismatchError,
    OutOfMemoryError,
    PeerError,
    PendingError,
    ProtocolError,
    ResourceError,
    SettingsError,
    SupersededError,
    TimeoutError,
    TransportError,
    UnsupportedError,
)
from weightsync._group import Group, SharedBuffer
from weightsync._misplaced_names import refuse as _refuse
from weightsync._producer.delivery import Delivery
from weightsync._producer.producer import Producer
from weightsync._relay import Relay
from weightsync._report import ConsumerReport, Report
from weightsync._status import ConsumerStatus
from weightsync._tensors.shards import Shard

__version__: str = _native.VERSION

__all__ = [
    "AbortedError",
    "AuthError",
    "CancelledError",
    "Consumer",
    "ConsumerReport",
    "ConsumerStatus",
    "CorruptError",
    "Delivery",
    "DeviceError",
    "Error",
    "Group",
    "InUseError",
    "InvalidError",
    "MismatchError",
    "OutOfMemoryError",
    "PeerError",
    "PendingError",
    "Producer",
    "ProtocolError",
    "Relay",
    "Report",
    "ResourceError",
    "SettingsError",
    "Shard",
    "SharedBuffer",
    "SupersededError",
    "TensorInfo",
    "TimeoutError",
    "TransportError",
    "UnsupportedError",
    "Update",
    "layouts",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    if _name != "layouts":
        globals()[_name].__module__ = __name__

# A type checker would take any name to exist.
if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _refuse(__name__, name)
