"""A compiled kernel, and what an AMD code object says about the resources it needs."""

import struct
from typing import NamedTuple

from mxfp4_linear.intmath import ceil_div

_LANES = 64
_SIMDS_PER_UNIT = 4
_MOST_WAVES_PER_SIMD = 8
_REGISTERS_PER_SIMD = 512  # for each lane, vector and accumulation registers together
_REGISTER_GRANULE = 8
_LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}

_DYNAMIC_SYMBOLS = 11
_SECTION = struct.Struct("<4xI8xQQQI20x")  # type, address, file offset, size, linked section
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, address
_DESCRIPTOR = struct.Struct("<II40xI")  # static LDS, scratch, COMPUTE_PGM_RSRC1


class Binary(NamedTuple):
    name: str
    image: bytes  # on AMD, the `.hsaco`
    threads: int
    workgroups: int  # at the problem's token count
    dynamic_lds: int = 0


class Resources(NamedTuple):
    vgprs: int  # accumulation registers included
    sgprs: int
    spills: int  # vector and scalar registers
    scratch_bytes: int  # for each lane
    lds_bytes: int
    workgroups_per_unit: int  # that fit one compute unit at a time
    waves_per_simd: float


def resources_of(binary: Binary, target: str) -> Resources:
    """Read a gfx942 or gfx950 code object. This needs no ROCm and no LLVM."""
    static_lds, scratch, register_fields = _descriptor(binary)
    lds = static_lds + binary.dynamic_lds
    # The descriptor may reserve more registers than the code uses.
    reserved = ((register_fields & 0x3F) + 1) * _REGISTER_GRANULE
    waves = ceil_div(binary.threads, _LANES)
    most_waves = _SIMDS_PER_UNIT * min(_MOST_WAVES_PER_SIMD, _REGISTERS_PER_SIMD // reserved)
    workgroups = min(most_waves // waves, _LDS_BYTES[target] // max(lds, 1))
    return Resources(
        vgprs=_count(binary, ".vgpr_count"),
        sgprs=_count(binary, ".sgpr_count"),
        spills=spills_of(binary),
        scratch_bytes=scratch,
        lds_bytes=lds,
        workgroups_per_unit=workgroups,
        waves_per_simd=workgroups * waves / _SIMDS_PER_UNIT,
    )


def spills_of(binary: Binary) -> int:
    """Count the vector and scalar registers that any AMD code object spills."""
    return _count(binary, ".vgpr_spill_count") + _count(binary, ".sgpr_spill_count")


def _descriptor(binary: Binary) -> tuple[int, int, int]:
    """Find the ELF symbol NAME.kd, which the hardware reads to start the kernel."""
    image = binary.image
    table, count = struct.unpack_from("<Q12xH", image, 0x28)
    sections = [_SECTION.unpack_from(image, table + i * _SECTION.size) for i in range(count)]
    _, _, start, size, link = next(entry for entry in sections if entry[0] == _DYNAMIC_SYMBOLS)
    for name, section, address in _SYMBOL.iter_unpack(image[start : start + size]):
        if image.startswith(f"{binary.name}.kd\0".encode(), sections[link][2] + name):
            _, section_address, section_start, _, _ = sections[section]
            return _DESCRIPTOR.unpack_from(image, section_start + address - section_address)
    raise LookupError(f"the code object has no kernel called {binary.name}")


def _count(binary: Binary, key: str) -> int:
    """Read an integer from the MessagePack metadata, where a kernel's keys follow its name."""
    image = binary.image
    kernel = image.index(_packed(".name") + _packed(binary.name))
    at = image.index(_packed(key), kernel) + len(_packed(key))
    width = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(image[at])
    return image[at] if width is None else int.from_bytes(image[at + 1 : at + 1 + width], "big")


def _packed(text: str) -> bytes:
    return bytes([0xA0 + len(text)] if len(text) < 32 else [0xD9, len(text)]) + text.encode()
