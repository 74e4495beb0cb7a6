"""vLLM's own models and our backend in this process, with no server around them."""

import gc
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model

import weightsync


def load(folder, dtype="float32", **arguments):
    """Gives the model and vLLM's configuration."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    # vLLM would otherwise start a process to look at the class.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    config = EngineArgs(
        str(folder),
        dtype=dtype,
        max_model_len=64,
        enforce_eager=True,
        skip_tokenizer_init=True,
        compilation_config={"custom_ops": ["none"]},
        weight_transfer_config={"backend": "weightsync"},
        **arguments,
    ).create_engine_config()
    # Models would otherwise share these.
    rotary_embedding._ROPE_DICT.clear()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = f"file://{tempfile.mkdtemp()}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            # Each load collects garbage twice, which would look through all that was imported.
            gc.freeze()
        # Only a mixture of experts gets a group for them.
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel()
        return get_model(vllm_config=config), config


@contextmanager
def connected(model, config, endpoint, ignore=(), **settings):
    """Gives a function that publishes to the model's backend, and the backend."""
    backend = WeightTransferEngineFactory.create_engine(
        config.weight_transfer_config, config, torch.device("cpu"), model
    )
    backend.init_transfer_engine(backend.parse_init_info({"endpoint": endpoint, "ignore": ignore}))

    def sync(weights, version=1, expected=None, **options):
        with ThreadPoolExecutor(1) as thread:
            sent = thread.submit(producer.publish, weights, version=version, **options)
            backend.receive_weights(backend.parse_update_info({"version": expected}))
            return sent.result().committed[0]

    try:
        with weightsync.Producer(endpoint, accept_timeout=60, **settings) as producer:
            yield sync, backend
    finally:
        backend.shutdown()
