"""Print what an engine makes of a real model, as JSON. It runs in a process of its own.

python -m tests.kernels.cuda.served vllm|sglang CHECKPOINT < rows of token ids
"""

import json
import os
import sys
import tempfile


def in_vllm(checkpoint, rows):
    """Each text as a prefill, and again with a decode step for each token."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    from vllm import LLM, SamplingParams

    options = {"max_model_len": 1024, "max_num_seqs": len(rows), "max_num_batched_tokens": 512}
    options |= {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.02}
    options |= json.loads(os.environ.get("LLM_OPTIONS", "{}"))
    llm = LLM(checkpoint, quantization="mxfp4_linear", skip_tokenizer_init=True, **options)
    prompts = [{"prompt_token_ids": row} for row in rows]
    scoring = SamplingParams(max_tokens=1, detokenize=False, prompt_logprobs=0)

    def score():
        tables = (result.prompt_logprobs[1:] for result in llm.generate(prompts, scoring))
        return [
            [table[token].logprob for token, table in zip(row[1:], own, strict=True)]
            for row, own in zip(rows, tables, strict=True)
        ]

    prefilled = score()
    # A prompt that advances by one token a step runs from the decode graphs.
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    scheduler.scheduler_config.long_prefill_token_threshold = 1
    starts = [{"prompt_token_ids": row[:4]} for row in rows]
    return [prefilled, score()], lambda: llm.generate(starts, scoring)


def in_sglang(checkpoint, rows):
    """One prefill of a quarter of each text, and a decode step for each later token."""
    import torch
    from sglang.benchmark import model_batch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, ServerArgs

    load_plugins()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
    options = {"attention_backend": "triton", "sampling_backend": "pytorch"}
    options |= {"grammar_backend": "none", "max_total_tokens": 8192, "context_length": 1024}
    options |= {"max_running_requests": len(rows), "host": "127.0.0.1"}
    options |= {"nccl_port": 29500}  # unused; without one, SGLang probes ports on every interface
    options |= json.loads(os.environ.get("SGLANG_OPTIONS", "{}"))
    arguments = ServerArgs(model_path=checkpoint, quantization="mxfp4_linear", **options)
    arguments.resolve_once()
    ports = PortArgs.init_new(arguments)
    runner, *_ = model_batch._load_rank_model(arguments, ports, 0, 0, set_cpu_affinity=False)
    prompts = [row[: len(row) // 4] for row in rows]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(rows), 0, prompts)
    (_, logits, batch), logprobs = runner.extend(requests), []
    for tokens in torch.tensor(rows, device="cuda").T[len(prompts[0]) :].contiguous():
        logprobs.append(logits.float().log_softmax(-1).gather(1, tokens[:, None]))
        _, logits = runner.decode(tokens, batch)
    return [torch.cat(logprobs, 1).tolist()], lambda: runner.decode(tokens, batch)


def main(engine, checkpoint):
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    run = {"vllm": in_vllm, "sglang": in_sglang}[engine]
    passes, decode = run(checkpoint, json.load(sys.stdin))
    from torch.profiler import profile

    with profile() as profiler:
        decode()
    events = sorted({event.name for event in profiler.events()})
    print("\nRESULT", json.dumps({"passes": passes, "events": events}))


if __name__ == "__main__":
    main(*sys.argv[1:])
