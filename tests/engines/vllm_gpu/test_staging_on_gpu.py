"""Servers that stage each version, on the host or on the GPU, while they go on answering."""

import pytest
import torch
from servers import START_SECONDS
from setups import COLD_SEED, OTHER_SEED, SETUPS
from state import assert_holds, assert_holds_nothing_of

from weightsync.integrations import Driver
from weightsync.integrations.vllm import Vllm

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3 * START_SECONDS)]


def driver_of(server, spare_device, **settings):
    workers = {"apply": "atomic", "spare_device": spare_device}
    return Driver([Vllm(server.url, pause_mode="keep")], engine_settings=workers, **settings)


@pytest.mark.parametrize("spare_device", ["auto", "cuda"])
@pytest.mark.parametrize("name", ["dense"])
def test_a_staged_update_equals_a_cold_load(server, cold, name, spare_device):
    with driver_of(server, spare_device) as driver:
        for version, seed in enumerate([OTHER_SEED, COLD_SEED, OTHER_SEED, COLD_SEED], 1):
            weights = SETUPS[name].weights(seed)
            if version <= 2:
                report = driver.update(weights, version=version)
            else:
                pending = driver.update(weights, version=version, wait=False)
                torch._foreach_zero_(list(weights.values()))
                report = pending.wait()
            (assert_holds if seed == COLD_SEED else assert_holds_nothing_of)(server, cold)
            assert server.get("/weight_info")["weight_version"] == str(version)
            assert (len(report.transfer.staged), report.updated[0].loader_tensors) == (1, 0)


@pytest.mark.parametrize("spare_device", ["auto", "cuda"])
@pytest.mark.parametrize("name", ["dense"])
def test_the_old_version_is_served_while_the_next_is_staged(server, cold, name, spare_device):
    weights = SETUPS[name].weights(OTHER_SEED)

    def tensors():
        for key, tensor in weights.items():
            if key == "lm_head.weight":
                server.post("/reset_prefix_cache")
                assert_holds(server, cold)
            yield key, tensor

    with driver_of(server, spare_device, chunk_size="256KiB") as driver:
        driver.update(SETUPS[name].weights(COLD_SEED), version=1)
        driver.update(tensors(), version=2, tensors=weights)
    assert_holds_nothing_of(server, cold)
