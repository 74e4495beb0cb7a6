"""Adapters for inference engines and RL frameworks, and the driver that updates engines.

Each adapter is a module of its own, so that its engine is imported only where it is used.
"""

from typing import TYPE_CHECKING

from weightsync._misplaced_names import refuse as _refuse
from weightsync.integrations._driver.background import PendingUpdate
from weightsync.integrations._driver.deadlines import Deadline, Deadlines
from weightsync.integrations._driver.driver import Driver
from weightsync.integrations._driver.engine import Engine
from weightsync.integrations._driver.report import DriverReport, EngineError, EngineReport

__all__ = [
    "Deadline",
    "Deadlines",
    "Driver",
    "DriverReport",
    "Engine",
    "EngineError",
    "EngineReport",
    "PendingUpdate",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

# A type checker would take any name to exist.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _refuse(__name__, name)
