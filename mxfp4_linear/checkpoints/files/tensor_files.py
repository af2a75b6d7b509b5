"""Safetensors files, read and written a few rows at a time.

The library maps a whole file to read it and holds a whole file to write it. Converting in bounded
memory needs neither to happen, so it only validates here.
"""

import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from mxfp4_linear.checkpoints.files import limits
from mxfp4_linear.errors import MXFP4Error, naming

CONFIG_FILE = "config.json"
UPDATE_PREFIX = ".mxfp4-update-"  # of the folder in which files wait to replace others

LENGTH_BYTES = 8
_LFS_SIGNATURE = b"version https://git-lfs"
_SLICE_BYTES = 1 << 24
_HEADER_ERRORS = (
    *(SafetensorError, ValueError, LookupError),
    *(TypeError, AttributeError, RecursionError, OverflowError),
)

_DTYPE_OF_CODE = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
CODE_OF_DTYPE = {dtype: code for code, dtype in _DTYPE_OF_CODE.items()}


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FileVersion:
    """A file as it was when first seen. Offsets into it mean nothing once it has changed."""

    path: Path
    stamp: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device could be read for ever
            raise MXFP4Error("this is not a regular file")
        return cls(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    @classmethod
    def absent(cls, path: Path) -> "FileVersion":
        """A file of which only the header is known. Its tensors are read onto the meta device."""
        return cls(path, (-1, 0, 0))

    @property
    def size(self) -> int:
        return self.stamp[0]

    def check(self) -> None:
        if not os.path.lexists(self.path) or self.of(self.path) != self:
            raise MXFP4Error(
                "the file changed while it was being read; let its download or copy finish, "
                "and try again"
            )


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor, or some rows of one, lies in a file."""

    name: str  # of the whole tensor
    file: FileVersion
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    step: int = 1  # in rows of the file, from each of its rows to the next

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape)

    @property
    def row_bytes(self) -> int:
        return TensorSpec(self.dtype, self.shape[1:]).nbytes

    def rows(self, start: int, stop: int, step: int = 1) -> "StoredTensor":
        offset = self.offset + start * self.step * self.row_bytes
        shape = (len(range(start, stop, step)), *self.shape[1:])
        return replace(self, offset=offset, shape=shape, step=self.step * step)

    def item(self, index: int) -> "StoredTensor":
        return self.rows(index, index + 1).reshape(*self.shape[1:])

    def reshape(self, *shape: int) -> "StoredTensor":
        return replace(self, shape=shape)

    def read(self) -> torch.Tensor:
        if self.file.size < 0:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        if not self.spec.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        spanned = (self.shape[0] - 1) * self.step + 1 if self.shape else 1
        raw = torch.empty(spanned, self.row_bytes, dtype=torch.uint8, device="cpu")
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            count = file.readinto(raw.numpy().data)
            self.file.check()
            if count != raw.numel():
                raise MXFP4Error("the file became shorter while it was being read")
        return raw[:: self.step].contiguous().view(-1).view(self.dtype).view(self.shape)


def row_ranges(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut rows into ranges that take little memory."""
    step = max(_SLICE_BYTES // row_bytes, 1) if row_bytes else max(rows, 1)
    for start in range(0, rows, step):
        yield start, min(start + step, rows)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong while it is read."""
    with naming(str(path)):
        try:
            yield
        except FileNotFoundError:
            raise MXFP4Error("the file is missing; download or copy it again") from None
        except OSError as error:
            raise MXFP4Error(f"cannot read it: {error.strerror or error}") from None


def is_there(path: Path) -> bool:
    """A broken link counts, so as to be reported, unless an unfinished update left it."""
    return path.exists() or (path.is_symlink() and UPDATE_PREFIX not in str(path.readlink()))


def read_json(path: Path, kind: type = dict) -> Any:
    with reading(path):
        if (size := FileVersion.of(path).size) > limits.JSON_BYTES:
            raise MXFP4Error(
                f"it has {size:,} bytes, over the limit of {limits.JSON_BYTES:,}; download it again"
            )
        raw = path.read_bytes()
        refuse_lfs_pointer(raw)
        try:
            content = json.loads(raw)  # from bytes, it finds the encoding and any byte-order mark
        except (ValueError, RecursionError) as error:
            raise MXFP4Error(f"not valid JSON: {error}") from None
        if not isinstance(content, kind):
            raise MXFP4Error(f"holds a JSON {type(content).__name__}, where an object is needed")
        limits.check_depth(content if isinstance(content, dict | list) else [])
        return content


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(_LFS_SIGNATURE):
        raise MXFP4Error("this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return a file's tensors and its metadata, having checked that the file is whole."""
    with reading(path):
        file = FileVersion.of(path)
        text = _header_text(path)
        data_start = LENGTH_BYTES + len(text)
        try:
            header = json.loads(text)
            metadata = header.pop("__metadata__", None) or {}
            end = data_start + max((e["data_offsets"][1] for e in header.values()), default=0)
            if file.size < end:
                raise MXFP4Error(f"truncated at {file.size:,} of {end:,} bytes; download it again")
            with safe_open(path, framework="numpy"):
                pass
        except MXFP4Error:
            raise
        except _HEADER_ERRORS as error:
            raise MXFP4Error(f"damaged safetensors header ({error}); download it again") from None
        file.check()
        return described_tensors(header, file, data_start), metadata


def described_tensors(
    header: Mapping[str, Any], file: FileVersion, data_start: int = 0
) -> dict[str, StoredTensor]:
    tensors = {}
    for name, entry in header.items():
        dtype, shape = _DTYPE_OF_CODE.get(entry["dtype"]), tuple(entry["shape"])
        limits.check_tensor(name, shape)
        if dtype == torch.float4_e2m1fn_x2 and shape and shape[-1] % 2 == 0:
            shape = (*shape[:-1], shape[-1] // 2)  # the file counts elements, and torch pairs
        elif dtype in (None, torch.float4_e2m1fn_x2):
            raise MXFP4Error(
                f"{name} is {entry['dtype']} of shape {list(shape)}, which PyTorch cannot hold"
            )
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(name, file, offset, _DTYPE_OF_CODE[entry["dtype"]], shape)
    return tensors


def _header_text(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(len(_LFS_SIGNATURE))
        refuse_lfs_pointer(start)
        if len(start) <= LENGTH_BYTES:
            raise MXFP4Error(f"truncated at {len(start)} bytes; download it again")
        if start[LENGTH_BYTES:][:1] != b"{" and start.startswith((b"PK", b"\x80")):
            raise MXFP4Error("this is a pickle, which is never loaded; save it as safetensors")
        length = int.from_bytes(start[:LENGTH_BYTES], "little")
        if length > limits.JSON_BYTES:
            raise MXFP4Error(
                f"oversized header ({length:,} bytes, over the limit of {limits.JSON_BYTES:,}); "
                "the file is damaged or is not safetensors"
            )
        file.seek(LENGTH_BYTES)
        text = file.read(length)
    if len(text) < length:
        raise MXFP4Error(f"truncated inside its header of {length:,} bytes; download it again")
    return text
