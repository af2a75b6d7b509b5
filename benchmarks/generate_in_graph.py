"""Generate from a checkpoint eagerly and from a CUDA graph, beside the same model in bf16.

python benchmarks/generate_in_graph.py CHECKPOINT
"""

import copy
import sys
import time

import torch
from transformers import AutoTokenizer, StaticCache

from mxfp4_linear import MXFP4Linear, load_model

PROMPT = "The capital of France is"
NEW_TOKENS = 48


@torch.no_grad()
def generate(model, prompt, in_graph):
    """Return greedy tokens, and the decode rate in tokens a second."""
    cache = StaticCache(config=model.config, max_cache_len=128)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    position = torch.tensor([[prompt.shape[1]]], device="cuda")
    slots = torch.arange(128, device="cuda").view(1, 1, 1, -1)

    def step():
        logits = model(
            token, attention_mask=slots <= position, position_ids=position, past_key_values=cache
        ).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    tokens = [token.clone()]
    step()  # compiles the decode kernels
    tokens.append(token.clone())
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(NEW_TOKENS):
        step()
        tokens.append(token.clone())
    torch.cuda.synchronize()
    return torch.cat(tokens, 1)[0], NEW_TOKENS / (time.perf_counter() - started)


def dense_copy(model):
    dense = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, MXFP4Linear):
            linear = torch.nn.Linear(layer.in_features, layer.out_features, False, "meta")
            linear.weight = torch.nn.Parameter(layer.dequantize(model.dtype))
            linear.bias = layer.bias
            dense.set_submodule(name, linear)
    return dense


def main(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.cuda()
    print(torch.cuda.get_device_name())
    for scheme in ("w4a16", "w4a4"):
        model = load_model(checkpoint, device="cuda", scheme=scheme)
        layers = [module for module in model.modules() if isinstance(module, MXFP4Linear)]
        backends = {layer.plan(tokens=1).backend for layer in layers}
        eager, eager_rate = generate(model, prompt, in_graph=False)
        replayed, rate = generate(model, prompt, in_graph=True)
        if not torch.equal(eager, replayed):
            sys.exit(f"{scheme}: the graph gave other tokens than the eager calls")
        print(f"{scheme} on {backends}: {eager_rate:.0f} tokens/s eager, {rate:.0f} in a graph")
        print(f"  {PROMPT + tokenizer.decode(replayed)!r}")
    rates = [generate(dense_copy(model), prompt, in_graph)[1] for in_graph in (False, True)]
    print(f"bf16: {rates[0]:.0f} tokens/s eager, {rates[1]:.0f} in a graph")


if __name__ == "__main__":
    main(*sys.argv[1:])
