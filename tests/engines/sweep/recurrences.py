"""vLLM's compiled recurrences for a CPU, in PyTorch, for prompts that come whole."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention


def selective_scan(out, _states, x, dt, a, b, c, d, z, starts, *_):
    assert z is None
    b, c = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (b, c))
    for start, stop in pairwise(starts.tolist()):
        state = 0
        for t in range(start, stop):
            update = (dt[t, :, None] * x[t])[..., None] * b[t, :, None]
            state = state * (dt[t] * a).exp()[:, None, None] + update
            out[t] = (state * c[t, :, None]).sum(-1) + x[t] * d.view(len(d), -1)


def gated_delta_rule(mixed, b, a, out, name):
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(name)]
    kernel = layer.conv1d.weight
    decays = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
    starts = context.attn_metadata[layer.prefix].non_spec_query_start_loc
    for start, stop in pairwise(starts.tolist()):
        padded = F.pad(mixed[start:stop].T, (kernel.shape[-1] - 1, 0))
        convolved = F.silu(F.conv1d(padded, kernel, layer.conv1d.bias, groups=len(kernel))).T
        q, k, v = (each[0] for each in layer.rearrange_mixed_qkv(convolved))
        q, k = (F.normalize(e, dim=-1).repeat_interleave(len(v[0]) // len(e[0]), 1) for e in (q, k))
        state = v.new_zeros(*k.shape[1:], v.shape[-1])
        for t, query, key, value in zip(range(start, stop), q, k, v, strict=True):
            state = state * decays[t, :, None, None]
            error = value - (state * key[..., None]).sum(1)
            state = state + key[..., None] * (b[t, :, None].sigmoid() * error)[:, None]
            out[t] = (state * query[..., None]).sum(1) * key.shape[-1] ** -0.5


@contextmanager
def installed():
    """vLLM must have built the model once, which is when it defines the second operator."""
    with (
        mock.patch.object(torch.ops._C, "mamba_chunk_scan_fwd_cpu", selective_scan, create=True),
        mock.patch.object(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_rule, create=True),
    ):
        yield
