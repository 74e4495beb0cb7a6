"""Every text architecture that SGLang builds on a CPU from a small checkpoint of transformers."""

import pytest
from in_process import connected, load
from sglang.srt.models.registry import ModelRegistry

from tiny_checkpoints import MODEL_TYPES, assert_follows_checkpoint, tensors_of, write_checkpoint

ARCHITECTURES = sorted(ModelRegistry.models.keys() & MODEL_TYPES.keys())
built = set()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_update_equals_a_cold_load_and_a_gap_is_refused(
    architecture, tmp_path, endpoint, record_property
):
    try:
        tensors = write_checkpoint(architecture, tmp_path)
        expected = tensors_of(load(tmp_path))
    except Exception as error:
        pytest.skip(f"it does not build: {type(error).__name__}: {error}"[:150])
    built.add(architecture)
    model = load(tmp_path, "dummy")
    with connected(model, endpoint) as sync:
        outcome = assert_follows_checkpoint(model, sync, tensors, expected, seed=architecture)
    record_property("loader", outcome)


def test_enough_architectures_were_built():
    assert len(built) >= 20
