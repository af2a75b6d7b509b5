"""Compare our kernels with stock vLLM's, on one GPU and a model with random weights.

    python benchmarks/compare_in_vllm.py [CASE ...] [--model llama|moe] [--out FOLDER]

Run it where vLLM and this package are installed; it downloads nothing. Every case gets the same
weights. The engines start together, since that is mostly CPU work, and are timed in turns.

The speed-up is that of the busy time, in which overlapping kernels count once: the sum over kernels
also counts the time that one which was launched early spends waiting.
"""

import argparse
import itertools
import json
import multiprocessing
import operator
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

COMMON = {
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MODELS = {
    "llama": {  # Llama-3-8B
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "moe": {  # a quarter of Qwen3-30B-A3B's blocks. Only the experts are quantized
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
MXFP4 |= {"scale_dtype": "torch.uint8"}
FP8_BY_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that a batch arrives whole, and can be profiled
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
STEPS, REPEATS, CHECKED_PROMPTS = 16, 5, 128
PREFILL = 8, 500, 1


class Case(NamedTuple):
    options: dict  # for `LLM`
    variables: dict
    inputs: dict | None = None  # the checkpoint's `input_activations`
    is_quantized: bool = True


def ours(scheme, fusion="on", inputs=None):
    variables = {"MXFP4_LINEAR_SCHEME": scheme, "MXFP4_LINEAR_FUSION": fusion}
    return Case({"quantization": "mxfp4_linear"}, variables, inputs)


CASES = {
    # On Hopper, dense layers get FP8 activations even from this weight-only checkpoint.
    "stock": Case({}, {}),
    "stock-w4a8": Case({}, {}, FP8_BY_TOKEN),
    "stock-w4a16": Case({"quantization_config": {"linear": {"activation": None}}}, {}),
    "bf16": Case({}, {}, is_quantized=False),
    "w4a4": ours("w4a4", inputs=MXFP4 | {"dynamic": True}),
    **{scheme: ours(scheme) for scheme in ("w4a8", "w4a16")},
    **{f"{scheme}-unfused": ours(scheme, fusion="off") for scheme in ("w4a8", "w4a16")},
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"of {', '.join(CASES)}; the first is the baseline"
    )
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes to the model, as JSON"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="more for LLM(), as JSON")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--out", type=Path, default=Path("build/vllm"), help="for logs and results")
    parser.add_argument("--start-within", type=float, default=900, help="seconds, for all engines")
    arguments = parser.parse_args()
    names = list(dict.fromkeys(arguments.cases)) or ["stock", "w4a8", "w4a16"]
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; use {', '.join(CASES)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = run_all(names, arguments)
    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    print_table(results)
    return int(len(results) < len(names))


def run_all(names, arguments):
    context, engines, results = multiprocessing.get_context("spawn"), {}, {}
    deadline = time.monotonic() + arguments.start_within
    try:
        for name in names:
            pipe, other_end = context.Pipe()
            process = context.Process(target=run_engine, args=(name, arguments, other_end))
            process.start()
            other_end.close()
            engines[name] = process, pipe
        ready = [name for name in names if receive(name, *engines[name], deadline, arguments.out)]
        # In turns, so that all meet the same host. The profiler is last, as it slows what follows.
        for request, name in itertools.product(["time"] * REPEATS + ["profile"], ready):
            process, pipe = engines[name]
            if process.is_alive():
                pipe.send(request)
                answer = receive(name, process, pipe, time.monotonic() + 600, arguments.out)
                if answer and request == "profile":
                    results[name] = answer
    finally:
        for process, _ in engines.values():
            process.kill()
    return results


def receive(name, process, pipe, deadline, out):
    """Return an engine's next message, or else stop the engine and show the end of its log."""
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
        reason = "took too long"
    except EOFError:
        reason = "failed"
    process.kill()
    process.join()
    lines = (out / f"{name}.log").read_text(errors="replace").splitlines()
    print(f"{name} {reason}:", *(line[:200] for line in lines[-12:]), sep="\n  ", flush=True)
    return None


def run_engine(name, arguments, pipe):
    began = time.monotonic()
    with (arguments.out / f"{name}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(VARIABLES | CASES[name].variables)
    llm = start(name, arguments)
    # Prompts, their length, and the tokens to generate. A prompt of one token makes every step, the
    # first too, a decode step in a graph.
    jobs = {batch: (batch, 1, STEPS) for batch in arguments.batch} | {"prefill": PREFILL}
    for job in jobs.values():
        generate(llm, *job)
    result = {
        "answers": {batch: first_answers(llm, batch) for batch in arguments.batch},
        "start_seconds": round(time.monotonic() - began),
    }
    rates = {batch: [] for batch in jobs}
    pipe.send("ready")
    while pipe.recv() == "time":
        for batch, job in jobs.items():
            rates[batch].append(tokens_per_second(llm, *job))
        pipe.send("ready")
    result["steps"] = {
        batch: {"tokens_per_second": statistics.median(rates[batch])} | profile_steps(llm, *job)
        for batch, job in jobs.items()
    }
    pipe.send(result)
    pipe.recv()  # shutting down now would disturb the next engine's timing


def start(name, arguments):
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    case, config = CASES[name], COMMON | MODELS[arguments.model] | arguments.config
    if case.is_quantized:
        group = {"targets": ["Linear"], "weights": MXFP4, "input_activations": case.inputs}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head", r"re:.*\.gate$", *["re:.*self_attn.*"] * is_moe(config)],
            "config_groups": {"all": group},
        }
    folder = arguments.out / f"{name}-model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model, model_config):
            device = next(model.parameters()).device
            model.load_weights(random_checkpoint(config, case.is_quantized, device))

    batches = sorted({1, *arguments.batch})
    token_bytes = (
        4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    )
    compilation = {
        "decode_cudagraph_capture_request_sizes": batches,
        "prefill_cudagraph_capture_token_sizes": batches,
    }
    options = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 512,
        "max_num_seqs": max(*batches, PREFILL[0]),
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": token_bytes * max(128 * max(batches), 8192),
        "gpu_memory_utilization": 0.05,  # only checked at start; the engines share the card
        **case.options,
        **arguments.options,
        "compilation_config": compilation | arguments.options.get("compilation_config", {}),
    }
    return LLM(str(folder), **options)


def is_moe(config):
    return "num_experts" in config


def random_checkpoint(config, is_quantized, device):
    import torch

    from mxfp4_linear import dequantize

    generator = torch.Generator(device).manual_seed(0)
    draw = {"generator": generator, "device": device}
    for name, shape in weight_shapes(config):
        if len(shape) == 1:
            yield f"{name}.weight", torch.rand(shape, **draw).add(0.5).bfloat16()
        elif not name.endswith("_proj"):
            deviation = 1.0 if name.endswith("embed_tokens") else 0.05
            yield f"{name}.weight", torch.randn(shape, dtype=torch.bfloat16, **draw).mul_(deviation)
        else:
            n, k = shape
            codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, **draw)
            scales = torch.randint(118, 121, (n, k // 32), dtype=torch.uint8, **draw)
            if is_quantized and (".experts." in name or not is_moe(config)):
                yield from ((f"{name}.weight_packed", codes), (f"{name}.weight_scale", scales))
            else:
                yield f"{name}.weight", dequantize(codes, scales, torch.bfloat16)


def weight_shapes(config):
    hidden, head, experts = config["hidden_size"], config["head_dim"], config.get("num_experts")
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    block = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
    }
    if experts:
        block |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
        block |= {"mlp.gate": [experts, hidden]}
    for mlp in [f"mlp.experts.{index}" for index in range(experts)] if experts else ["mlp"]:
        block |= {f"{mlp}.gate_proj": [inner, hidden], f"{mlp}.up_proj": [inner, hidden]}
        block |= {f"{mlp}.down_proj": [hidden, inner]}
    yield "model.embed_tokens", [config["vocab_size"], hidden]
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())
    yield "model.norm", [hidden]
    yield "lm_head", [config["vocab_size"], hidden]


def generate(llm, batch, prompt_length, tokens, first=0):
    from vllm import SamplingParams

    starts = range(first, first + batch)
    prompts = [{"prompt_token_ids": list(range(i, i + prompt_length))} for i in starts]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    return [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]


def first_answers(llm, batch):
    """One decode step from each prompt. Longer texts would part for good at the first near tie."""
    batches = (generate(llm, batch, 1, 1, first) for first in range(0, CHECKED_PROMPTS, batch))
    return [answer.token_ids[0] for answers in batches for answer in answers]


def tokens_per_second(llm, batch, prompt_length, tokens):
    began = time.perf_counter()
    generate(llm, batch, prompt_length, tokens)
    return batch * (prompt_length + tokens - 1) / (time.perf_counter() - began)


def profile_steps(llm, batch, prompt_length, steps):
    """A prefill counts as one step."""
    from torch.profiler import profile

    with profile() as profiler:
        generate(llm, batch, prompt_length, steps)
    events = profiler.events()
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    microseconds, busy, last_end = Counter(), 0, 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        start, end = kernel.time_range.start, kernel.time_range.end
        microseconds[kernel.name] += end - start
        busy += max(end - max(start, last_end), 0)
        last_end = max(end, last_end)
    launches = Counter(kernel.name for kernel in kernels)
    return {
        "kernel_ms": microseconds.total() / steps / 1000,
        "busy_ms": busy / steps / 1000,  # the same, but overlapping kernels count once
        "graphs_per_step": sum("GraphLaunch" in event.name for event in events) / steps,
        "kernels": [
            {"name": name, "launches": launches[name] / steps, "ms": total / steps / 1000}
            for name, total in microseconds.most_common()
        ],
    }


def print_table(results):
    baseline = next(iter(results.values()), None)
    for name, result in results.items():
        for batch, row in result["steps"].items():
            top = (
                f"{k['ms']:.2f} {k['name'][:32]} x{k['launches']:.0f}" for k in row["kernels"][:6]
            )
            print(f"{name}, batch {batch}, ms: {' | '.join(top)}")
    print(f"\n{'case':<14}  batch  kernel ms  busy ms  speed-up  tokens/s  graphs a step")
    for name, result in results.items():
        for batch, row in result["steps"].items():
            ratio = baseline["steps"][batch]["busy_ms"] / (row["busy_ms"] or float("nan"))
            print(
                f"{name:<14}{batch:>7}{row['kernel_ms']:>11.3f}{row['busy_ms']:>9.3f}{ratio:>10.2f}"
                f"{row['tokens_per_second']:>10.0f}{row['graphs_per_step']:>15.1f}"
            )
    print("\nShare of prompts with the same next token, by batch:")
    for (name, one), (other_name, other) in itertools.combinations(results.items(), 2):
        shares = (
            statistics.fmean(map(operator.eq, answers, other["answers"][batch]))
            for batch, answers in one["answers"].items()
        )
        print(f"{name:<14}{other_name:<14}", *(f"{share:>6.0%}" for share in shares))


if __name__ == "__main__":
    sys.exit(main())
