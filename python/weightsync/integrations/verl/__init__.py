"""verl's backend "weightsync", which importing this package registers.

A job syncs in one of two ways. In a direct sync, each rank of the trainer publishes its shards to
vLLM's own workers (`_manager`, `_trainer`, `_replica`). Where that cannot be done, rank 0 sends
what verl has gathered to verl's rollout workers, which pass it on (`_checkpoint_engine`).
"""

from verl.checkpoint_engine.base import CheckpointEngineRegistry

from weightsync.integrations.verl._checkpoint_engine import WeightsyncCheckpointEngine
from weightsync.integrations.verl._settings import BACKEND

# verl finds the engine in its registry.
__all__: list[str] = []

CheckpointEngineRegistry.register(BACKEND)(WeightsyncCheckpointEngine)
