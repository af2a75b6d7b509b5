"""What calibration would refuse, and the memory that it would need, found without any weights."""

import math
import re
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import Stream, main_stack
from mxfp4_linear.calibration.data.sampling import token_count
from mxfp4_linear.calibration.methods import fisher
from mxfp4_linear.calibration.streamed import Calibration, LazyWeights
from mxfp4_linear.calibration.tracing import TRACED_TOKENS
from mxfp4_linear.calibration.whole_models import with_named_outputs
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.errors import naming
from mxfp4_linear.model.loader.loading import NO_WEIGHTS, build_model
from mxfp4_linear.recipe.architectures import EXPERT_NAME, fused_name

_FLOAT32, _BFLOAT16 = 4, 2
# How many matrices are alive at once as one group of layers is fitted: of K x K, and of N x K.
_HESSIANS, _WEIGHTS = 10, 8


class Memory(NamedTuple):
    """Estimates, in bytes."""

    tokens: int
    device: int  # to fit a block
    host: int
    to_generate: int  # on the device, for the float model; 0 if the text is given


def check_calibration(calibration: Calibration, plan: ConversionPlan) -> None:
    """Read any text that is given, build the model empty, and run all of it but its blocks."""
    calibration.check(plan)
    if calibration.corpus:
        calibration.sequences(plan, NO_WEIGHTS)
    weights = LazyWeights(plan, NO_WEIGHTS)
    model = build_model(plan.source.checkpoint, NO_WEIGHTS, torch.float32, weights.defer)
    with naming(str(plan.source.checkpoint.folder)), torch.no_grad():
        stack = model.get_submodule(main_stack(weights.operations()))
        for module in set(model.modules()) - set(stack.modules()):
            _fill_with_ones(module)
        ids = torch.zeros(1, TRACED_TOKENS, dtype=torch.long)
        Stream(with_named_outputs(model), list(stack.children()), [ids])


def _fill_with_ones(module: nn.Module) -> None:
    """One element stands for each tensor, so this takes no memory."""
    for held in (module._parameters, module._buffers, vars(module)):
        for name, tensor in held.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                value = torch.tensor(tensor.is_floating_point(), dtype=tensor.dtype)
                held[name] = value.expand(tensor.shape)  # type: ignore[assignment]


def memory_needed(calibration: Calibration, plan: ConversionPlan) -> Memory:
    shapes = {layer.name: layer.shape for layer in plan.rewritten}
    blocks, groups, widths = Counter[str](), Counter[str](), {}
    for name, (n, k) in shapes.items():
        blocks[re.sub(r"(\.\d+)\..*", r"\1", name, count=1)] += n * k
        group = name if EXPERT_NAME.fullmatch(name) else fused_name(name)
        groups[group] += n
        widths[group] = k
    dense = {group: k for group, k in widths.items() if not EXPERT_NAME.fullmatch(group)}
    is_generated, hidden = calibration.corpus is None, min(dense.values() or widths.values())
    tokens = token_count(
        calibration.tokens, max(widths.values()), len(dense) < len(widths), is_generated
    )
    fitting = max(_HESSIANS * k * k + _WEIGHTS * groups[group] * k for group, k in widths.items())
    copied = sum(tensor.spec.nbytes for tensor in plan.copied.values())
    streams = tokens * (2 * _FLOAT32 * hidden + _BFLOAT16 * sum(dense.values()) // len(blocks))
    bookmarks = min(tokens, fisher.TOKENS) * _BFLOAT16 * hidden * len(blocks)
    costs = _FLOAT32 * fisher.RANK * sum(groups[group] for group in dense)
    whole = copied + _BFLOAT16 * sum(map(math.prod, shapes.values()))
    device = _FLOAT32 * (max(blocks.values()) + fitting)
    return Memory(tokens, device, copied + costs + max(streams, bookmarks), whole * is_generated)
