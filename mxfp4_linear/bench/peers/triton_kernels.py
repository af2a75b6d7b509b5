"""triton_kernels 3.5, vLLM's choice for gpt-oss on Hopper, prepared and called as vLLM does."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
from triton_kernels.routing import routing as sort_tokens
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

from mxfp4_linear.bench.shapes import ExpertShape
from mxfp4_linear.bench.workloads import Call, Choices, ExpertsWorkload, Plain, kept
from mxfp4_linear.operation import ACTIVATIONS

_NEVER_CHOSEN = -1e4


def experts(
    x: torch.Tensor, gate_up: Plain, down: Plain, routings: list[Choices], copies: int
) -> list[Call]:
    """It is given its tokens already sorted, and fuses gpt-oss's activation, its only one."""
    update_opt_flags_constraints({"split_k": 1})
    gpt_oss = ACTIVATIONS["gpt-oss"]
    specs = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
    swiglu = FusedActivation(specs, (gpt_oss.alpha, gpt_oss.limit), 2)

    def bind(block: tuple[Any, ...], routing: Choices) -> Call:
        first, first_scales, second, second_scales = block
        logits = routing.weights.new_full((len(x), len(down.packed)), _NEVER_CHOSEN)
        logits.scatter_(1, routing.experts, routing.weights.log())
        data, gather, scatter = sort_tokens(logits, routing.experts.shape[1])

        def call() -> torch.Tensor:
            inner = matmul_ogs(
                x, first, None, data, gather, precision_config=first_scales, fused_activation=swiglu
            )
            return matmul_ogs(
                inner, second, None, data, None, scatter, second_scales, gammas=data.gate_scal
            )

        return call

    return list(map(bind, cycle(_blocks(gate_up, down, copies)), routings))


def compilations(shapes: list[ExpertShape], device: torch.device) -> list[Callable[[], object]]:
    """Triton compiles only when it is called, and one kernel at a time."""

    @torch.inference_mode()
    def call_each() -> None:
        for shape in (each for each in shapes if not each.uneven):
            data = ExpertsWorkload(shape, device)
            experts(data.x, data.gate_up, data.down, data.routings[:1], 1)[0]()

    return [call_each]


@kept
def _blocks(gate_up: Plain, down: Plain, copies: int) -> list[tuple[Any, ...]]:
    alternating = Plain(*(torch.stack(each.chunk(2, 1), 2).flatten(1, 2) for each in gate_up))
    return [(*_swizzled(alternating), *_swizzled(down)) for _ in range(copies)]


def _swizzled(weight: Plain) -> tuple[Any, Any]:
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    codes = convert_layout(wrap_torch_tensor(weight.packed.mT, dtype=FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    padded = F.pad(weight.scales, (0, -weight.scales.shape[-1] % 4))
    scales = convert_layout(wrap_torch_tensor(padded.mT), kind, **options)
    return codes, PrecisionConfig(weight_scale=scales)
