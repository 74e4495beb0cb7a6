"""Every text architecture that SGLang builds on a CPU from a small checkpoint of transformers."""

import pytest
from in_process import connected, load
from sglang.srt.models.registry import ModelRegistry

import weightsync
from tiny_checkpoints import MODEL_TYPES, assert_follows_checkpoint, tensors_of, write_checkpoint

ARCHITECTURES = sorted(ModelRegistry.models.keys() & MODEL_TYPES.keys())
# A cold load of these passes over some of the checkpoint, or some of the model, without a word.
MISREAD = {
    "FalconH1ForCausalLM": "lacks model.layers.0.self_attn.q_norm.weight",
    "Llama4ForCausalLM": "does not use is model.layers.0.feed_forward.experts.gate_up_proj",
    "NemotronHForCausalLM": "reads only a part of backbone.layers.0.mixer.in_proj.weight",
}
built = set()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_update_equals_a_cold_load_and_a_gap_is_refused(
    architecture, tmp_path, endpoint, record_property
):
    try:
        tensors = write_checkpoint(architecture, tmp_path)
        cold = load(tmp_path)
        expected = tensors_of(cold)
        # Some models delete parameters after their first load.
        cold.load_weights(iter(tensors.items()))
    except Exception as error:
        pytest.skip(f"it does not build or reload: {type(error).__name__}: {error}"[:150])
    built.add(architecture)
    model = load(tmp_path, "dummy")
    with connected(model, endpoint) as sync:
        if architecture in MISREAD:
            with pytest.raises(weightsync.MismatchError, match=MISREAD[architecture]):
                sync(tensors)
            return
        outcome = assert_follows_checkpoint(model, sync, tensors, expected, seed=architecture)
    record_property("loader", outcome)


def test_enough_architectures_were_built():
    assert len(built) >= 20
