"""An engine's block of experts on our kernels: create, cut each tensor for this rank, pack, run.

The engines' own loaders cut codes and scales apart wherever a rank's share ends inside a block,
and each knows only some of the layouts. So our parameters have a loader of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mxfp4_linear import ops
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES, NAN_SCALE, quantize
from mxfp4_linear.integrations.serving import EngineLogger, load_check
from mxfp4_linear.integrations.serving.block import ExpertsBlock
from mxfp4_linear.integrations.serving.linear import (
    Store,
    announce_kernels,
    checkpoint_bytes,
    largest_input_scale,
)
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.kernels.dispatch import execute, planning
from mxfp4_linear.kernels.dispatch.warmup import CallSettings, prepare_all
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Routing
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

FIRST, SECOND = "w13", "w2"  # the engines' names for the stack of gate and up, and that of down
CODES, SCALES, BIAS, INPUT_SCALE = "codes", "scales", "bias", "input scale"
_INPUTS_PER_ELEMENT = {CODES: 2, SCALES: BLOCK_SIZE}


@dataclass
class ServedExperts:
    """One block's settings. Its tensors stay parameters of the engine's layer."""

    block: ExpertsBlock
    stored: LayerFormat
    name: str
    bias_name: str
    input_scale_name: str = "input_scale"
    scales_name: str = "weight_scale"
    spreads: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        scheme, _, has_input_scale, rotate = self.stored
        self.operation = Operation(
            scheme,
            rotate,
            static_scale=has_input_scale and scheme.scales_tokens,
            activation=self.block.activation,
            weighs_input=self.block.weighs_input,
        )
        self.suffixes = {CODES: self.stored.codes_name or "weight", SCALES: self.scales_name}
        if self.block.has_bias:
            self.suffixes[BIAS] = self.bias_name
        if has_input_scale:
            self.suffixes[INPUT_SCALE] = self.input_scale_name

    def beat_the_engines(self) -> bool:
        """Whether `tune` has timed ours beside aiter's on this card, and found them faster."""
        block, device = self.block, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        problem = Problem(
            execute.architecture_of(device),
            self.operation,
            tokens=0,
            n=block.width,
            k=block.hidden,
            dtype=block.dtype,
            bias_dtype=block.dtype if block.has_bias else None,
            routing=Routing(block.local_experts, block.top_k),
        )
        return bool(planning.ours_beat_the_engines(problem))

    def unloaded_tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yield each stack's name, role and tensor. Whatever must be loaded but codes is NaN."""
        block = self.block
        for stack in (FIRST, SECOND):
            count, n, k = self._shape_of(stack)
            shapes = {role: [count * n, k // size] for role, size in _INPUTS_PER_ELEMENT.items()}
            shapes |= {BIAS: [count * n], INPUT_SCALE: [count]}
            for role in self.suffixes:
                dtype = {BIAS: block.dtype, INPUT_SCALE: torch.float32}.get(role, torch.uint8)
                tensor = torch.zeros(block.local_experts, *shapes[role], dtype=dtype)
                for half in range(count if role != CODES else 0):
                    unloaded = NAN_SCALE if role == SCALES else torch.nan
                    self._place(tensor, stack, role, half).fill_(unloaded)
                yield stack, role, tensor

    def parameter_name(self, stack: str, role: str) -> str:
        return f"{stack}_{self.suffixes[role]}"

    def load(
        self,
        layer: Any,
        stack: str,
        role: str,
        loaded: torch.Tensor,
        slot: int | None,
        shard_id: str | None,
    ) -> list[tuple[str, int]]:
        """Load one expert's tensor, or all of this rank's if `slot` is None.

        `shard_id` is the engines' name for the projection. Without one the tensor is cut already.
        Return the parameters and the halves that were filled.
        """
        filled = []
        with naming(self.name):
            experts = slice(None) if slot is None else slice(slot, slot + 1)
            loaded = loaded if slot is None else loaded[None]
            for each, tensor in self._as_stored(layer, stack, role, loaded).items():
                target = self._tensor(layer, stack, each)[experts]
                for half, whole in self._split(tensor, stack, each, shard_id):
                    source = whole if shard_id is None else self._cut(whole, stack, each)
                    _copy(self._place(target, stack, each, half), source, f"{stack} {each}")
                    filled.append((self.parameter_name(stack, each), half))
        return filled

    def pack(self, layer: Any, store: Store, logger: EngineLogger) -> None:
        """Turn the plain stacks into the kernels' layout, with gate and up each contiguous."""
        for stack in (FIRST, SECOND):
            plain = (self._plain_halves(layer, stack, role) for role in (CODES, SCALES))
            with naming(self.name):
                halves = list(map(PackedWeight.from_plain_stack, *plain))
            self.spreads[stack] = max(half.spread for half in halves)
            for index, suffix in enumerate(self._packed_suffixes):
                tensors = [half.tensors[index] for half in halves]
                store(layer, f"{stack}_{suffix}", torch.stack(tensors))
            if BIAS in self.suffixes:
                store(layer, f"{stack}_own_bias", self._own_bias(layer, stack))
            if self.operation.static_scale:
                scales = self._tensor(layer, stack, INPUT_SCALE)
                largest = largest_input_scale(self.name, scales, logger)
                store(layer, f"{stack}_static_scale", largest)

    def unpack(self, layer: Any, store: Store) -> None:
        """Go back to the plain layout, so that more weights can be loaded."""
        for stack in (FIRST, SECOND):
            plain = [half.to_plain() for half in self._packed_halves(layer, stack)]
            for role, *halves in zip((CODES, SCALES), *plain, strict=True):
                store(layer, self.parameter_name(stack, role), torch.cat(halves, dim=1))

    def packed_experts(self, layer: Any) -> PackedExperts:
        no_gate: list[Any] = [None] * (2 - self.block.halves)
        fields = no_gate.copy()
        fields += [*self._packed_halves(layer, FIRST), *self._packed_halves(layer, SECOND)]
        if BIAS in self.suffixes:
            fields += [*no_gate, *layer.w13_own_bias.unbind(), layer.w2_own_bias[0]]
        return PackedExperts(*fields)

    def apply(
        self, layer: Any, x: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Return this rank's part of the sum. A slot of -1 adds nothing."""
        experts = self.packed_experts(layer)
        # In the types that `warm_up` compiled for, which are those of the GPU routers.
        return ops.experts(x, experts, slots.int(), weights.float(), self.operation, self.name)

    def warm_up(
        self, layer: Any, logger: EngineLogger, max_tokens: int = TOKEN_BUCKETS[-1]
    ) -> None:
        block = self.block
        routing = Routing(block.local_experts, block.top_k, torch.int32, torch.float32)
        call = CallSettings.of_experts(
            block.dtype, self.packed_experts(layer), self.operation, routing
        )
        with naming(self.name):
            plans = prepare_all([call], max_tokens)
        announce_kernels(logger, plans, self.operation, call.weight.codes.device, "experts in ")

    @property
    def _packed_suffixes(self) -> tuple[str, str, str]:
        return self.suffixes[CODES], self.suffixes[SCALES], "weight_row_ranges"

    def _packed_halves(self, layer: Any, stack: str) -> list[PackedWeight]:
        _, n, k = self._shape_of(stack)
        halves = [getattr(layer, f"{stack}_{suffix}").unbind() for suffix in self._packed_suffixes]
        scale = getattr(layer, f"{stack}_static_scale") if self.operation.static_scale else None
        return [
            PackedWeight(codes, scales, ranges, n, k, self.spreads[stack], scale)
            for codes, scales, ranges in zip(*halves, strict=True)
        ]

    def _own_bias(self, layer: Any, stack: str) -> torch.Tensor:
        bias = torch.stack(self._plain_halves(layer, stack, BIAS))
        if bias.isnan().any():
            raise load_check.not_loaded(self.name, "no bias was loaded for some of its experts")
        # The ranks' results are summed, so only one may add down's bias.
        return bias.zero_() if stack == SECOND and self.block.tp_rank else bias

    def _plain_halves(self, layer: Any, stack: str, role: str) -> tuple[torch.Tensor, ...]:
        return self._tensor(layer, stack, role).chunk(self._shape_of(stack)[0], dim=1)

    def _tensor(self, layer: Any, stack: str, role: str) -> torch.Tensor:
        return getattr(layer, self.parameter_name(stack, role)).data

    def _shape_of(self, stack: str) -> tuple[int, int, int]:
        """Return how many projections the stack holds, and their N and K."""
        block = self.block
        if stack == FIRST:
            return block.halves, block.width, block.hidden
        return 1, block.hidden, block.width

    def _as_stored(
        self, layer: Any, stack: str, role: str, loaded: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        if role not in _INPUTS_PER_ELEMENT:
            return {role: loaded}
        if self.stored.codes_name:
            # DeepSeek-V4's codes are signed bytes. True INT8 weights would not fit the shapes.
            if role == CODES and loaded.dtype == torch.int8:
                loaded = loaded.view(torch.uint8)
            if role == SCALES and loaded.dtype in FLOAT_DTYPES:  # SGLang decodes MiMo's
                loaded = _exponents(loaded)
            return {role: checkpoint_bytes(loaded).flatten(2)}  # gpt-oss keeps blocks apart
        codes, scales = quantize(loaded.to(self._tensor(layer, stack, CODES).device))
        return {CODES: codes, SCALES: scales}

    def _split(
        self, tensor: torch.Tensor, stack: str, role: str, shard_id: str | None
    ) -> list[tuple[int, torch.Tensor]]:
        """Return the halves that a checkpoint's tensor fills, with its values for each."""
        if stack == SECOND or not self.block.is_interleaved:
            return [(int(shard_id == "w3"), tensor)]
        return [(half, tensor if role == INPUT_SCALE else tensor[:, half::2]) for half in (0, 1)]

    def _cut(self, source: torch.Tensor, stack: str, role: str) -> torch.Tensor:
        if role == INPUT_SCALE or (stack, role) == (SECOND, BIAS):
            return source
        axis, step = (1, 1) if stack == FIRST else (2, _INPUTS_PER_ELEMENT[role])
        share, size = self.block.share, self.block.intermediate
        if source.shape[axis] * step != size:
            raise MXFP4Error(
                f"the checkpoint's {stack} {role} have shape {list(source.shape[1:])}, which does "
                f"not fit the config's intermediate size of {size}"
            )
        return source.narrow(axis, share.start // step, len(share) // step)

    def _place(self, target: torch.Tensor, stack: str, role: str, half: int) -> torch.Tensor:
        """Return the view of a parameter that one projection fills, without the padding."""
        size = len(self.block.share)
        if role == INPUT_SCALE:
            return target[:, half]
        if stack == FIRST:
            return target.narrow(1, half * self.block.width, size)
        return target if role == BIAS else target.narrow(2, 0, size // _INPUTS_PER_ELEMENT[role])


def _exponents(scales: torch.Tensor) -> torch.Tensor:
    exponents = scales.to(torch.float8_e8m0fnu)
    if not exponents.to(scales.dtype).equal(scales):
        raise MXFP4Error("its scales are not powers of two, so these experts are not MXFP4")
    return exponents


def _copy(target: torch.Tensor, source: torch.Tensor, what: str) -> None:
    source = source.flatten() if target.ndim == 1 else source
    if source.shape != target.shape:
        raise MXFP4Error(
            f"the checkpoint's {what} have shape {list(source.shape)}, where the config implies "
            f"{list(target.shape)}"
        )
    target.copy_(source)
