"""An Inductor pass that fuses our layers with the RMSNorm before them and the SiLU after them.

It runs after vLLM's own fusions, on each piece of the graph between two attention layers, while a
norm is still one operator. A step is taken in only if nothing else reads what lies between, so
LoRA, which reads a layer's input and adds to its output, leaves that layer as it is.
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
from mxfp4_linear.weights.packed import PackedWeight

_warmed_up: set[tuple[object, ...]] = set()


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
            # Everything, or else either side alone.
            for each in dict.fromkeys([(norm, product), (None, product), (norm, None)]):
                if any(each) and self._fuse(node, *each):
                    break

    def _fuse(self, node: Node, norm: graphs.Norm | None, product: Node | None) -> bool:
        x, bias, *weight, scheme, rotate, input_scale = graphs.arguments_of(node)
        x, residual, norm_weight, epsilon, total = norm or graphs.Norm(x)
        layer = [*weight, input_scale, bias, scheme, rotate, norm_weight, epsilon]
        is_gated = product is not None
        values: list[Any] = map_arg([x, *layer, residual, is_gated], graphs.value_of)
        call = _call_of(*values)
        if reason := why_not_fused(call, self.max_tokens):
            logger.info_once(f"{METHOD_NAME} does not fuse {steps_of(call.operation)}: {reason}")
            return False
        with node.graph.inserting_before(node):
            matrix = [-1, call.weight.k]
            x, residual = graphs.reshaped(x, matrix), residual and graphs.reshaped(residual, matrix)
            fused = graphs.call(node.graph, _FUSED, x, *layer, residual, is_gated, self.max_tokens)
            for index, old in enumerate((product or node, total)):
                if old is not None:
                    graphs.replace(old, graphs.call(node.graph, operator.getitem, fused, index))
        return True


@torch.library.custom_op("mxfp4_linear::served_fused_linear", mutates_args=())
def _fused_op(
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
) -> tuple[Tensor, Tensor]:
    """`ops.fused_linear`, whose first call, in vLLM's profile run, prepares every token count.

    The pass could not do that: it does not run when vLLM loads a graph from its cache.
    """
    weight = codes, scales, row_ranges, n, k, spread, input_scale
    call = _call_of(x, *weight, bias, scheme, rotate, norm_weight, epsilon, residual, is_gated)
    kind = x.device, x.dtype, n, k, spread, bias is None, call.operation, max_tokens
    if kind not in _warmed_up:
        warm_up_fused(call, max_tokens, logger)
        _warmed_up.add(kind)
    y, total = ops.fused_linear(
        x, *call[1:4], norm_weight=norm_weight, epsilon=epsilon, residual=residual
    )
    return y, x.new_empty(0) if total is None else total


@_fused_op.register_fake
def _fused_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, _, n, *_, residual, is_gated, _ = arguments
    y = x.new_empty((x.shape[0], n // 2 if is_gated else n))
    return y, x.new_empty(0 if residual is None else x.shape)


_FUSED = torch.ops.mxfp4_linear.served_fused_linear.default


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
