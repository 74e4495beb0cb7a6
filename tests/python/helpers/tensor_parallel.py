"""A tensor-parallel engine in plain PyTorch, which shares no code with weightsync.layouts."""

import torch
from torch.nn import functional


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def separate_experts(state):
    """A state dict of transformers 5 with the names of a checkpoint."""
    result = {}
    for name, tensor in state.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith("experts"):
            result[name] = tensor
            continue
        packed, _, scale = last.partition("_proj")
        kinds = packed.split("_")
        for expert, matrices in enumerate(tensor):
            for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                result[f"{prefix}.{expert}.{kind}_proj.weight{scale}"] = matrix
    return result


def cut(state, config, rank, size, experts=None):
    """One rank's tensors. With `experts`, a (rank, size), it has whole experts."""
    state = separate_experts(state)
    kv_heads = config.num_key_value_heads

    def mine(name, dim=0):
        return state[name].chunk(size, dim)[rank]

    def key_heads(name):
        if size <= kv_heads:
            return mine(name)
        return state[name].chunk(kv_heads)[rank * kv_heads // size]

    def stacked(name, kinds, dim):
        prefix, suffix = name.split("0.gate_proj")
        numbers = torch.arange(config.num_experts)
        if experts:
            numbers = numbers.chunk(experts[1])[experts[0]]
        take = state.get if experts else lambda name: mine(name, dim)
        return torch.stack(
            [torch.cat([take(f"{prefix}{e}.{k}_proj{suffix}") for k in kinds]) for e in numbers]
        )

    result = {}
    for name, tensor in state.items():
        if "embed_tokens" in name or "lm_head" in name:
            result[name] = functional.pad(tensor, (0, 0, 0, -len(tensor) % 64)).chunk(size)[rank]
        elif ".experts.0.gate_proj" in name:
            result[name.replace("0.gate_proj.", "w13_")] = stacked(name, ("gate", "up"), 0)
            result[name.replace("0.gate_proj.", "w2_")] = stacked(name, ("down",), 1)
        elif ".experts." in name or any(f".{k}_proj" in name for k in ("k", "v", "up")):
            continue
        elif ".q_proj" in name:
            keys = [key_heads(name.replace("q_proj", k)) for k in ("k_proj", "v_proj")]
            result[name.replace("q_proj", "qkv_proj")] = torch.cat([mine(name), *keys])
        elif ".gate_proj" in name:
            halves = [mine(name), mine(name.replace("gate_proj", "up_proj"))]
            result[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
        elif "o_proj.weight" in name or "down_proj.weight" in name:
            result[name] = mine(name, 1)
        else:
            result[name] = tensor
    return result


def _normalised(x, weight, config):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.rms_norm_eps) * weight


def _rotated(x, config):
    theta = getattr(config, "rope_parameters", {}).get("rope_theta") or config.rope_theta
    _, length, width = x.shape
    angles = torch.arange(length)[:, None] * theta ** -(torch.arange(0, width, 2) / width)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _attention(x, own, prefix, config):
    width, output = head_size(config), own[f"{prefix}o_proj.weight"]
    fused = functional.linear(x, own[f"{prefix}qkv_proj.weight"], own.get(f"{prefix}qkv_proj.bias"))
    heads = fused.view(len(x), -1, width).transpose(0, 1)
    queries = output.shape[1] // width
    q, (k, v) = heads[:queries], heads[queries:].chunk(2)
    if f"{prefix}q_norm.weight" in own:
        q = _normalised(q, own[f"{prefix}q_norm.weight"], config)
        k = _normalised(k, own[f"{prefix}k_norm.weight"], config)
    k, v = (t.repeat_interleave(queries // len(t), 0) for t in (k, v))
    q, k = _rotated(q, config), _rotated(k, config)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(0, 1).flatten(1) @ output.T


def _gated(x, gate_up, down):
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (functional.silu(gate) * up) @ down.T


def _mlp(x, own, prefix, config, rank):
    if f"{prefix}gate.weight" not in own:
        return _gated(x, own[f"{prefix}gate_up_proj.weight"], own[f"{prefix}down_proj.weight"])
    chances = (x @ own[f"{prefix}gate.weight"].T).softmax(-1)
    best, chosen = chances.topk(config.num_experts_per_tok)
    best = best / best.sum(-1, keepdim=True) if config.norm_topk_prob else best
    shares = torch.zeros_like(chances).scatter(1, chosen, best)
    w13, w2 = own[f"{prefix}experts.w13_weight"], own[f"{prefix}experts.w2_weight"]
    first = rank * len(w13) % config.num_experts
    return sum(shares[:, first + e, None] * _gated(x, w13[e], w2[e]) for e in range(len(w13)))


def logits(ranks, config, tokens):
    """Each rank computes from its own tensors alone, and a sum stands for the allreduce."""
    x = 0
    for rank, own in enumerate(ranks):
        table = own["model.embed_tokens.weight"]
        rows = tokens - rank * len(table)
        x = x + table[rows.clamp(0, len(table) - 1)] * ((rows >= 0) & (rows < len(table)))[:, None]

    def normalised(own, name):
        return _normalised(x, own[f"{name}.weight"], config)

    for layer in range(config.num_hidden_layers):
        p = f"model.layers.{layer}."
        x = x + sum(
            _attention(normalised(own, f"{p}input_layernorm"), own, f"{p}self_attn.", config)
            for own in ranks
        )
        x = x + sum(
            _mlp(normalised(own, f"{p}post_attention_layernorm"), own, f"{p}mlp.", config, rank)
            for rank, own in enumerate(ranks)
        )
    columns = [normalised(own, "model.norm") @ own["lm_head.weight"].T for own in ranks]
    return torch.cat(columns, -1)[:, : config.vocab_size]
