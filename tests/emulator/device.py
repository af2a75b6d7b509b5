"""The emulated card: CPU tensors are its memory, and it keeps the counts of its launches."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np
import torch

from .code_object import CodeObject
from .errors import Fault
from .launch import Counts, Launch

# A kernel gets bare addresses, so each storage is noted when its address is taken.
_storages: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
_devices: list["Device"] = []


class Device:
    """
    `seed` decides the junk, the order of workgroups and waves, and their XCDs.
    `edit` rewrites each instruction's text, to plant a fault.
    `workgroups` indexes those to run, where a launch is too large to run whole.
    `scale_255` is the factor that matrix instructions apply for scale byte 255.
    """

    def __init__(
        self,
        seed: int = 0,
        edit: Callable[[str], str] | None = None,
        workgroups: slice | Sequence[int] | None = None,
        scale_255: float = float("nan"),
    ):
        self.seed, self.edit, self.workgroups, self.scale_255 = seed, edit, workgroups, scale_255
        self.launches: list[Counts] = []

    def launch(self, code: CodeObject, grid, threads: int, arguments, dynamic_lds=0) -> Counts:
        """`arguments` is the packed segment, or a list of tensors, integers and bytes."""
        if not isinstance(arguments, bytes):
            arguments = _pack_arguments(code, arguments)
        if self.edit:
            code = code.edited(self.edit)
        seed = (self.seed, len(self.launches))
        launch = Launch(code, (*grid, 1, 1)[:3], threads, dynamic_lds, seed, self.scale_255)
        self.launches.append(launch.run(arguments, _find_storage, self.workgroups))
        return self.launches[-1]

    @contextlib.contextmanager
    def activate(self) -> Iterator["Device"]:
        with mock.patch.object(torch.Tensor, "data_ptr", _note_storage), _junk_in_empty_tensors():
            _devices.append(self)
            try:
                yield self
            finally:
                _devices.pop()


def current_device() -> Device:
    if not _devices:
        raise RuntimeError("a gfx950 kernel was launched outside `with emulate():`")
    return _devices[-1]


def _note_storage(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    _storages[storage.data_ptr()] = storage
    return torch._C.TensorBase.data_ptr(tensor)


def _find_storage(pointer: int) -> tuple[int, np.ndarray] | None:
    for address, storage in list(_storages.items()):
        if address <= pointer < address + storage.nbytes() and address == storage.data_ptr():
            return address, np.frombuffer(
                (ctypes.c_uint8 * storage.nbytes()).from_address(address), np.uint8
            )
    return None


@contextlib.contextmanager
def _junk_in_empty_tensors() -> Iterator[None]:
    """In deterministic mode `torch.empty` fills floats with NaN and integers with their maximum."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public switch imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def _pack_arguments(code: CodeObject, values: Sequence) -> bytes:
    slots = [argument for argument in code.arguments if not argument.kind.startswith("hidden_")]
    if len(slots) != len(values):
        raise Fault(f"{code.name} takes {len(slots)} arguments and was given {len(values)}")
    segment = b""
    for slot, value in zip(slots, values, strict=True):
        if isinstance(value, torch.Tensor):
            value = _note_storage(value)
        if isinstance(value, int):
            value = value.to_bytes(slot.size, "little", signed=value < 0)
        if len(value) != slot.size:
            raise Fault(f"{code.name} takes {slot.size} bytes at {slot.offset}, not {len(value)}")
        segment = segment.ljust(slot.offset, b"\0") + value
    return segment
