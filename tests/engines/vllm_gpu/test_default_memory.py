"""By default vLLM fills the GPU with its cache, and leaves less than one large tensor free."""

from dataclasses import replace

import pytest
from models import SHAPES
from qwen import write_config
from servers import GRAPHS, START_SECONDS, Server, dummy_start
from trainer import Trainer

from weightsync.integrations import Driver, EngineError
from weightsync.integrations.vllm import Vllm

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(2 * START_SECONDS)]


def test_a_full_gpu_takes_an_update_through_the_loader_by_replay_and_staged(tmp_path):
    trainer = Trainer(replace(SHAPES["dense"], layers=2))
    write_config(tmp_path, trainer.shape)
    server = Server(tmp_path, tmp_path / "server.log", [*dummy_start(), *GRAPHS])
    try:
        server.wait()
        with Driver([Vllm(server.url)]) as driver:
            for source in (dict, iter, iter, dict):
                version = trainer.step()
                driver.update(source(trainer.weights.items()), version=version)
                trainer.verify(server)
                assert len(server.generate([1, 2, 3])[0]) == 8
        staged, version = {"apply": "atomic"}, trainer.step()
        with (
            Driver([Vllm(server.url)], engine_settings=staged | {"spare_device": "cuda"}) as driver,
            pytest.raises(EngineError, match=r"at check.*lower --gpu-memory-utilization"),
        ):
            driver.update(trainer.weights, version=version)
        with Driver([Vllm(server.url)], engine_settings=staged) as driver:
            driver.update(trainer.weights, version=version)
        trainer.verify(server)
    finally:
        print(server.log_tail(30))
        server.stop()
