"""The memory that calibration needs, from the shapes alone."""

import re
from collections import defaultdict
from typing import NamedTuple

from mxfp4_linear.calibration import experts
from mxfp4_linear.calibration.data.sampling import Sampling
from mxfp4_linear.calibration.job import batch_tokens
from mxfp4_linear.calibration.methods import fisher
from mxfp4_linear.calibration.pipeline import TOKENS_AT_ONCE
from mxfp4_linear.calibration.whole_models import bytes_to_generate, parameters
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.recipe.architectures import EXPERT_NAME, fused_name, role_of, stated_size

_FLOAT32, _BFLOAT16 = 4, 2
# How many matrices are alive at once as one group of layers is fitted: of K x K, and of N x K.
_HESSIANS, _WEIGHTS = 9, 9
_ACTIVATIONS = 4  # copies of each layer's inputs and outputs, as a batch passes forward and back
_LOGITS, _GRADIENTS, _STATES = 4, 3, 6  # likewise; the last are the hidden states of two streams
_SLACK = 1.25  # for what allocators keep
_BLOCK = re.compile(r"(.*?\.)??\d+\.")


class Memory(NamedTuple):
    """Estimates, in bytes, beyond what Python and torch take. A CPU needs the sum."""

    tokens: int
    device: int  # to fit a block
    host: int
    to_generate: tuple[int, int] | None  # at least, in float and in MXFP4, unless text is given


def memory_needed(sampling: Sampling, plan: ConversionPlan, device_type: str) -> Memory:
    source, config = plan.source, plan.source.checkpoint.text_config
    blocks: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)  # groups that read one input
    for name, layer in source.layers.items():
        if block := _BLOCK.match(name):
            group = fused_name(name)
            if expert := EXPERT_NAME.fullmatch(name):
                group = f"{group}.{expert['index']}.{role_of(name).fused or 'down'}"
            n, k = layer.shape
            blocks[block[0]][group] = n + blocks[block[0]].get(group, (0, k))[0], k
    sizes = {prefix: sum(n * k for n, k in groups.values()) for prefix, groups in blocks.items()}
    hidden = stated_size(config, "width") or min(k for g in blocks.values() for _, k in g.values())
    vocabulary, tokens = stated_size(config, "vocabulary") or 0, sampling.all_tokens
    batch, measured = batch_tokens(TOKENS_AT_ONCE, device_type), min(tokens, fisher.TOKENS)
    logits = _FLOAT32 * _LOGITS * min(batch // 2, tokens) * vocabulary

    def needs(prefix: str) -> tuple[int, int]:
        """On the device, and what may wait on the host."""
        dense = [shape for name, shape in blocks[prefix].items() if not EXPERT_NAME.match(name)]
        routed = [shape for name, shape in blocks[prefix].items() if EXPERT_NAME.match(name)]
        chosen = (stated_size(config, "chosen experts") or 1) * bool(routed)
        inner = chosen * min((k for _, k in routed), default=0)
        passing = min(batch, tokens) * (sum(map(sum, dense)) + inner + chosen * hidden)
        steps = [
            _ACTIVATIONS * passing,
            *(_HESSIANS * k * k + _WEIGHTS * n * k for n, k in dense + routed),
            *(_GRADIENTS * measured * n // 2 for n, _ in dense),
            *(experts.floats_at_once(*e, len(routed) // 2, device_type) for e in set(routed)),
        ]
        recorded = tokens * (sum(k for _, k in dense) + 2 * hidden + inner)
        waiting = max(recorded, measured * sum(n for n, _ in dense))
        held = sizes[prefix] + max(steps) + tokens * hidden * bool(routed)
        return _FLOAT32 * held, _BFLOAT16 * waiting

    device, waiting = map(max, zip(*map(needs, blocks), strict=True))
    if device_type != "cpu":
        device = max(device, _FLOAT32 * vocabulary * hidden + logits // 2)
    around = _FLOAT32 * (parameters(source) - sum(sizes.values()))
    host = around + max(logits, waiting + _FLOAT32 * _STATES * tokens * hidden)
    forms = bytes_to_generate(source, False), bytes_to_generate(source, True)
    return Memory(
        tokens, int(_SLACK * device), int(_SLACK * host), None if sampling.corpus else forms
    )
