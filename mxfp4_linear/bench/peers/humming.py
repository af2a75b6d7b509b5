"""Humming, vLLM's first choice for MXFP4 on Hopper, with the plans of its own heuristics."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from humming.forward import may_process_input
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.schema import BaseInputSchema, BaseWeightSchema
from humming.testing.data import generate_moe_tensors
from humming.transform import prepare_layer_config
from humming.tune import get_heuristics_class, get_heuristics_config

from mxfp4_linear.bench.peers.between import experts_call
from mxfp4_linear.bench.shapes import AnyShape, ExpertShape
from mxfp4_linear.bench.workloads import Call, Choices, Layer, Plain, kept
from mxfp4_linear.format import quantize
from mxfp4_linear.intmath import round_up

_WEIGHTS = {"quant_method": "mxfp4"}
_SETTINGS = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "torch_dtype": torch.bfloat16}
# Up to each number of rows, its table of plans has an entry at every multiple of the second.
_TABLE_STEPS = ((2, 1), (8, 4), (1024, 8), (2048, 16), (4096, 32), (16384, 64), (65536, 128))
_LAST_DENSE_ENTRY, _LAST_ENTRY = 8128, 65408


def layers(input_type: str, weight: Plain, tokens: int, copies: int) -> list[Layer]:
    made = _copies(input_type, weight, copies)
    plan = json.dumps(_plan(made[0].humming_config, "dense", tokens))
    return [partial(layer, tuning_config=plan) for layer in made]


def experts(
    input_type: str,
    layout: str,
    x: torch.Tensor,
    gate_up: Plain,
    down: Plain,
    routings: list[Choices],
    copies: int,
) -> list[Call]:
    """It is given its tokens already sorted, which costs an engine at least one more launch."""
    gathers = layout == "indexed"

    def routed(layer: Any, index: torch.Tensor, rows_of_each_input: int) -> Layer:
        plan = _plan(layer.humming_config, layout, index.numel())
        _, offsets, rows, tile_experts, padded_rows = generate_moe_tensors(
            index, layer.num_experts, layout, plan["block_shape"][0]
        )
        return partial(
            layer,
            expert_layout=offsets,
            sorted_ids=rows,
            expert_ids=tile_experts,
            num_tokens_padded=padded_rows,
            top_k=rows_of_each_input,
            valid_shape_m=index.numel(),
            compute_config=json.dumps({"gemm_type": layout}),
            tuning_config=json.dumps(plan),
        )

    def bind(block: tuple[Any, Any], routing: Choices) -> Call:
        first = routed(block[0], routing.experts, routing.experts.shape[1] if gathers else 1)
        return experts_call(first, routed(block[1], routing.experts, 1), x, routing, gathers)

    blocks = zip(*(_copies(input_type, each, copies) for each in (gate_up, down)), strict=True)
    return list(map(bind, cycle(blocks), routings))


def compilations(
    input_type: str, layout: str, shapes: list[AnyShape], device: torch.device
) -> Iterator[Callable[[], object]]:
    """What those shapes will compile, from their sizes alone."""
    weights = BaseWeightSchema.from_config(_WEIGHTS).to_humming_schema(torch.bfloat16)
    inputs = BaseInputSchema.from_config({"quant_method": "humming", "dtype": input_type})
    compute = None if layout == "dense" else json.dumps({"gemm_type": layout})
    gemms, quantizers = set(), {}
    for shape in shapes:
        count, top_k = shape[1:3] if isinstance(shape, ExpertShape) else (None, 1)
        for n, k in shape.layers:
            config = prepare_layer_config(n, k, weights, inputs, count, device=device, **_SETTINGS)
            gemms.add(
                (config.to_str(), compute, json.dumps(_plan(config, layout, shape.m * top_k)))
            )
            for rows in (shape.m, shape.m * top_k):
                overlaps = get_heuristics_class(device).should_use_pdl_for_input(config, rows)
                quantizers[k, overlaps] = config
    yield lambda: _copies(input_type, Plain(*quantize(torch.ones(256, 256, device=device))), 1)
    for (k, overlaps), config in quantizers.items():
        x = torch.zeros(1, k, dtype=torch.bfloat16, device=device)
        yield partial(may_process_input, config, x, use_pdl=overlaps)
    yield from (partial(HummingKernel.prepare_kernels, *gemm, device) for gemm in gemms)


@kept
def _copies(input_type: str, weight: Plain, copies: int) -> list[Any]:
    *stack, n, half_k = weight.packed.shape
    with weight.packed.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=2 * half_k,
            num_experts=stack[0] if stack else None,
            weight_config=dict(_WEIGHTS),
            input_config={"dtype": input_type},
            **_SETTINGS,
        )
    layer.load_from_tensors({"weight": weight.packed, "weight_scale": weight.scales})
    layer.transform()
    return [copy.deepcopy(layer) for _ in range(copies)]


def _plan(config: Any, layout: str, rows: int) -> dict[str, Any]:
    """The one entry of its table that a call would use. Making the whole table takes seconds."""
    rows = min(rows, _LAST_DENSE_ENTRY if layout == "dense" else _LAST_ENTRY)
    step = next(step for most, step in _TABLE_STEPS if rows <= most)
    return get_heuristics_config(config, shape_m=round_up(rows, step), gemm_type=layout)
