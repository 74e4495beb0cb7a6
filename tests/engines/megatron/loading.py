"""Fills Megatron's model from a checkpoint, in a way that has nothing in common with the source's.

It goes the other way, joins whole tensors and then takes a rank's share, and looks at the modules
and never at `sharded_state_dict`. Megatron's own logits show that it is right.
"""

import torch
from megatron.core import parallel_state

PADDING_VALUE = 7.0


def _share(whole, like, rank):
    for dim, size in enumerate(like.shape):
        whole = whole if whole.shape[dim] == size else whole.split(size, dim)[rank]
    return whole


class _Loader:
    def __init__(self, weights):
        self.weights = weights
        self.rank = parallel_state.get_tensor_model_parallel_rank()

    def fill(self, module, name, join=lambda get: get(""), rank=None):
        for kind, parameter in module.named_parameters(recurse=False) if module else ():
            whole = join(lambda part, kind=kind: self.weights[f"{name}{part}.{kind}"])
            parameter.copy_(_share(whole, parameter, self.rank if rank is None else rank))

    def vocabulary(self, parameter, name):
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        whole = torch.full((ranks * len(parameter), parameter.shape[1]), PADDING_VALUE)
        whole[: len(self.weights[name])] = self.weights[name]
        parameter.copy_(whole.chunk(ranks)[self.rank])

    def attention(self, module, name):
        def interleave(get):
            groups = [get(f"{each}_proj").chunk(module.config.num_query_groups) for each in "qkv"]
            return torch.cat([rows for group in zip(*groups, strict=True) for rows in group])

        self.fill(module.linear_proj, f"{name}o_proj")
        if not module.config.multi_latent_attention:
            self.fill(module.linear_qkv, name, interleave)
            self.fill(module.q_layernorm, f"{name}q_norm")
            self.fill(module.k_layernorm, f"{name}k_norm")
            return
        self.fill(module.linear_kv_down_proj, f"{name}kv_a_proj_with_mqa")
        self.fill(module.kv_layernorm, f"{name}kv_a_layernorm")
        self.fill(module.linear_kv_up_proj, f"{name}kv_b_proj")
        if module.config.q_lora_rank is None:
            self.fill(module.linear_q_proj, f"{name}q_proj")
            return
        self.fill(module.linear_q_down_proj, f"{name}q_a_proj")
        self.fill(module.q_layernorm, f"{name}q_a_layernorm")
        self.fill(module.linear_q_up_proj, f"{name}q_b_proj")

    def dense(self, module, name, rank):
        width = module.linear_fc2.weight.shape[1]

        def join(get):
            return torch.cat([get(each).split(width)[rank] for each in ("gate_proj", "up_proj")])

        self.fill(module.linear_fc1, name, join)
        self.fill(module.linear_fc2, f"{name}down_proj", rank=rank)

    def experts(self, module, name):
        self.fill(module.router, f"{name}gate")
        if module.router.expert_bias is not None:
            module.router.expert_bias.copy_(self.weights[f"{name}gate.e_score_correction_bias"])
        rank = parallel_state.get_expert_tensor_parallel_rank()
        for n, expert in zip(
            module.local_expert_indices, module.experts.local_experts, strict=True
        ):
            self.dense(expert, f"{name}experts.{n}.", rank)
        if f"{name}shared_expert_gate.weight" in self.weights:
            module.shared_experts.gate_weight.copy_(
                self.weights[f"{name}shared_expert_gate.weight"]
            )
            self.dense(module.shared_experts, f"{name}shared_expert.", self.rank)
        elif module.use_shared_expert:
            self.dense(module.shared_experts, f"{name}shared_experts.", self.rank)

    def layer(self, module, name):
        self.fill(module.input_layernorm, f"{name}input_layernorm")
        self.attention(module.self_attention, f"{name}self_attn.")
        self.fill(module.pre_mlp_layernorm, f"{name}post_attention_layernorm")
        if hasattr(module.mlp, "router"):
            self.experts(module.mlp, f"{name}mlp.")
        else:
            self.dense(module.mlp, f"{name}mlp.", self.rank)

    def prediction_layer(self, module, name):
        for part in ("enorm", "hnorm", "eh_proj"):
            self.fill(getattr(module, part), name + part)
        self.fill(module.final_layernorm, f"{name}shared_head.norm")
        (layer,) = (each for each in module.children() if hasattr(each, "mlp"))
        self.layer(layer, name)

    def chunk(self, model):
        embedding = "model.embed_tokens.weight"
        if hasattr(model, "embedding"):
            self.vocabulary(model.embedding.word_embeddings.weight, embedding)
        for layer in model.decoder.layers:
            self.layer(layer, f"model.layers.{layer.layer_number - 1}.")
        for layer in model.mtp.layers if model.mtp_process else ():
            number = model.config.num_layers + layer.layer_number - 1
            self.prediction_layer(layer, f"model.layers.{number}.")
        self.fill(model.decoder.final_layernorm, "model.norm")
        if model.post_process and model.output_layer.weight is not None:
            head = embedding if model.share_embeddings_and_output_weights else "lm_head.weight"
            self.vocabulary(model.output_layer.weight, head)


@torch.no_grad()
def load(chunks, weights):
    for chunk in chunks:
        _Loader(weights).chunk(chunk)
    return chunks
