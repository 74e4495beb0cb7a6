"""The `verl.plugins` entry point, which verl imports in each of its processes.

It gives verl subclasses of its own manager and vLLM replica. In a job with another backend they do
what verl's do.
"""

from __future__ import annotations

import verl
from verl import checkpoint_engine
from verl.workers.rollout.replica import RolloutReplicaRegistry

from weightsync.integrations.verl._manager import Manager
from weightsync.integrations.verl._settings import VERL_RELEASE


def _load_replica() -> type:
    """Only a job whose rollout is vLLM has it installed."""
    from weightsync.integrations.verl._replica import Replica

    return Replica


if verl.__version__ == VERL_RELEASE:
    RolloutReplicaRegistry.register("vllm", _load_replica)
    # verl has checkpoint_manager_class for this, but its default trainers never read that.
    checkpoint_engine.CheckpointEngineManager = Manager
    checkpoint_engine.base.CheckpointEngineManager = Manager
