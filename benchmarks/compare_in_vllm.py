"""Compare our kernels with stock vLLM's MXFP4 and FP8, on one GPU and with random weights.

    python benchmarks/compare_in_vllm.py [CASE ...] [--model llama llama-70b moe] [--out FOLDER]

Run it where vLLM and this package are installed; it downloads nothing. Every case gets the same
weights. As many engines as fit the card start together, since that is mostly CPU work, and are
timed in turns.

The mixed load is timed by the wall clock. Single steps are timed by how long the GPU is busy, in
which overlapping kernels count once: a sum over kernels also counts the time that they wait.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import operator
import os
import random
import statistics
import sys
import time
import traceback
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from random_models import COMMON, MODELS, random_checkpoint, weight_shapes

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
STEPS, CHECKED_PROMPTS = 8, 32
PAGE_TOKENS = 64  # of the KV cache
PREFILL = 8, 500, 1
# The mixed load. Each length is drawn from half to one and a half times its mean.
CONCURRENCY, MEAN_INPUT, MEAN_OUTPUT = 64, 1000, 250
# What `vllm serve` takes on an H100 or H200. It also captures graphs for larger batches, and for
# mixed steps of up to 512 tokens, but this load has next to none.
STEP_TOKENS, GRAPH_SIZES = 8192, (1, 2, 4, *range(8, CONCURRENCY + 1, 8))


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
    "stock-w4a16": Case({"quantization_config": {"linear": {"activation": None}}}, {}),
    "fp8": Case({"quantization": "fp8"}, {}, is_quantized=False),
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
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["llama"])
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes to the model, as JSON"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="more for LLM(), as JSON")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--requests", type=int, default=192, help="in the mixed load, or 0")
    parser.add_argument("--repeats", type=int, default=3, help="of the mixed load")
    parser.add_argument("--out", type=Path, default=Path("build/vllm"), help="for logs and results")
    parser.add_argument("--start-within", type=float, default=900, help="seconds, for all engines")
    parser.add_argument("--memory", type=float, help="GB for the engines; by default the card's")
    arguments = parser.parse_args()
    names = list(dict.fromkeys(arguments.cases)) or ["stock", "fp8", "w4a8"]
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; use {', '.join(CASES)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    wanted = list(itertools.product(arguments.model, names))
    results = {}
    for group in groups_that_fit(wanted, arguments):
        print("Starting", ", ".join(map("-".join, group)), flush=True)
        run_all(group, arguments, results)
    for model, cases in results.items():
        print_table(model, cases)
    return int(sum(map(len, results.values())) < len(wanted))


def groups_that_fit(wanted, arguments):
    """A model's cases stay together if they can."""
    room, groups = 1e9 * arguments.memory if arguments.memory else card_bytes(), [[]]

    def fit(engines):
        return sum(engine_bytes(*each, arguments) for each in engines) <= room

    for _, cases in itertools.groupby(wanted, operator.itemgetter(0)):
        cases = list(cases)
        for part in [cases] if fit(cases) else [[each] for each in cases]:
            if groups[-1] and not fit(groups[-1] + part):
                groups.append([])
            groups[-1] += part
    return groups


def card_bytes():
    import torch

    return torch.cuda.get_device_properties(0).total_memory


def engine_bytes(model, name, arguments):
    """An estimate, with room for the context, the graphs and the largest step."""
    config = COMMON | MODELS[model] | arguments.config
    width = 17 / 32 if CASES[name].is_quantized else 1 if name == "fp8" else 2
    weights = sum(
        math.prod(shape) * (width if tensor.endswith("_proj") else 2)
        for tensor, shape in weight_shapes(config)
    )
    return (
        weights + cache_bytes(config, arguments) + 2.5e9 + 32 * STEP_TOKENS * config["hidden_size"]
    )


def cache_bytes(config, arguments):
    """The mixed load holds a mean of half its output, which leaves room for its peaks."""
    mixed_load = CONCURRENCY * (MEAN_INPUT + MEAN_OUTPUT) * bool(arguments.requests)
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    largest_batch = PAGE_TOKENS * (max(arguments.batch) + 1)  # vLLM keeps one page for itself
    return 4 * heads * config["head_dim"] * max(largest_batch, 8192, mixed_load)


def run_all(wanted, arguments, results):
    context, engines = multiprocessing.get_context("spawn"), {}
    deadline = time.monotonic() + arguments.start_within
    try:
        for model, case in wanted:
            pipe, other_end = context.Pipe()
            process = context.Process(target=run_engine, args=(model, case, arguments, other_end))
            process.start()
            other_end.close()
            engines[model, case] = f"{model}-{case}", process, pipe, arguments.out
        ready = [key for key in wanted if receive(*engines[key], deadline)]
        # In turns, so that all meet the same host. The profiler is last, as it slows what follows.
        requests = ["serve"] * arguments.repeats * bool(arguments.requests) + ["profile"]
        for request, (model, case) in itertools.product(requests, ready):
            _, process, pipe, _ = engines[model, case]
            if process.is_alive():
                pipe.send(request)
                answer = receive(*engines[model, case], time.monotonic() + 600)
                if answer and request == "profile":
                    results.setdefault(model, {})[case] = answer
                    (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
                elif answer:
                    print(f"{model}, {case}: {describe(answer)}", flush=True)
    finally:
        for _, process, *_ in engines.values():
            process.kill()
            process.join()


def describe(run):
    kinds = (
        f"{each['steps']} steps {kind} in {each['seconds']:.2f} s "
        f"(host {each['host_seconds']:.2f} s, idle {each['idle_seconds']:.2f} s, "
        f"longest {each['longest_ms']:.0f} ms)"
        for kind, each in run["steps"].items()
    )
    return f"{run['tokens_per_second']:.0f} tokens a second; {', '.join(kinds)}"


def receive(name, process, pipe, out, deadline):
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


def run_engine(model, name, arguments, pipe):
    began = time.monotonic()
    with (arguments.out / f"{model}-{name}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(VARIABLES | CASES[name].variables)
    try:
        answer_requests(start(model, name, arguments), arguments, pipe, began)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # so that the cause ends the log, and not the noise of shutting down


def answer_requests(llm, arguments, pipe, began):
    # Prompts, their length, and the tokens to generate. A prompt of one token makes every step, the
    # first too, a decode step in a graph.
    jobs = {batch: (batch, 1, STEPS) for batch in arguments.batch} | {"prefill": PREFILL}
    for job in jobs.values():
        generate(llm, *job)
    if arguments.requests:  # Some kernels are compiled, or loaded, when a token count first comes.
        for tokens in (*range(200, 2000, 99), *range(2000, STEP_TOKENS, 499)):
            generate(llm, batch := math.ceil(tokens / 2000), tokens // batch, 2)
        serve(llm, min(arguments.requests, CONCURRENCY), outputs=16)
    result = {
        "answers": {batch: first_answers(llm, batch) for batch in arguments.batch},
        "start_seconds": round(time.monotonic() - began),
        "tokens_per_second": [],
        "mixed_steps": [],
    }
    pipe.send("ready")
    while pipe.recv() == "serve":
        run = serve(llm, arguments.requests)
        result["tokens_per_second"].append(run["tokens_per_second"])
        result["mixed_steps"].append(run["steps"])
        pipe.send(run)
    result["steps"] = {batch: profile_steps(llm, *job) for batch, job in jobs.items()}
    if len({result["steps"][batch]["graphs_per_step"] for batch in arguments.batch}) > 1:
        raise RuntimeError("vLLM split a batch; raise kv_cache_memory_bytes with --options")
    pipe.send(result | environment())
    pipe.recv()  # shutting down now would disturb the next engine's timing


def environment():
    import torch

    names = ("vllm", "torch", "humming-kernels")
    versions = {name: each.version for name in names for each in metadata.distributions(name=name)}
    device = torch.cuda.get_device_name()
    return {"device": device, "versions": versions}


def start(model, name, arguments):
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
    from vllm.model_executor.models import registry
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # Either takes up to 20 s of start-up: a second import of vLLM to look at the model's class, and
    # compiling the kernels for every kind of sampling.
    registry._run_in_subprocess = operator.call
    GPUModelRunner._dummy_sampler_run = lambda *_, **__: None
    if name.startswith("stock") and importlib.util.find_spec("humming"):
        compile_each_humming_kernel_once()

    case, config = CASES[name], COMMON | MODELS[model] | arguments.config
    if case.is_quantized:
        # Stock vLLM gives experts to Humming only if the checkpoint asks for FP8 inputs.
        inputs = FP8_BY_TOKEN if name == "stock" and "num_experts" in config else case.inputs
        group = {"targets": ["Linear"], "weights": MXFP4, "input_activations": inputs}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head", r"re:.*\.gate$"],
            "config_groups": {"all": group},
        }
    folder = arguments.out / f"{model}-{name}"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model, model_config):
            device = next(model.parameters()).device
            model.load_weights(random_checkpoint(config, case.is_quantized, device))

    batches = sorted({1, *arguments.batch, *GRAPH_SIZES * bool(arguments.requests)})
    compilation = {
        "decode_cudagraph_capture_request_sizes": batches,
        "prefill_cudagraph_capture_token_sizes": batches,
    }
    options = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 2048,
        "max_num_seqs": max(*batches, PREFILL[0]),
        "max_num_batched_tokens": STEP_TOKENS,
        "kv_cache_memory_bytes": cache_bytes(config, arguments),
        "kernel_config": {"enable_jit_warmup": False},  # we warm up what we time
        "gpu_memory_utilization": 0.05,  # only checked at start; the engines share the card
        **case.options,
        **arguments.options,
        "compilation_config": compilation | arguments.options.get("compilation_config", {}),
    }
    return LLM(str(folder), **options)


def compile_each_humming_kernel_once():
    """Humming 0.1.20 can crash when two threads set up equal kernels, which are one object."""
    from humming.jit.runtime import KernelRuntime

    compile_many = KernelRuntime.compile_many

    def compile_distinct(specs, device=None):
        specs = list(specs)
        distinct = [each for index, each in enumerate(specs) if each not in specs[:index]]
        kernels = compile_many(distinct, device)
        return [kernels[distinct.index(each)] for each in specs]

    KernelRuntime.compile_many = staticmethod(compile_distinct)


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


def serve(llm, requests, outputs=MEAN_OUTPUT):
    """Keep CONCURRENCY requests running. The rate is of generated tokens, from start to end."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    draw, engine, waiting = random.Random(0), llm.llm_engine, []
    settings = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    settings |= {"output_kind": RequestOutputKind.FINAL_ONLY}
    for number in range(requests):
        prompt, answer = (round(mean * draw.uniform(0.5, 1.5)) for mean in (MEAN_INPUT, outputs))
        tokens = {"prompt_token_ids": draw.choices(range(30_000), k=prompt)}
        waiting.append((str(number), tokens, SamplingParams(max_tokens=answer, **settings)))
    began, running, generated = time.perf_counter(), 0, 0
    with timing_steps(engine.engine_core.engine_core.model_executor) as steps:
        while waiting or running:
            while waiting and running < CONCURRENCY:
                engine.add_request(*waiting.pop())
                running += 1
            for ended in engine.step():
                running -= 1
                generated += len(ended.outputs[0].token_ids)
        seconds = time.perf_counter() - began
    return {"tokens_per_second": generated / seconds, "steps": steps}


@contextlib.contextmanager
def timing_steps(executor):
    """Yield a dict that is filled at the end, for the steps with and without prefill.

    The host runs a step ahead, so `seconds` is by the card's clock, from one step's start to the
    next one's. Of those, the card had no step for `idle_seconds`. `host_seconds` go into launching
    the model; where they come near `seconds`, the card also waits within the steps.
    """
    import torch

    execute, sample, steps, summary = executor.execute_model, executor.sample_tokens, [], {}

    def mark():
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def timed_execute(batch, *args, **kwargs):
        start, began = mark(), time.perf_counter()
        result = execute(batch, *args, **kwargs)
        if tokens := batch.total_num_scheduled_tokens:
            kind = "with prefill" if tokens > len(batch.num_scheduled_tokens) else "of decode"
            steps.append([kind, tokens, time.perf_counter() - began, start, start])
        return result

    def timed_sample(*args, **kwargs):
        result = sample(*args, **kwargs)
        steps[-1][-1] = mark()
        return result

    executor.execute_model, executor.sample_tokens = timed_execute, timed_sample
    yield summary
    del executor.execute_model, executor.sample_tokens
    torch.cuda.synchronize()
    following = [start for *_, start, _ in steps[1:]] + [steps[-1][-1]]
    for (kind, tokens, host, start, end), after in zip(steps, following, strict=True):
        total, ms = summary.setdefault(kind, Counter()), start.elapsed_time(after)
        total.update(steps=1, tokens=tokens, seconds=ms / 1000, host_seconds=host)
        total["idle_seconds"] += end.elapsed_time(after) / 1000
        total["longest_ms"] = max(total["longest_ms"], ms)


def profile_steps(llm, batch, prompt_length, steps):
    """A prefill counts as one step."""
    from torch.profiler import ProfilerActivity, profile

    generate(llm, batch, prompt_length, steps)  # so that the clocks are those of this load
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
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
            {"name": name[:80], "launches": launches[name] / steps, "ms": total / steps / 1000}
            for name, total in microseconds.most_common(12)
        ],
    }


def print_table(model, results):
    for name, result in results.items():
        for batch, row in result["steps"].items():
            top = (
                f"{k['ms']:.2f} {k['name'][:24]} x{k['launches']:.0f}" for k in row["kernels"][:4]
            )
            print(f"{name}, batch {batch}, ms: {' | '.join(top)}")
    batches = next(iter(results.values()))["steps"]
    print(f"\n{model:<14}  tokens/s  busy ms at", *(f"{batch:>8}" for batch in batches))
    for name, result in results.items():
        rate = statistics.median(result["tokens_per_second"] or [float("nan")])
        times = (f"{row['busy_ms']:>8.2f}" for row in result["steps"].values())
        print(f"{name:<14}{rate:>10.0f}{'':>12}", *times)
    print("\nShare of prompts with the same next token, by batch:")
    for (name, one), (other_name, other) in itertools.combinations(results.items(), 2):
        shares = (
            statistics.fmean(map(operator.eq, answers, other["answers"][batch]))
            for batch, answers in one["answers"].items()
        )
        print(f"{name:<14}{other_name:<14}", *(f"{share:>6.0%}" for share in shares))


if __name__ == "__main__":
    sys.exit(main())
