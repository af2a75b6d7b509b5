"""An Inductor pass that fuses our layers with the RMSNorm before them and the SiLU after them.

It runs after vLLM's own fusions, on each piece of the graph between two attention layers, while a
norm is still one operator. A step is taken in only if nothing else reads what lies between, so
LoRA, which reads a layer's input and adds to its output, leaves that layer unfused. Every layer
gets the op below, because a server's larger steps run outside CUDA graphs and wait for the host.
"""

import inspect
import operator
import os
import sys
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from mxfp4_linear import ops
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.fusion import SILU, steps_of, warm_up_fused, why_not_fused
from mxfp4_linear.integrations.serving.settings import (
    EXPERTS_VARIABLE,
    SCHEME_VARIABLE,
    fusion_is_on,
)
from mxfp4_linear.integrations.vllm import graphs
from mxfp4_linear.integrations.vllm.linear import logger
from mxfp4_linear.kernels.dispatch.execute import BACKEND_VARIABLE
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.operation import Operation, scheme_named
from mxfp4_linear.ops import calls
from mxfp4_linear.weights.packed import PackedWeight

_warmed_up: dict[tuple[object, ...], Operation] = {}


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
        x, bias, *weight, scheme, rotate, input_scale = graphs.arguments_of(node)
        x, residual, norm_weight, epsilon, total = norm or graphs.Norm(x)
        layer = [*weight, input_scale, bias, scheme, rotate, norm_weight, epsilon]
        is_gated = product is not None
        values: list[Any] = map_arg([x, *layer, residual, is_gated], graphs.value_of)
        call = _call_of(*values)
        if (norm or is_gated) and (reason := why_not_fused(call, self.max_tokens)):
            logger.info_once(f"{METHOD_NAME} does not fuse {steps_of(call.operation)}: {reason}")
            return False
        with node.graph.inserting_before(node):
            matrix = [-1, call.weight.k]
            x, residual = graphs.reshaped(x, matrix), residual and graphs.reshaped(residual, matrix)
            fused = graphs.call(node.graph, _SERVED, x, *layer, residual, is_gated, self.max_tokens)
            for index, old in enumerate((product or node, total)):
                if old is not None:
                    graphs.replace(old, graphs.call(node.graph, operator.getitem, fused, index))
        return True


def _served_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_ranges: Tensor,
    n: int,
    k: int,
    spread: int,
    input_scale: Tensor | None,
    bias: Tensor | None,
    scheme: str,
    rotate: bool,
    norm_weight: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    is_gated: bool,
    max_tokens: int,
) -> list[Tensor]:
    """`ops.fused_linear`, whose first call, in vLLM's profile run, prepares every token count.

    The pass could not do that: it does not run when vLLM loads a graph from its cache.
    """
    weight = PackedWeight(codes, scales, row_ranges, n, k, spread, input_scale)
    calls.check_op_tensors(x, weight)
    absent = input_scale is None, bias is None, norm_weight is None, residual is None
    kind = x.device, x.dtype, n, k, spread, scheme, rotate, is_gated, max_tokens, absent
    is_fused = is_gated or norm_weight is not None
    if (operation := _warmed_up.get(kind)) is None:
        call = _call_of(x, *weight, bias, scheme, rotate, norm_weight, epsilon, residual, is_gated)
        if is_fused:  # the plain layers were prepared as they were loaded
            warm_up_fused(call, max_tokens, logger)
        operation = _warmed_up[kind] = call.operation.with_scale(input_scale)
    if not is_fused:
        return [ops.linear(x, weight, bias, operation)]
    y, total = ops.fused_linear(
        x, weight, bias, operation, norm_weight=norm_weight, epsilon=epsilon, residual=residual
    )
    return [y] if total is None else [y, total]


def _served_shapes(x: Tensor, *arguments: Any) -> list[Tensor]:
    _, _, _, n, *_, residual, is_gated, _ = arguments
    y = x.new_empty((x.shape[0], n // 2 if is_gated else n))
    return [y] if residual is None else [y, x.new_empty(x.shape)]


# As vLLM registers its own ops. `custom_op` would wrap each call for autograd and Dynamo, which
# have both finished before the pass runs.
_library = torch.library.Library("mxfp4_linear", "FRAGMENT")
_library.define("served_linear" + torch.library.infer_schema(_served_linear, mutates_args=()))
_library.impl("served_linear", _served_linear, "CompositeExplicitAutograd")
torch.library.register_fake("mxfp4_linear::served_linear", _served_shapes, lib=_library)
_SERVED = torch.ops.mxfp4_linear.served_linear.default


def _call_of(x: Tensor, *arguments: Any) -> CallSettings:
    *weight, bias, scheme, rotate, norm_weight, _, residual, is_gated = arguments
    operation = Operation(
        scheme_named(scheme),
        rotate,
        activation=SILU if is_gated else None,
        norm=norm_weight is not None,
        residual=residual is not None,
    )
    return CallSettings(x.dtype, PackedWeight(*weight), bias, operation)
