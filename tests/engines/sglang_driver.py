"""The real SGLang model runner in this process, and the command that starts its server."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from sglang.benchmark import model_batch
from sglang.srt.arg_groups.model_override_base import register_model_override
from sglang.srt.configs.model_config import ModelConfig  # noqa: F401
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsW8A8Fp8,
    CompressedTensorsW8A8Fp8MoE,
)
from sglang.srt.layers.quantization.quark.quark import QuarkConfig, QuarkW8A8FP8MoE
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod  # noqa: F401
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import reset_context
from sglang.srt.server_args import PortArgs, ServerArgs

from mxfp4_linear.integrations.sglang import SGLANG as ENGINE  # noqa: F401

LOGGER = "sglang.mxfp4_linear"
PLUGIN_LOADER = {
    "module": "sglang.srt.plugins",
    "load_plugins": "load_plugins",
    "baseline": "import sglang.launch_server",
}
WAYS_TO_ASK_FOR_LORA = [{"enable_lora": True}, {"lora_paths": ["adapter"]}]
SMALL = {
    "device": "cpu",
    "host": "127.0.0.1",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 1024,
    "context_length": 128,
    "max_running_requests": 8,
}

load_plugins()
_plain_extend = TorchNativeAttnBackend.forward_extend


def _extend_with_sinks(backend, q, k, v, layer, *args, sinks=None, positions=None, **kwargs):
    """gpt-oss's sinks, which the torch backend lacks: each is a key whose value is zero."""
    plain = torch_native_backend.scaled_dot_product_attention

    def attend(queries, keys, values, attn_mask, scale, **_):
        keys, values = (
            each.repeat_interleave(len(sinks) // keys.shape[1], 1) for each in (keys, values)
        )
        scores = queries.float() @ keys.float().mT * scale
        mask = torch.ones_like(scores).tril() if attn_mask is None else attn_mask
        scores = scores.masked_fill(mask == 0, -torch.inf)
        drain = sinks.float().view(-1, 1, 1).expand_as(scores[..., :1])
        return torch.cat([scores, drain], -1).softmax(-1)[..., :-1].to(values.dtype) @ values

    attention = plain if sinks is None else attend
    with mock.patch.object(torch_native_backend, "scaled_dot_product_attention", attention):
        return _plain_extend(backend, q, k, v, layer, *args, **kwargs)


@register_model_override("GptOssForCausalLM")
def _run_gpt_oss_on_torch(server_args, hf_config):
    """SGLang would insist on bfloat16, and on the name of an attention backend with sinks."""
    return {"dtype": str(hf_config.dtype).removeprefix("torch."), "attention_backend": "intel_amx"}


TorchNativeAttnBackend.forward_extend = _extend_with_sinks
ATTENTION_BACKENDS["intel_amx"] = ATTENTION_BACKENDS["torch_native"]


class Engine:
    def __init__(self, checkpoint, quantization="mxfp4_linear", rank=0, **options):
        arguments = ServerArgs(
            model_path=str(checkpoint), quantization=quantization, **SMALL | options
        )
        arguments.resolve_once()
        with mock.patch.object(model_batch, "get_tokenizer"):  # the tiny models have none
            self.runner, *_ = model_batch._load_rank_model(
                arguments, PortArgs.init_new(arguments), rank, rank, set_cpu_affinity=False
            )
        self.model = self.runner.torch_runner.model
        self.updater = self.runner.torch_runner.weight_updater

    def configured(self):
        """The context in which the engine builds layers."""
        return nullcontext()

    def served(self, layer):
        """Return our settings for one of the model's layers, or None if it is not ours."""
        return getattr(getattr(layer, "quant_method", None), "served", None)

    def next_logprobs(self, prompts):
        self.runner.clear()
        requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompts), 0, prompts)
        _, logits, _ = self.runner.extend(requests)
        return torch.log_softmax(logits.float(), dim=-1)

    def reload(self, checkpoint):
        succeeded, message = self.updater.update_weights_from_disk(str(checkpoint), "auto")
        assert succeeded, message


@contextmanager
def running(checkpoint, folder=None, **options):
    with ExitStack() as stack:
        folder = folder or stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, server_environment(folder)))
        stack.callback(reset_context)
        stack.callback(parallel_state.destroy_distributed_environment)
        stack.callback(parallel_state.destroy_model_parallel)
        stack.callback(model_batch._SERVED_MODEL_SCOPE.close)
        yield Engine(checkpoint, **options)


def running_rank(checkpoint, rank, folder, by_experts, **options):
    """One of two ranks, each in a process of the test's own, which meet at a file in `folder`."""
    return running(checkpoint, folder, rank=rank, tp_size=2, ep_size=1 + by_experts, **options)


@contextmanager
def fp8_kernels():
    """SGLang's FP8 methods as on a GPU. Only the kernel that rounds their input is stood in for."""

    def by_token(x, *args, **kwargs):
        scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (x / scales).to(torch.float8_e4m3fn), scales

    quantizers = dict.fromkeys(("scaled_fp8_quant", "per_token_group_quant_fp8"), by_token)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(fp8_utils, **quantizers))
        for config in (QuarkConfig, CompressedTensorsConfig):
            stack.enter_context(mock.patch.object(config, "_check_scheme_supported"))
        for owner in (CompressedTensorsConfig, CompressedTensorsW8A8Fp8):
            stack.enter_context(mock.patch(f"{owner.__module__}._is_cpu", False))
        yield


@contextmanager
def unpacked_fp8():
    """FP8 experts, and FP8 by blocks, load on a CPU but have no kernel to be packed for."""
    with ExitStack() as stack:
        for scheme in (QuarkW8A8FP8MoE, CompressedTensorsW8A8Fp8MoE, CompressedTensorsW8A8Fp8):
            stack.enter_context(mock.patch.object(scheme, "process_weights_after_loading"))
        yield


def server_command(checkpoint, port):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    return [
        *(sys.executable, "-m", "sglang.launch_server", "--model-path", str(checkpoint)),
        *("--port", str(port)),
        *("--disable-overlap-schedule", "--skip-server-warmup", *options),
    ]


def server_environment(folder):
    return {
        # Without a file to meet at, the ranks listen on every interface, whatever the host is.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    }


def ask_logprobs(server, prompt, vocabulary):
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
    body |= {"return_logprob": True, "token_ids_logprob": list(range(vocabulary))}
    (table,) = server.request("/generate", body)["meta_info"]["output_token_ids_logprobs"]
    return [logprob for logprob, *_ in table]
