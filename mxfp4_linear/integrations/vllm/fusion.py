"""An Inductor pass that fuses our layers with the RMSNorm before them and the SiLU after them.

It runs after vLLM's own fusions, on each piece of the graph between two attention layers, while a
norm is still one operator. A step is taken in only if nothing else reads what lies between, so
LoRA, which reads a layer's input and adds to its output, leaves that layer unfused. Every layer
gets the op below, because a server's larger steps run outside CUDA graphs and wait for the host.
"""

import inspect
import json
import operator
import os
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.fusion import SILU, steps_of, warm_up_fused, why_not_fused
from mxfp4_linear.integrations.serving.settings import (
    EXPERTS_VARIABLE,
    SCHEME_VARIABLE,
    fusion_is_on,
)
from mxfp4_linear.integrations.vllm import graphs
from mxfp4_linear.integrations.vllm.linear import logger
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.dispatch.execute import BACKEND_VARIABLE
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.problem import Fused
from mxfp4_linear.operation import Operation, scheme_named
from mxfp4_linear.ops import calls
from mxfp4_linear.ops.fused import check_fused
from mxfp4_linear.weights.packed import PackedWeight


class _Settings(NamedTuple):
    """The op takes them as one string, since the dispatcher's cost grows with the arguments."""

    n: int
    k: int
    spread: int
    scheme: str
    rotate: bool
    epsilon: float
    is_gated: bool
    max_tokens: int


_warmed_up: dict[tuple[object, ...], tuple[_Settings, Operation]] = {}


def set_up(config: Any) -> None:
    """Add the pass to a worker's config, and to its cache key all that shapes the graph."""
    compilation = config.compilation_config
    passes, slot = compilation.inductor_compile_config, current_platform.pass_key
    if obstacle := _obstacle(compilation, passes.get(slot)):
        logger.info_once(f"{METHOD_NAME} fuses no norms or activations: {obstacle}")
    else:
        passes[slot] = FusionPass(config.scheduler_config.max_num_batched_tokens)
    config.additional_config[METHOD_NAME] = {
        "fusion": None if obstacle else passes[slot].uuid(),
        "scheme": os.environ.get(SCHEME_VARIABLE),
        "experts": os.environ.get(EXPERTS_VARIABLE),  # vLLM's own method pads their input
        "dummy": config.load_config.load_format == "dummy",  # which drops static input scales
    }


def _obstacle(compilation: Any, other_pass: Any) -> str | None:
    if not fusion_is_on():
        return "it is switched off"
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return "vLLM is not compiling the model with its Inductor passes"
    if other_pass is not None and not isinstance(other_pass, FusionPass):
        return "another pass has vLLM's one slot for custom passes"
    return None


class FusionPass(InductorPass):
    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], graphs))
        settings = self.max_tokens, os.environ.get(BACKEND_VARIABLE)
        return str(self.hash_source(*sources, repr(settings)))

    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(
            op="call_function", target=torch.ops.mxfp4_linear.linear.default
        ):
            norm, product = graphs.norm_before(node), graphs.gated_silu_after(node)
            # Everything, or else either side alone, or else nothing.
            choices = (norm, product), (None, product), (norm, None)
            for each in [*filter(any, dict.fromkeys(choices)), (None, None)]:
                if self._fuse(node, *each):
                    break

    def _fuse(self, node: Node, norm: graphs.Norm | None, product: Node | None) -> bool:
        x, bias, *weight, n, k, spread, scheme, rotate, input_scale = graphs.arguments_of(node)
        x, residual, norm_weight, epsilon, total = norm or graphs.Norm(x)
        layer, is_gated = [*weight, input_scale, bias, norm_weight], product is not None
        settings = _Settings(n, k, spread, scheme, rotate, epsilon, is_gated, self.max_tokens)
        if any(isinstance(each, Node) for each in settings):  # Dynamo left it open
            return False
        values: list[Any] = map_arg([x, *layer, residual], graphs.value_of)
        call = _call_of(settings, *values)
        if (norm or is_gated) and (reason := why_not_fused(call, self.max_tokens)):
            logger.info_once(f"{METHOD_NAME} does not fuse {steps_of(call.operation)}: {reason}")
            return False
        with node.graph.inserting_before(node):
            matrix = [-1, call.weight.k]
            x, residual = graphs.reshaped(x, matrix), residual and graphs.reshaped(residual, matrix)
            fused = graphs.call(node.graph, _SERVED, x, *layer, residual, json.dumps(settings))
            for index, old in enumerate((product or node, total)):
                if old is not None:
                    graphs.replace(old, graphs.call(node.graph, operator.getitem, fused, index))
        return True


def _served_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_ranges: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    residual: Tensor | None,
    settings: str,
) -> list[Tensor]:
    """`ops.fused_linear`, with its checks done once for each kind of call."""
    shape = x.shape
    # All that those checks look at, but the token count.
    kind = (
        (settings, x.dtype, x.device, len(shape), shape[-1], input_scale is None),
        (codes.device, codes.shape, scales.shape, row_ranges.shape),
        bias is None or (bias.dtype, bias.device, bias.shape),
        norm_weight is None or (norm_weight.dtype, norm_weight.device, norm_weight.shape),
        residual is None or (residual.dtype, residual.device, residual.shape == shape),
    )
    if (known := _warmed_up.get(kind)) is None:
        tensors = x, codes, scales, row_ranges, input_scale, bias, norm_weight, residual
        known = _warmed_up[kind] = _check_and_warm_up(_Settings(*json.loads(settings)), *tensors)
    (n, k, spread, _, _, epsilon, is_gated, _), operation = known
    weight = PackedWeight(codes, scales, row_ranges, n, k, spread, input_scale)
    if norm_weight is None and not is_gated:
        return [execute.run(x, weight, bias, operation)]
    fused = Fused(None, None, norm_weight, epsilon, residual)
    y, total = execute.run_fused(x, weight, bias, operation, fused)
    return [y] if total is None else [y, total]


def _check_and_warm_up(settings: _Settings, x: Tensor, *others: Any) -> tuple[_Settings, Operation]:
    """Prepare every token count. This happens in vLLM's profile run.

    The pass could not do it: it does not run when vLLM loads a graph from its cache.
    """
    call, (norm_weight, residual) = _call_of(settings, x, *others), others[-2:]
    calls.check_op_tensors(x, call.weight)
    fused = Fused(None, None, norm_weight, settings.epsilon, residual)
    check_fused(x, call.weight, call.bias, call.operation, fused, METHOD_NAME)
    if settings.is_gated or norm_weight is not None:  # plain layers were prepared as they loaded
        warm_up_fused(call, settings.max_tokens, logger)
    return settings, call.operation


def _served_shapes(x: Tensor, *arguments: Any) -> list[Tensor]:
    residual, settings = arguments[-2], _Settings(*json.loads(arguments[-1]))
    y = x.new_empty((x.shape[0], settings.n // 2 if settings.is_gated else settings.n))
    return [y] if residual is None else [y, x.new_empty(x.shape)]


# As vLLM registers its own ops. `custom_op` would wrap each call for autograd and Dynamo, which
# have both finished before the pass runs.
_library = torch.library.Library("mxfp4_linear", "FRAGMENT")
_library.define("served_linear" + torch.library.infer_schema(_served_linear, mutates_args=()))
_library.impl("served_linear", _served_linear, "CompositeExplicitAutograd")
torch.library.register_fake("mxfp4_linear::served_linear", _served_shapes, lib=_library)
_SERVED = torch.ops.mxfp4_linear.served_linear.default


def _call_of(settings: _Settings, x: Tensor, *tensors: Any) -> CallSettings:
    codes, scales, row_ranges, input_scale, bias, norm_weight, residual = tensors
    operation = Operation(
        scheme_named(settings.scheme),
        settings.rotate,
        activation=SILU if settings.is_gated else None,
        norm=norm_weight is not None,
        residual=residual is not None,
    )
    weight = PackedWeight(codes, scales, row_ranges, *settings[:3], input_scale)
    return CallSettings(x.dtype, weight, bias, operation.with_scale(input_scale))
