"""What only vLLM has, and what a run on a CPU would hide."""

import inspect
import pickle
import runpy
import shutil
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_mxfp4 import (  # noqa: E501
    CompressedTensorsW4A4Mxfp4MoEMethod,
)
from vllm.model_executor.layers.quantization.online import mxfp4 as online_mxfp4
from vllm.model_executor.layers.quantization.quark import quark_moe
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import PlatformEnum, current_platform

from mxfp4_linear import dequantize, load_model
from mxfp4_linear.checkpoints.formats.rotation import sylvester_matrix
from mxfp4_linear.format import rotate_blocks, round_activations
from mxfp4_linear.integrations.vllm import internals, method
from mxfp4_linear.integrations.vllm.linear import MXFP4LinearKernel
from mxfp4_linear.operation import SCHEMES, Scheme
from tests.checkpoints.helpers import CHECKPOINTS, ROOT, add_tokenizer, read_tensors
from tests.engines import models
from tests.engines.models import PROMPTS, assert_serves, divergence, edited_copy, served_layers
from tests.engines.vllm_driver import running

WEIGHT_ONLY = {"linear": {"activation": None}}


class PlainKernel(registry.MxFp4LinearKernel):
    """Stands where a GPU has vLLM's own kernels: on a CPU its registry is empty."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        inputs = round_activations(x) if self.config.activation_quant_key else x.float()
        y = inputs @ dequantize(layer.weight.data, layer.weight_scale.data).T
        return (y if bias is None else y + bias).to(x.dtype)


@pytest.fixture
def built_in_kernel(monkeypatch):
    monkeypatch.setitem(registry._POSSIBLE_MXFP4_KERNELS, PlatformEnum.CPU, [PlainKernel])


def new_layer(engine, prefix="model.layers.0.mlp.down_proj"):
    config = engine.llm.llm_engine.vllm_config
    with set_current_vllm_config(config):
        return ReplicatedLinear(64, 64, quant_config=config.quant_config, prefix=prefix)


def test_the_names_that_we_reach_into_are_still_there():
    for clears_the_flag in (layerwise, direct):
        assert internals.PROCESSED_FLAG in inspect.getsource(clears_the_flag)
    with internals.first_choice(PlainKernel):
        assert isinstance(registry.init_mxfp4_linear_kernel(), PlainKernel)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors", None])
def test_our_kernel_is_chosen_ahead_of_the_built_in_ones_on_rocm_and_cuda(
    llama, monkeypatch, format_name
):
    checkpoint = (
        llama.converted(scheme="w4a4", format_name=format_name) if format_name else llama.source
    )
    with running(checkpoint) as engine:
        for platform in (PlatformEnum.ROCM, PlatformEnum.CUDA):
            built_in = list(registry._POSSIBLE_MXFP4_KERNELS[platform])
            with monkeypatch.context() as patch:
                patch.setattr(type(current_platform), "_enum", platform)
                for kernel in built_in:
                    patch.setattr(kernel, "is_supported", classmethod(lambda *_: (True, None)))
                    patch.setattr(kernel, "can_implement", classmethod(lambda *_: (True, None)))
                    patch.setattr(kernel, "__init__", lambda *_: None)
                assert engine.served(new_layer(engine))
                # Outside our configs, vLLM chooses as if we were not installed.
                assert type(registry.init_mxfp4_linear_kernel()) in built_in
            assert registry._POSSIBLE_MXFP4_KERNELS[platform] == built_in


def test_vllm_may_be_told_to_use_its_own_kernel(llama, built_in_kernel, logged, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_DISABLED_KERNELS", [MXFP4LinearKernel.__name__])
    with running(llama.converted(scheme="w4a16")) as engine:
        assert not served_layers(engine)
    assert any("vLLM chose PlainKernel" in line for line in logged)
    assert "mxfp4_linear runs none of this model's weights" in logged
    rotated = llama.converted(scheme="w4a16", rotate=True)
    with pytest.raises(ValueError, match="which PlainKernel cannot do"), running(rotated):
        pass


@pytest.mark.parametrize(
    ("format_name", "scheme"),
    [("quark", "w4a16"), ("quark", "w4a4"), ("compressed-tensors", "w4a4")],
)
def test_stock_vllm_loads_what_convert_writes(llama, built_in_kernel, format_name, scheme):
    checkpoint = llama.converted(scheme=scheme, format_name=format_name)
    strict = {"enable_weights_track": True}
    with running(checkpoint, quantization=None, model_loader_extra_config=strict) as engine:
        assert type(engine.llm.llm_engine.vllm_config.quant_config).__module__.startswith("vllm.")
        assert not served_layers(engine)
        found = engine.next_logprobs(PROMPTS)
    assert (
        divergence(models.next_logprobs(load_model(checkpoint)), found) < models.TOLERANCE[scheme]
    )


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_stock_vllm_reads_a_rotation_in_its_own_formats(llama, built_in_kernel, format_name):
    unbiased = {"ignore": ["self_attn"]}
    checkpoint = llama.converted(scheme="w4a4", rotate=True, format_name=format_name, **unbiased)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method, "needs_us", lambda *_: False)
        rotate = lambda x, inplace: rotate_blocks(x).to(x.dtype)  # noqa: E731
        patch.setattr("vllm._custom_ops.hadacore_transform", rotate)  # a CUDA kernel
        with running(checkpoint, quantization=None) as engine:
            assert not served_layers(engine)
            found = engine.next_logprobs(PROMPTS)
    assert (
        divergence(models.next_logprobs(load_model(checkpoint)), found) < models.TOLERANCE["w4a4"]
    )


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_stock_vllm_loads_fp8_layers_beside_mxfp4_ones(llama, built_in_kernel, format_name):
    options = {"format_name": format_name, "scheme_for": (("layers.0.self_attn", "fp8"),)}
    checkpoint = llama.converted(scheme="w4a4", **options)
    with running(checkpoint, quantization=None) as engine:
        assert "Fp8" in type(engine.model.model.layers[0].self_attn.qkv_proj.scheme).__name__
        found = engine.next_logprobs(PROMPTS)
    expected = models.next_logprobs(load_model(checkpoint))
    assert divergence(expected, found) < models.TOLERANCE["w4a4"]


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors", "auto-round"])
def test_mxfp8_layers_stay_with_vllm(llama, monkeypatch, tmp_path, format_name):
    emulation = [registry.EmulationMxfp8LinearKernel]  # vLLM offers it on GPUs alone
    monkeypatch.setitem(registry._POSSIBLE_MXFP8_KERNELS, PlatformEnum.CPU, emulation)
    checkpoint = models.mixed_with_mxfp8(llama, format_name, tmp_path / "mixed")
    with running(checkpoint) as engine:
        assert not [name for name in served_layers(engine) if "o_proj" in name]
        assert_serves(engine, checkpoint)


def test_a_scheme_that_the_adapter_lacks_is_refused_by_name(llama, monkeypatch):
    monkeypatch.setitem(SCHEMES, "w4a6", Scheme("w4a6", "is made up", 6))
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a6")
    with pytest.raises(ValueError, match="plugin has no scheme w4a6"), running(llama.source):
        pass


def test_the_kv_cache_scales_stay_with_vllm():
    with running(CHECKPOINTS / "quark-mxfp4-kvfp8") as engine:
        methods = {type(getattr(m, "quant_method", None)).__name__ for m in engine.model.modules()}
    assert "QuarkKVCacheMethod" in methods


def test_a_quark_rotation_of_another_width_is_vllms_to_apply(llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16", rotate=True, format_name="quark")
    wide = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), sylvester_matrix())
    for name, matrix in {"wide": wide, "bare": None}.items():
        with edited_copy(checkpoint, tmp_path / name) as (config, tensors):
            config["algo_config"][0]["rotation_size"] = 64
            for key in [key for key in tensors if key.endswith("input_rotation")]:
                del tensors[key]
                tensors |= {} if matrix is None else {key: matrix.to(torch.int8)}
    x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    with running(tmp_path / "wide", dtype="float32") as engine:
        layer = served_layers(engine)["model.layers.0.mlp.gate_up_proj"]
        rotated = (x.view(3, 2, 64) @ wide / 8).flatten(1)
        weight = dequantize(*engine.served(layer).packed_weight(layer).to_plain())
        torch.testing.assert_close(layer.quant_method.apply(layer, x, None), rotated @ weight.T)
    with pytest.raises(ValueError, match="needs an input_rotation"), running(tmp_path / "bare"):
        pass


@pytest.mark.parametrize(
    ("scheme", "flag", "taken_by"),
    [
        ("w4a8", None, "mxfp4_linear"),
        ("w4a8", "compressed-tensors", "compressed-tensors"),
        ("w4a4", None, "compressed-tensors"),
    ],
)
def test_on_rocm_w4a8_is_not_left_to_run_as_w4a4(llama, monkeypatch, scheme, flag, taken_by):
    monkeypatch.setattr(method, "current_platform", Mock(**{"is_rocm.return_value": True}))
    checkpoint = llama.converted(scheme=scheme, format_name="compressed-tensors")
    assert ModelConfig(str(checkpoint), quantization=flag).quantization == taken_by


def test_vllms_own_options_choose_the_scheme_and_the_layers_of_a_float_checkpoint(llama):
    with running(llama.source, quantization_config=WEIGHT_ONLY | {"ignore": ["*o_proj"]}) as engine:
        assert_serves(engine, llama.converted(scheme="w4a16", ignore=["o_proj"]))


def test_a_float_checkpoint_never_takes_its_full_size_in_memory(llama):
    with running(llama.source) as engine:
        assert new_layer(engine).weight.is_meta
        for layer in served_layers(engine).values():
            assert layer.weight.untyped_storage().nbytes() == layer.weight.numel()


def test_all_that_shapes_the_graph_is_in_the_compile_cache_key(llama, monkeypatch):
    def key(load_format="auto", **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"MXFP4_LINEAR_{name}", value)
            with running(llama.converted(), load_format=load_format) as engine:
                config = engine.llm.collective_rpc(lambda worker: worker.vllm_config)[0]
                return repr(config.compile_factors())

    keys = [key(), key(SCHEME="w4a16"), key(EXPERTS="ours"), key("dummy")]
    assert len(set(keys)) == 4 and key() == keys[0]


def test_a_config_reaches_a_worker_whole(llama):
    with running(llama.converted(scheme="w4a16", rotate=True)) as engine:
        config = engine.llm.llm_engine.vllm_config.quant_config
    copy = pickle.loads(pickle.dumps(config))
    assert type(copy) is type(config) and copy.rotation.rotation == config.rotation.rotation


def test_a_rotation_follows_renamed_layers(llama):
    with running(llama.converted(scheme="w4a16", rotate=True, ignore=["o_proj"])) as engine:
        config = engine.llm.llm_engine.vllm_config.quant_config
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"model.": "language_model."}))
        assert not engine.served(new_layer(engine, "language_model.layers.0.self_attn.o_proj"))
        assert new_layer(engine, "language_model.layers.0.mlp.down_proj").scheme.rotate


def test_one_compiled_graph_serves_every_token_count(llama, monkeypatch, tmp_path):
    checkpoint = llama.converted(scheme="w4a16", rotate=True)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # trace, but spare a CPU the C++ compiler
    options = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}
    prompts = [[7], [3, 9] * 8, [5, 11, 2] * 30]
    with running(checkpoint, **options) as engine:
        engine.next_logprobs([[1, 2, 3, 4]])
        with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
            found = torch.cat([engine.next_logprobs([prompt]) for prompt in prompts])
    # An eager call skips the op, so these calls came from the graph.
    assert sum(event.name == "mxfp4_linear::linear" for event in profile.events()) == 8 * 3
    expected = models.next_logprobs(load_model(checkpoint), prompts)
    assert divergence(expected, found) < models.TOLERANCE["w4a16"]


def test_the_example(llama, tmp_path, monkeypatch, capsys):
    checkpoint = add_tokenizer(shutil.copytree(llama.source, tmp_path / "model"))
    monkeypatch.setattr("sys.argv", ["example", str(checkpoint)])
    with running(checkpoint, skip_tokenizer_init=False) as engine:
        monkeypatch.setattr("vllm.LLM", start := Mock(return_value=engine.llm))
        runpy.run_path(str(ROOT / "examples" / "generate_with_vllm.py"), run_name="__main__")
    start.assert_called_once_with(str(checkpoint), quantization="mxfp4_linear")
    assert capsys.readouterr().out.partition("Answer: ")[2].strip()


def test_lora(llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16")
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "down_proj"]
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(load_model(checkpoint), adapter).bfloat16()
    adapted.save_pretrained(tmp_path)
    with running(checkpoint, enable_lora=True, max_lora_rank=8) as engine:
        found = engine.next_logprobs(PROMPTS, lora_request=LoRARequest("a", 1, str(tmp_path)))
        without = engine.next_logprobs(PROMPTS)
    expected = models.next_logprobs(adapted)
    assert divergence(expected, found) < models.TOLERANCE["w4a16"]
    assert divergence(expected, without) > 100 * models.TOLERANCE["w4a16"]


@pytest.fixture
def moe_without_kernels(monkeypatch):
    """vLLM's MoE methods create and load their weights on a CPU, but have no kernel to pack for."""
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "engine")
    for module in (quark_moe, online_mxfp4, mxfp4):
        no_backend = (Mxfp4MoeBackend.NONE, None)
        monkeypatch.setattr(module, "select_mxfp4_moe_backend", Mock(return_value=no_backend))
    for each in (quark_moe.QuarkOCP_MX_MoEMethod, CompressedTensorsW4A4Mxfp4MoEMethod):
        monkeypatch.setattr(each, "process_weights_after_loading", lambda *_: None)


def experts_of(engine):
    (experts,) = (layer for layer in engine.model.modules() if isinstance(layer, RoutedExperts))
    return experts


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, quark_moe.QuarkOCP_MX_MoEMethod),
        ({"ignore": ["self_attn"]}, quark_moe.QuarkOCP_MX_MoEMethod),
        ({"format_name": "compressed-tensors"}, CompressedTensorsW4A4Mxfp4MoEMethod),
        (None, online_mxfp4.Mxfp4OnlineMoEMethod),
    ],
)
def test_a_deepseek_checkpoint_loads_with_its_experts_left_to_vllm(
    deepseek, moe_without_kernels, monkeypatch, options, kind
):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a4")
    converted = deepseek.converted(scheme="w4a4", **options or {})
    with running(deepseek.source if options is None else converted) as engine:
        assert type(experts_of(engine).quant_method) is kind
        models.assert_same_layers(engine, load_model(converted))


def test_float_experts_that_vllm_cannot_quantize_here_are_announced(deepseek, logged, monkeypatch):
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "engine")
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    with running(deepseek.source) as engine:
        assert isinstance(experts_of(engine).quant_method, UnquantizedFusedMoEMethod)
    assert any("leaves the MoE experts unquantized" in line for line in logged)


@pytest.mark.parametrize("rotate", [False, True])
def test_latent_attention_recovers_the_weight_that_it_folds(deepseek, moe_without_kernels, rotate):
    checkpoint = deepseek.converted(scheme="w4a4", format_name="compressed-tensors", rotate=rotate)
    with running(checkpoint) as engine:
        layer = engine.model.model.layers[1].self_attn.kv_b_proj
        found = get_and_maybe_dequant_weights(layer, torch.bfloat16).float()
    weight = load_model(checkpoint).model.layers[1].self_attn.kv_b_proj.dequantize()
    expected = rotate_blocks(weight) if rotate else weight
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_latent_attention_folds_an_fp8_weight_too(deepseek, format_name):
    checkpoint = deepseek.converted(format_name=format_name, scheme_for=(("0.self_attn", "fp8"),))
    with running(checkpoint) as engine:
        layer = engine.model.model.layers[0].self_attn.kv_b_proj
        found = get_and_maybe_dequant_weights(layer, torch.bfloat16).float()
    tensors, name = read_tensors(checkpoint), "model.layers.0.self_attn.kv_b_proj.weight"
    expected = tensors[name].float() * tensors[f"{name}_scale"].view(-1, 1)
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)
