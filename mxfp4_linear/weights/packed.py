"""A weight as the kernels read it: checked, padded and preshuffled."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import (
    BLOCK_SIZE,
    FLOAT8_MAX,
    NAN_SCALE,
    check_width,
    checked_bytes,
    code_values,
    row_slices,
    scale_values,
)
from mxfp4_linear.intmath import round_up
from mxfp4_linear.weights import layout

# Whole scale tiles, so that no kernel masks its weight loads. aiter's assembly needs this K too.
N_MULTIPLE = layout.SCALE_TILE_ROWS
K_MULTIPLE = layout.SCALE_TILE_BLOCKS * BLOCK_SIZE

# The largest weights, up to 6 * 2^127, overflow float32 and bfloat16, but a quarter of any weight
# is exact in both. Kernels that decode to those types decode quarters and multiply the sum by this.
HEADROOM = 4.0


class ScaleSpread(IntEnum):
    """How far apart the scales of one row's non-zero blocks lie, and so which types hold it."""

    FITS_FLOAT8 = 0  # within 2^14
    FITS_FLOAT16 = 1  # within 2^24
    FITS_BFLOAT16 = 2  # further apart, but none above byte 128
    EXTREME = 3


class PackedWeight(NamedTuple):
    """The one copy of a layer's weights. Padding is zero in every tensor.

    In a stack of experts each tensor has one more dimension in front, and is contiguous.
    """

    codes: torch.Tensor  # uint8 [N up to 32, (K up to 256) / 2], preshuffled
    scales: torch.Tensor  # uint8 [N up to 256, (K up to 256) / 32], preshuffled
    row_ranges: torch.Tensor  # uint8 [N up to 32, 2]: each row's top scale byte and its ScaleSpread
    n: int
    k: int
    # The widest spread of any row. It only steers dispatch: a kernel that relies on a narrow spread
    # reads `row_ranges` too, because a captured graph may outlive the weights it was captured with.
    spread: int
    input_scale: torch.Tensor | None = None  # float32 [1], where the checkpoint fixes it

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], n: int, k: int, spread: int) -> "PackedWeight":
        """Undo `tensors`."""
        return cls(tensors[0], tensors[1], tensors[2], n, k, spread, *tensors[3:])

    @classmethod
    def zeros(
        cls, n: int, k: int, device: torch.device | str | None = None, stack: tuple[int, ...] = ()
    ) -> "PackedWeight":
        """`stack` is `(E,)` for a stack of experts."""
        check_width(k)
        if n < 0:
            raise MXFP4Error(f"N (out_features) is {n}; it cannot be negative")
        with torch.inference_mode(False):  # keeps a version counter, which notices reloads
            codes, scales, row_ranges = (
                torch.zeros((*stack, *shape), dtype=torch.uint8, device=device)
                for shape in buffer_shapes(n, k)
            )
        return cls(codes, scales, row_ranges, n, k, int(ScaleSpread.FITS_FLOAT8))

    @classmethod
    def from_plain(
        cls, packed: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> "PackedWeight":
        """Copy codes `[N, K/2]` and scales `[N, K/32]`, as `quantize` returns them."""
        return cls._from_plain(packed, scales, input_scale, ("N", "K/2"))

    @classmethod
    def from_plain_stack(
        cls, packed: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> "PackedWeight":
        """The same for E experts, with one input scale for each or one for all."""
        return cls._from_plain(packed, scales, input_scale, ("E", "N", "K/2"))

    @classmethod
    def _from_plain(
        cls,
        packed: torch.Tensor,
        scales: torch.Tensor,
        input_scale: torch.Tensor | None,
        axes: tuple[str, ...],
    ) -> "PackedWeight":
        packed, scales = checked_bytes(packed, scales)
        if packed.ndim != len(axes):
            shape = list(packed.shape)
            raise MXFP4Error(f"packed weights have shape {shape}, not [{', '.join(axes)}]")
        stack = packed.shape[:-2]
        weight = cls.zeros(packed.shape[-2], packed.shape[-1] * 2, packed.device, stack)
        if input_scale is not None:
            input_scale = _checked_input_scale(input_scale, stack, packed.device)
        if packed.is_meta or packed.numel() == 0:
            return weight._replace(input_scale=input_scale)
        if stack:
            for index in range(len(packed)):
                with naming(f"expert {index}"):
                    weight.expert(index)._fill(packed[index], scales[index])
        else:
            weight._fill(packed, scales)
        return weight._replace(spread=int(weight.row_ranges[..., 1].max()), input_scale=input_scale)

    def _fill(self, packed: torch.Tensor, scales: torch.Tensor) -> None:
        _refuse_nan_scales(scales)
        self.scales.copy_(layout.preshuffle_scales(scales))
        for part in row_slices(self.n, self.k // 8, packed.device, N_MULTIPLE):
            padded = layout.pad_to_multiples(packed[part], N_MULTIPLE, K_MULTIPLE // 2)
            self.codes[part.start : part.start + len(padded)] = layout.preshuffle_weight(padded)
            self.row_ranges[part] = _row_ranges(padded[: part.stop - part.start], scales[part])

    @property
    def tensors(self) -> list[torch.Tensor]:
        held = [self.codes, self.scales, self.row_ranges]
        return held if self.input_scale is None else [*held, self.input_scale]

    def expert(self, index: int) -> "PackedWeight":
        """Return a view of one weight of a stack."""
        return self.of([tensor[index] for tensor in self.tensors], self.n, self.k, self.spread)

    @property
    def half_rows(self) -> int:
        if self.n % (2 * N_MULTIPLE):
            raise MXFP4Error(
                f"a weight of {self.n} rows cannot be fused as gate and up, "
                f"which need a multiple of {N_MULTIPLE} rows each"
            )
        return self.n // 2

    def halves(self) -> tuple["PackedWeight", "PackedWeight"]:
        """Return views of the gate's rows and of up's, for a fused call.

        Their scales end with their last row, so a kernel reads no scale past N up to 32.
        """
        n = self.half_rows
        codes, scales, ranges, _, *rest = self
        return (
            PackedWeight(codes[:n], scales[:n], ranges[:n], n, *rest),  # type: ignore[arg-type]
            PackedWeight(codes[n:], scales[n : 2 * n], ranges[n:], n, *rest),  # type: ignore[arg-type]
        )

    def to_plain(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return new tensors with the bytes that `from_plain` or `from_plain_stack` was given."""
        if self.codes.ndim == 3:
            plain = (self.expert(index).to_plain() for index in range(len(self.codes)))
            packed, scales = map(torch.stack, zip(*plain, strict=True))
            return packed, scales
        return (
            layout.unshuffle_weight(self.codes, self.n, self.k).clone(),
            layout.unshuffle_scales(self.scales, self.n, self.k),
        )

    def overwrite(self, source: "PackedWeight") -> "PackedWeight":
        """Copy `source` into this weight's storage, so that captured graphs follow it.

        The input scale stays if `source` has none, and is new memory if this weight has none.
        """
        if (source.n, source.k) != (self.n, self.k):
            raise MXFP4Error(
                f"cannot load weights of N = {source.n}, K = {source.k} "
                f"into a layer of N = {self.n}, K = {self.k}"
            )
        with torch.inference_mode():  # the one mode that may write to tensors of either kind
            for target, values in zip(self.tensors, source.tensors, strict=False):
                target.copy_(values)
        if self.input_scale is None and source.input_scale is not None:
            return self._replace(
                spread=source.spread, input_scale=source.input_scale.to(self.codes.device)
            )
        return self._replace(spread=source.spread)

    def decode_quarters(self, rows: slice) -> torch.Tensor:
        """Return the float32 values of some rows over `HEADROOM`. They start on a tile of 32."""
        tiles = slice(rows.start, round_up(rows.stop, N_MULTIPLE))
        count = rows.stop - rows.start
        codes = code_values(layout.unshuffle_weight(self.codes[tiles], count, self.k))
        scales = scale_values(layout.unshuffle_scales(self.scales[tiles], count, self.k))
        codes.unflatten(1, (-1, BLOCK_SIZE)).mul_(scales.div_(HEADROOM)[..., None])
        return codes


def buffer_shapes(n: int, k: int) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    """Return the shapes of a `PackedWeight`'s codes, scales and row ranges."""
    padded_n, padded_k = round_up(n, N_MULTIPLE), round_up(k, K_MULTIPLE)
    scale_rows = round_up(n, layout.SCALE_ROW_MULTIPLE)
    return (padded_n, padded_k // 2), (scale_rows, padded_k // BLOCK_SIZE), (padded_n, 2)


def _checked_input_scale(
    scale: torch.Tensor, stack: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    count = stack[0] if stack else 1
    scale = torch.as_tensor(scale, device="cpu" if isinstance(scale, float) else None)
    if not scale.is_floating_point() or scale.numel() not in (1, count):
        raise MXFP4Error(
            f"the static input scale is {scale.dtype} of shape {list(scale.shape)}; "
            f"it must be one float{' for each expert, or one for all' if stack else ''}"
        )
    values = scale.detach().float().reshape(-1)
    if not scale.is_meta and not ((values > 0) & (values * FLOAT8_MAX).isfinite()).all():
        raise MXFP4Error(
            "a static input scale is not a positive finite number, so the checkpoint was not "
            "calibrated; leave the scale out to scale each token by itself"
        )
    with torch.inference_mode(False):
        return torch.empty((*stack, 1), dtype=torch.float32, device=device).copy_(
            values.expand(count).view(*stack, 1)
        )


def _refuse_nan_scales(scales: torch.Tensor) -> None:
    if scales.max() == NAN_SCALE:
        row, block = (scales == NAN_SCALE).nonzero()[0].tolist()
        raise MXFP4Error(
            f"scale byte 255, which means NaN, at row {row}, block {block}; "
            "the weights are non-finite or damaged, so quantize them again from their source"
        )


def _row_ranges(padded_codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Blocks of zeros are left out, since tools give them any scale from 0 to 127."""
    halves = padded_codes.view(torch.int64).unflatten(1, (-1, 2))[:, : scales.shape[1]]
    is_zero = ((halves[..., 0] | halves[..., 1]) & 0x7777777777777777) == 0
    top = scales.masked_fill(is_zero, 0).amax(1)
    span = top.int() - scales.masked_fill(is_zero, NAN_SCALE).amin(1)
    spread = (span > 14).byte() + (span > 24).byte() + ((span > 24) & (top > 128)).byte()
    return torch.stack((top, spread), dim=1)
