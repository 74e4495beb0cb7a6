"""Builds Megatron's model for a config of transformers, and runs it."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from without_cuda import LatentAttentionCore


def _attention_options(config):
    if config.model_type != "deepseek_v3":
        return {
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": config.head_dim,
            "qk_layernorm": config.model_type.startswith("qwen3"),
            "add_qkv_bias": config.model_type.startswith("qwen2"),
        }
    return {
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "qk_layernorm": True,
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
    }


def _expert_options(config):
    if not hasattr(config, "moe_intermediate_size"):
        return {}
    layers = range(config.num_hidden_layers)
    options = {
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",
    }
    if config.model_type == "deepseek_v3":
        return options | {
            "num_moe_experts": config.n_routed_experts,
            "moe_layer_freq": [int(layer >= config.first_k_dense_replace) for layer in layers],
            "moe_shared_expert_intermediate_size": config.moe_intermediate_size,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": config.n_group,
            "moe_router_group_topk": config.topk_group,
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
        }
    if config.mlp_only_layers:
        options["moe_layer_freq"] = [int(layer not in config.mlp_only_layers) for layer in layers]
    if config.model_type == "qwen2_moe":
        options["moe_shared_expert_intermediate_size"] = config.shared_expert_intermediate_size
        options["moe_shared_expert_gate"] = True
    pre_softmax = not config.norm_topk_prob
    return options | {"num_moe_experts": config.num_experts, "moe_router_pre_softmax": pre_softmax}


def _options(config, changes):
    kind = MLATransformerConfig if config.model_type == "deepseek_v3" else TransformerConfig
    options = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": getattr(config, "mlp_bias", False),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "transformer_impl": "local",
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
    }
    return kind(**options | _attention_options(config) | _expert_options(config) | changes)


def _chunk(config, options, stage, padding, key_map, positions):
    spec = get_gpt_decoder_block_spec(options, False, vp_stage=stage)
    for layer in spec.layer_specs:
        if options.multi_latent_attention:
            layer.submodules.self_attention.submodules.core_attention = LatentAttentionCore
        if key_map is not None:
            layer.submodules.sharded_state_dict_keys_map = key_map
    predicts = options.mtp_num_layers
    place = {"ignore_virtual": False, "vp_stage": stage}
    model = GPTModel(
        options,
        spec,
        vocab_size=-(-config.vocab_size // padding) * padding,
        max_sequence_length=256,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        parallel_output=False,
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        mtp_block_spec=get_gpt_mtp_block_spec(options, spec, False, stage) if predicts else None,
        vp_stage=stage,
        **{"position_embedding_type": "rope", "rotary_base": config.rope_parameters["rope_theta"]}
        | positions,
    )
    return model.cuda().eval()


def build(config, tp=1, pp=1, vpp=None, ep=1, etp=None, padding=64, key_map=None, **changes):
    """Gives this rank's chunks. `key_map` replaces the renaming in each layer's spec.

    `positions` has GPTModel's own arguments, and the other changes are to its TransformerConfig.
    """
    positions = changes.pop("positions", {})
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**sizes)
        if torch.cuda.is_available():
            model_parallel_cuda_manual_seed(0)
    # Megatron reads YaRN's options from attributes that its class does not declare.
    yarn = {key: changes.pop(key) for key in list(changes) if key.startswith("yarn_")}
    options = _options(config, sizes | changes)
    vars(options).update(yarn)
    return [
        _chunk(config, options, each, padding, key_map, positions)
        for each in (range(vpp) if vpp else [None])
    ]


BFLOAT16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}


def wrap(chunk, **options):
    """As Megatron's own training does."""
    inner = Float16Module(chunk.config, chunk) if chunk.config.bf16 else chunk
    options = DistributedDataParallelConfig(use_distributed_optimizer=True, **options)
    return DistributedDataParallel(chunk.config, options, inner)


def forward(chunk, tokens):
    inputs = torch.tensor([tokens], device="cuda")
    positions = torch.arange(len(tokens), device="cuda")[None]
    hidden = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool, device="cuda").triu(1)
    return chunk(inputs, positions, hidden)


@torch.no_grad()
def logits_of_megatron(chunks, config, tokens):
    """Every rank takes part, and gets them."""
    group = parallel_state.get_pipeline_model_parallel_group()
    output = [None]
    for chunk in chunks:
        for rank in dist.get_process_group_ranks(group):
            if rank == dist.get_rank():
                chunk.set_input_tensor(output[0])
                output = [forward(chunk, tokens)]
            dist.broadcast_object_list(output, rank, group)
    return output[0][0, :, : config.vocab_size]
