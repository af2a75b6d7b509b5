"""Print what an engine makes of a real model, as JSON. It runs in a process of its own.

python -m tests.kernels.cuda.served vllm|sglang CHECKPOINT < rows of token ids
"""

import json
import os
import sys
import tempfile

PROMPT = 448  # tokens. After them, each engine decodes from graphs


def in_vllm(checkpoint, rows):
    """It cannot be made to decode a given text, so it scores a prompt and then writes its own."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    from vllm import LLM, SamplingParams

    options = {"max_model_len": 1024, "max_num_seqs": len(rows), "max_num_batched_tokens": 512}
    options |= {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.02}
    options |= json.loads(os.environ.get("LLM_OPTIONS", "{}"))
    llm = LLM(checkpoint, quantization="mxfp4_linear", skip_tokenizer_init=True, **options)
    sampling = SamplingParams(
        seed=0, max_tokens=64, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
    )
    prompts = [{"prompt_token_ids": row[:PROMPT]} for row in rows]
    texts, logprobs = [], []
    for result in llm.generate(prompts, sampling):
        answer = result.outputs[0]
        texts.append([*result.prompt_token_ids, *answer.token_ids])
        tables = zip(texts[-1][1:], [*result.prompt_logprobs[1:], *answer.logprobs], strict=True)
        logprobs.append([table[token].logprob for token, table in tables])
    return texts, logprobs, lambda: llm.generate(prompts, SamplingParams(detokenize=False))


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
    return rows, torch.cat(logprobs, 1).tolist(), lambda: runner.decode(tokens, batch)


def main(engine, checkpoint):
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    run = {"vllm": in_vllm, "sglang": in_sglang}[engine]
    texts, logprobs, decode = run(checkpoint, json.load(sys.stdin))
    from torch.profiler import profile

    with profile() as profiler:
        decode()
    events = sorted({event.name for event in profiler.events()})
    print("\nRESULT", json.dumps({"texts": texts, "logprobs": logprobs, "events": events}))


if __name__ == "__main__":
    main(*sys.argv[1:])
