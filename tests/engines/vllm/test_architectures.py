"""Every text architecture that vLLM builds on a CPU from a small checkpoint of transformers."""

import pytest
from in_process import connected, load
from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

import weightsync
from tiny_checkpoints import MODEL_TYPES, assert_follows_checkpoint, tensors_of, write_checkpoint

ARCHITECTURES = sorted(_TEXT_GENERATION_MODELS.keys() & MODEL_TYPES.keys())
built = set()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_update_equals_a_cold_load_and_a_gap_is_refused(
    architecture, tmp_path, endpoint, monkeypatch, record_property
):
    try:
        tensors = write_checkpoint(architecture, tmp_path)
        expected = tensors_of(load(tmp_path)[0])
    except Exception as error:
        pytest.skip(f"it does not build: {type(error).__name__}: {error}"[:150])
    built.add(architecture)
    for mode in ("auto", "layerwise"):
        monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
        model, config = load(tmp_path, load_format="dummy")
        with connected(model, config, endpoint) as (sync, _):
            # Its loader writes to its experts directly.
            if (architecture, mode) == ("GptOssForCausalLM", "layerwise"):
                with pytest.raises(weightsync.MismatchError, match=r"would lose .*w13_weight"):
                    sync(tensors)
                continue
            seed = architecture + mode
            record_property(mode, assert_follows_checkpoint(model, sync, tensors, expected, seed))


def test_enough_architectures_were_built():
    assert len(built) >= 20
