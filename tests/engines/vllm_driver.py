"""The real vLLM engine in this process, and the command that starts its server."""

import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.config import ModelConfig, set_current_vllm_config  # noqa: F401
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod  # noqa: F401
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

from mxfp4_linear.integrations.vllm import VLLM as ENGINE  # noqa: F401

LOGGER = "vllm.mxfp4_linear"
PLUGIN_LOADER = {
    "module": "vllm.plugins",
    "load_plugins": "load_general_plugins",
    "baseline": "import vllm.engine.arg_utils",
}
WAYS_TO_ASK_FOR_LORA = [{"enable_lora": True}]
SMALL = {
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 64 << 20,
    "max_logprobs": -1,
    "worker_extension_cls": "cpu_attention.Extension",
}
EAGER = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
}

load_general_plugins()


def served(layer):
    """Return our settings for one of a model's layers, or None if it is not ours."""
    owner = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    return getattr(getattr(owner, "kernel", owner), "served", None)


class Engine:
    served = staticmethod(served)

    def __init__(self, checkpoint, quantization="mxfp4_linear", **options):
        self.llm = LLM(str(checkpoint), quantization=quantization, **SMALL | EAGER | options)

    @property
    def model(self):
        return self.llm.apply_model(lambda model: model)[0]

    def configured(self):
        """The context in which the engine builds layers."""
        return set_current_vllm_config(self.llm.llm_engine.vllm_config)

    def next_logprobs(self, prompts, **options):
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=-1, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(requests, sampling, use_tqdm=False, **options)
        tables = [output.outputs[0].logprobs[0] for output in outputs]
        return torch.tensor([[table[i].logprob for i in range(len(table))] for table in tables])

    def reload(self, checkpoint):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(checkpoint)})


@contextmanager
def quick_start():
    # vLLM collects garbage many times at each start, and a pass over its imports takes a second.
    with ExitStack() as stack, mock.patch("gc.collect"):
        # It would also import itself in a second process, to look at each new architecture.
        stack.enter_context(mock.patch.object(registry, "_run_in_subprocess", lambda look: look()))
        stack.callback(destroy_distributed_environment)
        stack.callback(destroy_model_parallel)
        yield


@contextmanager
def running(checkpoint, **options):
    with quick_start():
        engine = Engine(checkpoint, **options)
        try:
            yield engine
        finally:
            engine.llm.llm_engine.engine_core.shutdown()


@contextmanager
def running_rank(checkpoint, rank, folder, by_experts, **options):
    """One of two ranks, each in a process of the test's own, which meet at a file in `folder`."""
    options |= {"tensor_parallel_size": 2, "enable_expert_parallel": by_experts}
    meeting = (f"file://{folder}/store", rank, rank)
    with (
        mock.patch.dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank)),
        mock.patch.object(ExecutorWithExternalLauncher, "_distributed_args", lambda _: meeting),
        running(checkpoint, distributed_executor_backend="external_launcher", **options) as engine,
    ):
        yield engine


def fp8_kernels():
    """vLLM has FP8 kernels for a CPU."""
    return nullcontext()


@contextmanager
def unpacked_fp8():
    """FP8 experts, and FP8 by blocks, load on a CPU but have no kernel to be packed for."""
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_fp8 as fp8_moe,
    )
    from vllm.model_executor.layers.quantization.quark import quark_moe

    kernel = mock.Mock(**{"input_quant_key.return_value": None})
    dense = f"{schemes.CompressedTensorsW8A8Fp8.__module__}.init_fp8_linear_kernel"
    with ExitStack() as stack:
        stack.enter_context(mock.patch(dense, return_value=kernel))
        for method in (quark_moe.QuarkW8A8Fp8MoEMethod, fp8_moe.CompressedTensorsW8A8Fp8MoEMethod):
            chooser = f"{method.__module__}.select_fp8_moe_backend"
            stack.enter_context(mock.patch(chooser, return_value=(None, None)))
            stack.enter_context(mock.patch.object(method, "process_weights_after_loading"))
        yield


def server_command(checkpoint, port):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    return [
        *(str(Path(sys.executable).with_name("vllm")), "serve", str(checkpoint)),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--enforce-eager", '--compilation-config={"custom_ops": ["none"]}', *options),
    ]


def server_environment(folder):
    return {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def ask_logprobs(server, prompt, vocabulary):
    body = {"model": server.model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
    body |= {"logprobs": vocabulary, "return_tokens_as_token_ids": True}
    (table,) = server.request("/v1/completions", body)["choices"][0]["logprobs"]["top_logprobs"]
    return [table[f"token_id:{token}"] for token in range(vocabulary)]
