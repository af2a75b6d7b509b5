"""The C++ attention ops that vLLM's CUDA wheel lacks on a CPU, in PyTorch, for causal decoders.

Each worker imports this module, because the tests name `Extension` as its extension class.
"""

import torch


class Extension:
    pass


def write_cache(keys, values, key_cache, value_cache, slots, *_):
    tokens = (slots >= 0).nonzero()[:, 0]
    block_size = key_cache.shape[2]
    blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, offsets] = keys[tokens]
    value_cache[blocks, :, offsets] = values[tokens]


def attend(queries, key_cache, value_cache, out, starts, lengths, scale, causal, *options):
    alibi, window, block_tables, softcap, _metadata, sinks, *_ = options
    assert causal
    for request, length in enumerate(lengths.tolist()):
        rows = slice(*starts[request : request + 2].tolist())
        count = rows.stop - rows.start
        if count == 0:
            continue
        blocks = block_tables[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        group = queries.shape[1] // len(keys)
        keys, values = (each.repeat_interleave(group, dim=0) for each in (keys, values))
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if window != -1:
            mask = mask.triu(length - count - window + 1)
        scores = queries[rows].transpose(0, 1).float() @ keys.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi is not None:  # softmax ignores the rest of the distance, which is the query's
            scores = scores + alibi.view(-1, 1, 1) * torch.arange(length)
        scores = scores.masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, count, 1)], dim=-1)
        heads = scores.softmax(-1)[..., :length] @ values
        out[rows] = heads.transpose(0, 1).reshape(out[rows].shape)


torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.ops._C.get_scheduler_metadata = lambda *_: torch.empty(0)
torch.ops._C.cpu_attn_reshape_and_cache = write_cache
torch.ops._C.cpu_attention_with_kv_cache = attend
