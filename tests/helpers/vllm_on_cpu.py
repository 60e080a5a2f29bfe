"""A vLLM plugin that lets the makers' wheel, a CUDA build, serve on a CPU. It runs in vLLM's environment alone.

The server, the scheduler, the models and the loaders are vLLM's own. Only the compiled CPU operations that the wheel
lacks are written here, in plain torch, as far as the tests need them: no drafts, windows or penalties.
"""

import torch


def platform():
    return "vllm_on_cpu.PlainCpu"


def __getattr__(name):
    if name != "PlainCpu":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform  # not while vLLM is still choosing its platform
    from vllm.platforms.interface import CpuArchEnum

    class PlainCpu(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # x86 would insist on Triton

        @classmethod
        def import_kernels(cls):
            pass

    PlainCpu.__qualname__ = name
    return globals().setdefault(name, PlainCpu)


def operations():
    from vllm import _cpu_ops

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name, function in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, function)


def _tokens(starts, requests):
    """For each token of a batch, its request's place, and its own place among that request's tokens."""
    starts = starts[: len(requests) + 1].long()
    owners = torch.repeat_interleave(starts.diff())
    return owners, torch.arange(len(owners)) - starts[owners]


def gather_block_table_cpu(table, output, requests, sizes, padded):
    output[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, padding):
    owners, _ = _tokens(starts, requests)
    positions = positions[: len(owners)]
    slots.fill_(padding)
    slots[: len(owners)] = table[requests[owners], positions // block_size] * block_size + positions % block_size


def prepare_prefill_inputs_cpu(inputs, following, requests, starts, ids, prompt_lengths, computed):
    owners, places = _tokens(starts, requests)
    inputs[: len(owners)] = ids[requests[owners], computed[requests[owners]] + places]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    owners, places = _tokens(starts, requests)
    positions[: len(owners)] = computed[requests[owners]] + places
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(inputs, requests, latest, starts, lengths, prompt_lengths, *drafts):
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    inputs[ends[decoding]] = latest.view(-1)[requests[decoding]].to(inputs.dtype)
    return ends


def post_update_cpu(requests, computed, latest, counts, sampled, num_sampled, num_rejected, starts, ids, lengths):
    computed[requests] += starts[: len(requests) + 1].diff() - num_rejected
    tokens = sampled[num_sampled > 0, 0]
    requests = requests[num_sampled > 0]
    latest.view(-1)[requests] = tokens.to(latest.dtype)
    ids[requests, lengths[requests]] = tokens.to(ids.dtype)
    lengths[requests] += 1


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, ids):
    owners, places = _tokens(starts, requests)
    return ids[requests[owners], computed[requests[owners]] + places + 1].long()


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divide, *rest):
    scores = logits.float().clone()
    for row, request, position in zip(scores, requests.tolist(), positions.tolist(), strict=True):
        if temperature := temperatures[request].item():
            generator = torch.Generator().manual_seed(hash((seeds[request].item(), position)))
            row /= temperature if divide else 1
            row -= torch.empty_like(row).exponential_(generator=generator).log()
    return scores.argmax(-1)


def cpu_topk_sampling(logits, k):
    ordered = logits.sort(descending=True).values
    logits[logits < ordered.gather(1, k.long()[:, None] - 1)] = -torch.inf


def cpu_topp_sampling(logits, p):
    chances, order = logits.softmax(-1).sort(descending=True)
    logits[(chances.cumsum(-1) - chances >= p[:, None]).gather(1, order.argsort())] = -torch.inf


def cpu_topk_topp_sampling(logits, k, p):
    cpu_topk_sampling(logits, k)
    cpu_topp_sampling(logits, p)


def cpu_attn_get_scheduler_metadata(**arguments):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *rest, **more):
    size = key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots // size, :, slots % size] = new[: len(slots)]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **more):
    owners, places = _tokens(query_start_loc, seq_lens)
    counts = query_start_loc.diff()
    queries = query.new_zeros(len(seq_lens), counts.max(), *query.shape[1:])
    queries[owners, places] = query
    width = int(seq_lens.max())
    blocks = more["block_table"][: len(seq_lens), : -(-width // key_cache.shape[2])]
    unwritten = (torch.arange(width) >= seq_lens[:, None])[:, None, :, None]
    keys, values = (
        cache[blocks].transpose(1, 2).flatten(2, 3)[:, :, :width].masked_fill(unwritten, 0)
        for cache in (key_cache, value_cache)
    )
    positions = (seq_lens - counts)[:, None] + torch.arange(counts.max())
    visible = torch.arange(width) <= positions[:, None, :, None]
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
    )
    output.copy_(attended.transpose(1, 2)[owners, places])
