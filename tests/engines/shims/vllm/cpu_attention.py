"""The C++ attention ops that vLLM's CUDA wheel lacks on a CPU, in PyTorch, for causal decoders.

Each worker imports this module, because the tests name `Extension` as its extension class.
"""

import torch
import torch.nn.functional as F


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
    assert causal and alibi is None and sinks is None and not softcap and window == -1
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
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        heads = F.scaled_dot_product_attention(
            queries[rows].transpose(0, 1).float(), keys, values, mask, scale=scale, enable_gqa=True
        )
        out[rows] = heads.transpose(0, 1).reshape(out[rows].shape)


torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.ops._C.get_scheduler_metadata = lambda *_: torch.empty(0)
torch.ops._C.cpu_attn_reshape_and_cache = write_cache
torch.ops._C.cpu_attention_with_kv_cache = attend
