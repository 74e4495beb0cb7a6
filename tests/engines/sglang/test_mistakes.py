"""The mistakes that all engines share, and experts that transformers 5 holds packed."""

import pytest
from serving import PATIENCE, serving

from engine_faults import *  # noqa: F403
from engine_faults import assert_serves, mixture
from small_llama import greedy
from weightsync.integrations import EngineError

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(mixture(0).config, tmp_path_factory.mktemp("model")) as started:
        yield started


def experts_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}


def test_unpacked_experts_give_the_trainers_greedy_tokens(server):
    model = mixture(1)
    with server.drive(unpack_experts=True) as driver:
        driver.update(model.state_dict(), version=1)
        assert_serves(server, model, 1)
        before = greedy(model)
        model.load_state_dict(experts_of(mixture(2)), strict=False)
        driver.update(experts_of(model), version=2, partial=True)
    assert greedy(model) != before
    assert_serves(server, model, 2)


def test_packed_experts_that_the_loader_passes_over_are_refused_but_a_model_is_taken(server):
    model = mixture(3)
    with server.drive() as driver:
        driver.update(model, version=1)
        with pytest.raises(EngineError, match="set unpack_experts=True"):
            driver.update(mixture(4).state_dict(), version=2)
    assert_serves(server, model, 1)
