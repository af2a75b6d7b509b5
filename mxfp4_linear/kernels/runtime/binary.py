"""A compiled kernel, and what an AMD code object says about the resources it needs."""

import struct
from typing import Any, NamedTuple

from mxfp4_linear.intmath import ceil_div, round_up

_LANES = 64
_SIMDS_PER_UNIT = 4
_MAX_WAVES_PER_SIMD = 8
_REGISTERS_PER_SIMD = 512  # for each lane, vector and accumulation registers together
_REGISTER_GRANULE = 8
LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}

_NOTES, _DYNAMIC_SYMBOLS = 7, 11  # kinds of ELF section
_METADATA_NOTE = 32
_NOTE = struct.Struct("<III")  # the sizes of its name and its content, and its kind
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
    max_waves = _SIMDS_PER_UNIT * waves_that_fit(reserved)
    workgroups = min(max_waves // waves, LDS_BYTES[target] // max(lds, 1))
    metadata = kernel_metadata(binary.image)[binary.name]
    return Resources(
        vgprs=metadata[".vgpr_count"],
        sgprs=metadata[".sgpr_count"],
        spills=spills_of(binary),
        scratch_bytes=scratch,
        lds_bytes=lds,
        workgroups_per_unit=workgroups,
        waves_per_simd=workgroups * waves / _SIMDS_PER_UNIT,
    )


def waves_that_fit(vgprs: int) -> int:
    """On one SIMD, as far as its registers decide."""
    return min(_MAX_WAVES_PER_SIMD, _REGISTERS_PER_SIMD // round_up(vgprs, _REGISTER_GRANULE))


def spills_of(binary: Binary) -> int:
    """Count the vector and scalar registers that any AMD code object spills."""
    metadata = kernel_metadata(binary.image)[binary.name]
    return metadata[".vgpr_spill_count"] + metadata[".sgpr_spill_count"]


def kernel_metadata(image: bytes) -> dict[str, dict[str, Any]]:
    """What the compiler noted of each kernel, by its name."""
    import msgpack  # only AMD code objects need it

    for kind, _, start, size, _ in _sections(image):
        end = start + size if kind == _NOTES else start
        while start < end:
            name_bytes, content_bytes, note_kind = _NOTE.unpack_from(image, start)
            start += _NOTE.size + round_up(name_bytes, 4)
            if note_kind == _METADATA_NOTE:
                kernels = msgpack.unpackb(image[start : start + content_bytes])["amdhsa.kernels"]
                return {kernel[".name"]: kernel for kernel in kernels}
            start += round_up(content_bytes, 4)
    raise LookupError("the code object has no metadata")


def _sections(image: bytes) -> list[tuple[int, ...]]:
    table, count = struct.unpack_from("<Q12xH", image, 0x28)
    return [_SECTION.unpack_from(image, table + i * _SECTION.size) for i in range(count)]


def _descriptor(binary: Binary) -> tuple[int, int, int]:
    """Find the ELF symbol NAME.kd, which the hardware reads to start the kernel."""
    image, sections = binary.image, _sections(binary.image)
    _, _, start, size, link = next(entry for entry in sections if entry[0] == _DYNAMIC_SYMBOLS)
    for name, section, address in _SYMBOL.iter_unpack(image[start : start + size]):
        if image.startswith(f"{binary.name}.kd\0".encode(), sections[link][2] + name):
            _, section_address, section_start, _, _ = sections[section]
            return _DESCRIPTOR.unpack_from(image, section_start + address - section_address)
    raise LookupError(f"the code object has no kernel called {binary.name}")
