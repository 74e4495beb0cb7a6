"""Plain PyTorch for the kernels of vLLM's CPU build: enough for greedy decoding with no drafts.

A batch's `rows` are its requests' places in the runner's tables, and `starts` cuts its tokens.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def replace_kernels():
    from vllm import _cpu_ops as ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    # CUDA is never used, so no fork is bad.
    torch.cuda._is_in_bad_fork = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.prepare_prefill_inputs_cpu = take_prompts
    ops.prepare_pos_seq_lens_cpu = number_tokens
    ops.combine_sampled_and_draft_tokens_cpu = take_sampled
    ops.gather_block_table_cpu = gather_blocks
    ops.compute_slot_mapping_cpu = find_slots
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    ops.gumbel_sample_cpu = lambda logits, *_: logits.argmax(-1)
    ops.post_update_cpu = advance
    torch.ops._C.prepack_moe_weight = lambda weight, packed, _: packed.copy_(weight)
    cpu_moe.CPUUnquantizedExperts.apply = mix_experts


def mix_experts(_, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **__):
    """For SiLU with no biases. Unlike the CPU's kernel, it passes over other ranks' experts."""
    chosen = topk_ids if expert_map is None else expert_map[topk_ids]
    weights = topk_weights * (chosen >= 0)
    gates, ups = torch.einsum("tkih,th->tki", w1[chosen], hidden_states).chunk(2, -1)
    output.copy_(torch.einsum("tkhi,tki,tk->th", w2[chosen], silu(gates) * ups, weights))


def spans(rows, starts):
    edges = starts.tolist()
    return zip(rows.tolist(), edges, edges[1:], strict=False)


def take_prompts(inputs, next_tokens, rows, starts, tokens, prompt_lengths, computed):
    for row, start, end in spans(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] :][: end - start]


def number_tokens(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for index, (row, start, end) in enumerate(spans(rows, starts)):
        positions[start:end] = computed[row] + torch.arange(end - start)
        lengths[index] = computed[row] + end - start


def take_sampled(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
    """Gives the places of the tokens whose logits are needed."""
    for index, (row, _start, end) in enumerate(spans(rows, starts)):
        if lengths[index] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def gather_blocks(tables, output, rows, counts, _):
    for index, row in enumerate(rows.tolist()):
        output[index, : counts[row]] = tables[row, : counts[row]]


def find_slots(tables, slots, rows, starts, positions, block_size, _, padding):
    slots.fill_(padding)
    for row, start, end in spans(rows, starts):
        places = positions[start:end]
        slots[start:end] = tables[row, places // block_size] * block_size + places % block_size


def advance(rows, computed, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if counts[index]:
            last[row] = tokens[row, lengths[row]] = sampled[index, 0]
            lengths[row] += 1
        if starts is not None:
            computed[row] += starts[index + 1] - starts[index]
        computed[row] -= rejected[index]


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, tokens, width]."""
    blocks, places = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, places] = key[: len(slots)]
    value_cache[blocks, :, places] = value[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    starts = query_start_loc.tolist()
    for start, end, length, table in zip(
        starts, starts[1:], seq_lens.tolist(), block_table, strict=False
    ):
        blocks = table[: -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)
        output[start:end] = scaled_dot_product_attention(
            queries, keys, values, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)
