"""NVRTC and hiprtc, which offer the same calls under two prefixes."""

import ctypes
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxfp4_linear.kernels.runtime.cache import cached_binary


class CompileError(RuntimeError):
    """The compiler refused a kernel. The message holds its log."""


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    headers: Mapping[str, str]  # the text of each file that the source includes, by name
    options: Sequence[str]

    @property
    def identity(self) -> str:
        """A digest of everything that decides the machine code, but the compiler."""
        parts = [self.source, dict(self.headers), list(self.options)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Compiler:
    """`prefix` starts every call's name, and `binary` ends that of the call for machine code."""

    def __init__(self, library: ctypes.CDLL, prefix: str, binary: str) -> None:
        self._library, self._prefix, self._binary = library, prefix, binary
        self._function("GetErrorString").restype = ctypes.c_char_p

    @property
    def version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def cached(self, program: Program) -> bytes:
        """Return the program's machine code, from the disk cache if it is there."""
        identity = f"{self._prefix} {self.version} {program.identity}"
        return cached_binary(identity, lambda: self.compile(program)[0])

    def compile(self, program: Program) -> tuple[bytes, str]:
        """Return machine code and the compiler's log. Threads may compile at the same time."""
        handle = ctypes.c_void_p()
        self._call(
            "CreateProgram",
            ctypes.byref(handle),
            program.source.encode(),
            program.name.encode(),
            len(program.headers),
            _strings(program.headers.values()),
            _strings(program.headers),
        )
        try:
            options = _strings(program.options)
            failed = self._function("CompileProgram")(handle, len(options), options)
            log = self._fetch(handle, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise CompileError(
                    f"{self._prefix} cannot compile {program.name} "
                    f"with {' '.join(program.options)}:\n{log}"
                )
            return self._fetch(handle, self._binary), log
        finally:
            self._call("DestroyProgram", ctypes.byref(handle))

    def _fetch(self, handle: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"Get{what}", handle, buffer)
        return buffer.raw

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            reason = self._function("GetErrorString")(status).decode()
            raise CompileError(f"{self._prefix}{name} failed: {reason}")


def open_library(names: Iterable[str | Path]) -> ctypes.CDLL:
    """Load the first shared library that opens, or raise `OSError` with every reason."""
    reasons = []
    for name in names:
        try:
            return ctypes.CDLL(str(name))
        except OSError as error:
            reasons.append(str(error))
    raise OSError("; ".join(reasons))


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
