"""SGLang's own models and our worker in this process, with no server around them."""

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import get_model
from sglang.srt.server_args import ServerArgs

import weightsync
from weightsync.integrations.sglang._worker import Worker

CPU = torch.device("cpu")


def load(folder, load_format="auto", dtype="float32"):
    arguments = ServerArgs(
        model_path=str(folder),
        device="cpu",
        dtype=dtype,
        load_format=load_format,
        # No forward pass runs, and more architectures allow this one.
        attention_backend="triton",
        skip_tokenizer_init=True,
        disable_radix_cache=True,
    )
    parallel_state.destroy_model_parallel()
    runtime_context.reset_context()
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    if not torch.distributed.is_initialized():
        store = f"file://{tempfile.mkdtemp()}/store"
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        # Each load collects garbage, which would look through all that was imported.
        gc.freeze()
    runtime_context.get_parallel().override_permanently(world_group=parallel_state._WORLD)
    parallel_state.initialize_model_parallel(backend="gloo")
    initialize_dp_attention(arguments)
    initialize_moe_config()
    # Models would otherwise share these.
    factory._ROPE_DICT.clear()
    return get_model(
        model_config=ModelConfig.from_server_args(arguments),
        load_config=LoadConfig(load_format=load_format),
        device_config=DeviceConfig("cpu"),
    )


@contextmanager
def connected(model, endpoint, ignore=(), **settings):
    """Gives a function that publishes to the model."""
    worker = Worker()
    options = {"unpack_experts": False, "ignore": ignore}
    worker.run(model, CPU, "connect", settings={"endpoint": endpoint, "name": "e"}, options=options)

    def sync(weights, version=1, **options):
        with ThreadPoolExecutor(1) as thread:
            sent = thread.submit(producer.publish, weights, version=version, **options)
            worker.run(model, CPU, "transfer", version=version, seconds=600)
            return sent.result().committed[0]

    with weightsync.Producer(endpoint, accept_timeout=60, **settings) as producer:
        yield sync
