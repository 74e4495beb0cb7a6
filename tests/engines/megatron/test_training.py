"""A source that is kept must follow whatever Megatron does to its parameters."""

import weakref

import pytest
import torch
import torch.distributed as dist
from checkpoints import random_checkpoint, small_config
from loading import load
from megatron_models import BFLOAT16, build, logits_of_megatron, wrap
from ranks import assert_equal, linked, on_ranks
from training import PROMPTS, Trainer

from weightsync import InvalidError, UnsupportedError, sources

CONFIG = small_config("qwen3_moe", num_hidden_layers=2)
FIRST, SECOND = random_checkpoint(CONFIG, 1), random_checkpoint(CONFIG, 2)


def in_bfloat16(weights):
    return {name: each.bfloat16() for name, each in weights.items()}


def assert_holds(model, weights):
    """Loading them changes nothing."""
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    load([model], weights)
    # Training changes the vocabulary's padding too.
    for name, each in model.named_parameters():
        assert torch.equal(each[: CONFIG.vocab_size], before[name][: CONFIG.vocab_size]), name


@pytest.mark.parametrize(
    ("overlaps", "is_unwrapped"), [(False, False), (True, False), (True, True)]
)
def test_every_ranks_part_of_a_step_is_sent(overlaps, is_unwrapped):
    def job():
        trainer = Trainer(CONFIG, FIRST, overlaps)
        source = sources.megatron(trainer.inner if is_unwrapped else trainer.model, CONFIG)
        with linked() as link:
            link.producer.register(source)
            sent = [link.send(None)]
            for _ in range(2):
                trainer.backward(PROMPTS[dist.get_rank() + 1])
                trainer.step()
                sent.append(link.send(None))
        assert_equal(sent[0], in_bfloat16(FIRST))
        assert [n for n in FIRST if "attn" in n and torch.equal(sent[1][n], sent[2][n])] == []
        trainer.model.start_param_sync(force_sync=True)
        assert_holds(trainer.inner, sent[2])

    on_ranks(2, job)


def test_an_update_between_backward_and_step_leaves_training_as_it_was():
    def job():
        outcomes = []
        with linked() as link:
            for publishes in (False, True):
                trainer = Trainer(CONFIG, FIRST, overlaps=True)
                trainer.backward(PROMPTS[dist.get_rank() + 1])
                if publishes:
                    link.assert_sends(sources.megatron(trainer.model, CONFIG), in_bfloat16(FIRST))
                trainer.step()
                outcomes.append(trainer.log_probabilities(PROMPTS[0]))
        assert torch.equal(*outcomes)

    on_ranks(2, job)


def test_a_gather_that_is_under_way_is_awaited_and_never_looked_past():
    def job():
        trainer = Trainer(CONFIG, FIRST, overlaps=True)
        source = sources.megatron(trainer.model, CONFIG)
        trainer.backward(PROMPTS[dist.get_rank() + 1])
        trainer.step()
        if dist.get_rank() == 0:
            assert set(source) == set(FIRST)
            with pytest.raises(InvalidError, match="start_param_sync"):
                dict(source)
        trainer.model.start_param_sync()
        with linked() as link:
            sent = link.send(source)
            link.assert_sends(dict(source), sent)
        assert_holds(trainer.inner, sent)

    on_ranks(2, job)


def test_a_model_that_is_wrapped_later_is_followed_into_its_new_memory():
    def job():
        (model,) = load(build(CONFIG), FIRST)
        with linked() as link:
            link.producer.register(sources.megatron(model, CONFIG))
            link.assert_sends(None, FIRST)
            address = model.output_layer.weight.data_ptr()
            wrap(model)
            assert model.output_layer.weight.data_ptr() != address
            load([model], SECOND)
            link.assert_sends(None, SECOND)

    on_ranks(1, job)


def test_offloaded_buffers_are_refused_on_all_ranks_until_they_are_reloaded():
    def job():
        trainer = Trainer(CONFIG, FIRST, ep=2)
        buffers = [*trainer.model.buffers, *trainer.model.expert_parallel_buffers]
        with linked() as link:
            link.producer.register(sources.megatron(trainer.model, CONFIG))
            link.assert_sends(None, in_bfloat16(FIRST))
            for buffer in buffers if dist.get_rank() else ():
                buffer.param_data_cpu = torch.empty_like(buffer.param_data)
                buffer.offload_to_cpu()
            with pytest.raises(Exception, match="offloaded and its memory freed"):
                link.producer.publish(version=100)
            for buffer in buffers:
                buffer.reload_from_cpu()
            load([trainer.inner], SECOND)
            link.assert_sends(None, in_bfloat16(SECOND))

    on_ranks(2, job)


def test_parameters_that_leave_the_wrappers_buffers_are_followed():
    def job():
        (model,) = load(build(CONFIG), FIRST)
        source = sources.megatron(wrap(model), CONFIG)
        with linked() as link:
            link.assert_sends(source, FIRST)
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
            load([model], SECOND)
            link.assert_sends(source, SECOND)

    on_ranks(1, job)


def test_memory_that_the_model_has_left_is_freed_at_once():
    def job():
        (model,) = load(build(CONFIG), FIRST)
        source = sources.megatron(model, CONFIG)
        with linked() as link:
            link.assert_sends(source, FIRST)
            old = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
            assert all(each() is not None for each in old)
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
            assert all(each() is None for each in old)
            load([model], SECOND)
            link.assert_sends(source, SECOND)

    on_ranks(1, job)


def test_replaced_parameters_and_added_modules_are_noticed():
    def job():
        (model,) = load(build(CONFIG), FIRST)
        source = sources.megatron(model, CONFIG)
        with linked() as link:
            link.assert_sends(source, FIRST)
            (other,) = load(build(CONFIG), SECOND)
            model.load_state_dict(other.state_dict(), assign=True)
            link.assert_sends(source, SECOND)
            model.decoder.layers[1].self_attention.adapter = torch.nn.Linear(2, 2, bias=False)
            with pytest.raises(UnsupportedError, match=r"layers\.1\.self_attention\.adapter\."):
                link.producer.publish(source, version=100)

    on_ranks(1, job)


def test_a_routers_bias_is_sent_in_float32_as_it_changes():
    config = small_config("deepseek_v3", num_hidden_layers=2)
    weights = in_bfloat16(random_checkpoint(config, 1))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"

    def job():
        (model,) = load(build(config, **BFLOAT16), weights)
        source = sources.megatron(wrap(model), config)
        with linked() as link:
            # Float16Module rounds it, and the first forward pass gives it new memory in float32.
            assert torch.equal(link.send(source)[name].bfloat16(), weights[name])
            logits_of_megatron([model], config, PROMPTS[0])
            model.decoder.layers[1].mlp.router.expert_bias += 1e-6
            link.assert_sends(source, weights | {name: weights[name].float() + 1e-6})

    on_ranks(1, job)
