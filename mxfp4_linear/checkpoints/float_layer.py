"""A weight on disk that is read as floats, whether it is stored so or has to be decoded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.encodings import Encoding
from mxfp4_linear.checkpoints.encodings.fp8 import Fp8
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor, row_ranges
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import FLOAT_DTYPES


@dataclass(frozen=True)
class FloatLayer:
    """An `[N, K]` weight."""

    name: str
    stored: StoredTensor
    encoding: Encoding | None = None
    bias: StoredTensor | None = None
    transposed: bool = False  # stored as [K, N]
    outputs: range | None = None  # set where the stored matrix also holds another layer's

    @property
    def shape(self) -> tuple[int, int]:
        n, k = self._stored_shape[:: -1 if self.transposed else 1]
        return n if self.outputs is None else len(self.outputs), k

    @property
    def tensor_names(self) -> set[str]:
        """The checkpoint's tensors that hold it, the bias included."""
        tensors = [*(self.encoding.tensors if self.encoding else [self.stored]), self.bias]
        return {tensor.name for tensor in tensors if tensor}

    @property
    def float_dtype(self) -> torch.dtype:
        """In which it is written if it is left in float."""
        return self.stored.dtype if self.stored.dtype in FLOAT_DTYPES else torch.bfloat16

    @property
    def as_fp8(self) -> Fp8 | None:
        """Its encoding, if those FP8 bytes are all of this layer and nothing else."""
        is_plain = not self.transposed and self.outputs is None
        return self.encoding if is_plain and isinstance(self.encoding, Fp8) else None

    def rows(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        """Return these rows, checked to be finite."""
        outputs = (self.outputs or range(self.shape[0]))[start:stop]
        with naming(self.stored.name):
            if not self._is_read_whole:
                return self._stored_rows(outputs.start, outputs.stop, device)
            whole = self._stored_rows(0, self._stored_shape[0], device)
        rows = whole.T if self.transposed else whole
        return rows[outputs.start : outputs.stop : outputs.step].contiguous()

    def slices(self, device: torch.device | str = "cpu") -> Iterator[torch.Tensor]:
        """Yield the rows from the top, a few megabytes at a time."""
        n, k = self.shape
        item_bytes = torch.float32.itemsize if self.encoding else self.stored.dtype.itemsize
        for start, stop in [(0, n)] if self._is_read_whole else row_ranges(n, k * item_bytes):
            yield self.rows(start, stop, device)

    def changed(self, change: "Change") -> "FloatLayer":
        return FloatLayer(self.name, self.stored, _Changed(self, change), self.bias)

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        return torch.cat(list(self.slices(device)))

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return self.encoding.shape if self.encoding else self.stored.shape

    @property
    def _is_read_whole(self) -> bool:
        return self.transposed or (self.outputs is not None and self.outputs.step > 1)

    def _stored_rows(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        if self.encoding:
            return check_finite(self.encoding.decode(start, stop, device), start)
        return check_finite(self.stored.rows(start, stop).read().to(device), start)


Change = Callable[[torch.Tensor, slice], torch.Tensor]  # of some float32 rows, and which they are


@dataclass(frozen=True)
class _Changed:
    """The `Encoding` of a weight that is worked on as it is read."""

    base: FloatLayer
    change: Change

    @property
    def label(self) -> str:
        return self.base.encoding.label if self.base.encoding else ""

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def tensors(self) -> list[StoredTensor]:
        return self.base.encoding.tensors if self.base.encoding else [self.base.stored]

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        return self.change(self.base.rows(start, stop, device).float(), slice(start, stop))


def checked_slices(tensor: StoredTensor) -> Iterator[torch.Tensor]:
    # Scalars are let through: some models keep infinite clipping bounds in them.
    if not tensor.shape:
        yield tensor.read()
        return
    for start, stop in row_ranges(tensor.shape[0], tensor.row_bytes):
        yield check_finite(tensor.rows(start, stop).read(), start)


def check_finite(values: torch.Tensor, first_row: int = 0) -> torch.Tensor:
    if values.is_meta:
        return values
    # A sum is the quickest pass that a NaN or an Inf cannot slip through. It can also overflow.
    if values.dtype in FLOAT_DTYPES and not values.sum().isfinite() and not values.isfinite().all():
        values = torch.atleast_1d(values)
        row, *rest = (~values.isfinite()).nonzero()[0].tolist()
        raise MXFP4Error(
            f"non-finite value {values[(row, *rest)].item()} at {[first_row + row, *rest]}; "
            "repair the source weights"
        )
    return values
