"""What lets vLLM build, on a CPU, the models that it has written for GPUs."""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from transformers import CONFIG_MAPPING
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

_FLASHINFER = "vllm.v1.attention.backends.flashinfer"
_MODALITIES = (
    "vllm.model_executor.models.transformers.multimodal"
    ".MultiModalProcessingInfo._get_supported_modalities"
)
_FLOAT_EXPERTS_KERNEL = (
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
    ".select_unquantized_moe_backend"
)
# Models import these kernels, or look them up, as they are built. No test calls them.
for _module in (
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
    "vllm.models.minimax_m3.nvidia.ops.dense_gemm1_mxfp8",
    "vllm.models.minimax_m3.nvidia.ops.index_decode_score",
):
    sys.modules[_module] = mock.MagicMock(**{"can_fuse_gemm1.return_value": False})
for _operator in ("gelu_new", "gelu_fast", "gelu_quick"):
    setattr(torch.ops._C, _operator, None)


@contextmanager
def isolated():
    """vLLM sets variables for some models, and puts its own configs in place of Transformers'."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(CONFIG_MAPPING._extra_content),
        mock.patch(_MODALITIES, lambda _: ["image"]),  # it would ask a processor, which we lack
    ):
        yield


@contextmanager
def for_loading(model_type):
    choose = current_platform.get_attn_backend_cls

    def as_dense(selected_backend, attn_selector_config, **options):
        if attn_selector_config.use_sparse:
            stack.enter_context(mock.patch.object(CPUMLAImpl, "is_sparse", True))
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False), **options)

    with isolated(), ExitStack() as stack:
        stack.callback(selector._cached_get_attn_backend.cache_clear)
        stack.enter_context(mock.patch.object(current_platform, "get_attn_backend_cls", as_dense))
        stack.enter_context(mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock))
        if model_type == "minimax_m3_vl":  # no float experts on a CPU have its activation
            no_kernel = mock.Mock(return_value=(None, None))
            stack.enter_context(mock.patch(_FLOAT_EXPERTS_KERNEL, no_kernel))
        if model_type == "flint":
            sys.modules[_FLASHINFER] = mock.MagicMock(FlashInferImpl=object)
            stack.callback(sys.modules.pop, _FLASHINFER)
        if model_type == "deepseek_v4":
            from vllm.models.deepseek_v4.cpu.model import DeepseekV4ForCausalLM

            # Only its code for a CPU takes the scales of every dense layer for FP8's.
            mapper = DeepseekV4ForCausalLM.hf_to_vllm_mapper
            stack.enter_context(mock.patch.object(mapper, "orig_to_new_regex", {}))
        yield
