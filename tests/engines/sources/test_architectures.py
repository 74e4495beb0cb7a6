"""Every text architecture of transformers that builds from a small configuration."""

import copy

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from saved_models import SIZES, assembled, assert_equal, randomise, saved
from tiny_checkpoints import MODEL_TYPES, MOST_ELEMENTS, small_config
from weightsync import sources

CONVERTED = sorted(
    name
    for name, kind in MODEL_TYPES.items()
    if get_checkpoint_conversion_mapping(name) or get_checkpoint_conversion_mapping(kind)
)
VISION = {"hidden_size": 32, "intermediate_size": 20, "num_heads": 4, "depth": 1}
MULTIMODAL = {
    "llava": {
        "text_config": {"model_type": "llama", **SIZES},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 28, **SIZES},
    },
    "qwen2_5_vl": {"text_config": SIZES, "vision_config": VISION | {"out_hidden_size": 32}},
    "qwen3_vl_moe": {
        "text_config": SIZES | {"num_experts": 8, "moe_intermediate_size": 10},
        "vision_config": VISION | {"out_hidden_size": 32, "deepstack_visual_indexes": []},
    },
}
built = set()


def assert_gives_checkpoint(model):
    randomise(model.parameters(), 0)
    expected = saved(model)
    for name, child in list(model.named_children()):
        setattr(model, name, checkpoint_wrapper(child))
    source = sources.from_model(model)
    # A file has only one name of tensors that are tied.
    addresses = {name: value.data_ptr() for name, value in source.items() if torch.is_tensor(value)}
    tied = {addresses.get(name) for name in expected}
    pairs = ((n, v) for n, v in source.items() if n in expected or addresses.get(n, 0) not in tied)
    assert_equal(assembled(pairs), expected)


@pytest.mark.parametrize("architecture", CONVERTED)
def test_a_source_gives_what_save_pretrained_writes(architecture):
    try:
        config = small_config(architecture)
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if outline.num_parameters() > MOST_ELEMENTS:
            raise ValueError("its sizes have names that this does not know")
        model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:
        pytest.skip(f"it does not build: {type(error).__name__}: {error}"[:150])
    built.add(architecture)
    assert_gives_checkpoint(model)


def test_enough_architectures_were_built():
    assert len(built) >= 25


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_model_has_its_checkpoints_names(kind):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(MULTIMODAL[kind]))
    assert_gives_checkpoint(transformers.AutoModelForImageTextToText.from_config(config))
