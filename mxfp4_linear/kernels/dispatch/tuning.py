"""The tuning file: what `mxfp4-linear tune` or a warm-up found fastest on this card.

A stored plan is used only if its backend accepts it for that problem today, so no file can make a
kernel run outside its limits.
"""

import json
import os
import reprlib
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mxfp4_linear import migrate
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.cache import cache_directory

PATH_VARIABLE = "MXFP4_LINEAR_TUNING"
FORMAT = "mxfp4-linear-tuning"
VERSION = 2
MAX_BYTES = 16 << 20  # some 60,000 plans
_MAX_VALUE = 1 << 20  # of a plan's field, so that no backend's check meets an absurd one


class Key(NamedTuple):
    scheme: str
    tokens: int
    n: int
    k: int
    dtype: str
    bias: bool
    rotate: bool
    variant: str = ""  # what else the operation does; a file leaves it out for a plain layer

    @classmethod
    def of(cls, problem: Problem) -> "Key":
        dtype, bias = str(problem.dtype).removeprefix("torch."), problem.bias_dtype is not None
        scheme, rotate = problem.operation.scheme.name, problem.operation.rotate
        sizes = problem.tokens, problem.n, problem.k
        return cls(scheme, *sizes, dtype, bias, rotate, problem.variant)


@dataclass(frozen=True)
class Choice:
    backend: str
    kernel: str
    plan: dict[str, Any]

    @classmethod
    def of(cls, plan: Plan) -> "Choice":
        return cls(plan.backend, plan.kernel, asdict(plan))

    def as_plan(self, kinds: Iterable[type[Plan]]) -> Plan | None:
        """Build the named kernel's plan, if it has these fields. Others get their defaults."""
        kind = next((each for each in kinds if each.kernel == self.kernel), None)
        if kind is None:
            return None
        types = {field.name: field.type for field in fields(kind)}
        required = {field.name for field in fields(kind) if field.default is MISSING}
        if required - self.plan.keys() or any(
            type(value) is not types.get(name) for name, value in self.plan.items()
        ):
            return None
        if any(type(v) is int and not 0 <= v <= _MAX_VALUE for v in self.plan.values()):
            return None
        return kind(**self.plan)


RULES = Choice("rules", "", {})  # it was timed, and the rules' own plan stays
# Who should run a block of experts in an engine. Such an entry has 0 tokens.
OURS, ENGINE = Choice("ours", "", {}), Choice("engine", "", {})

Table = Mapping[Key, Choice]
_ENTRY_TYPES = {**Key.__annotations__, "backend": str, "kernel": str, "plan": dict}
_DEVICE_TYPES = {"name": str, "compute_units": int}


def path_for(architecture: Architecture) -> Path:
    if chosen := os.environ.get(PATH_VARIABLE):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises for an unknown user)
    return cache_directory() / "tuning" / f"{architecture.name}-{architecture.compute_units}.json"


def read(architecture: Architecture) -> Table:
    """Return the plans in force. Having no file is normal, unless the variable names one."""
    path = path_for(architecture)
    if not os.environ.get(PATH_VARIABLE) and not os.path.lexists(path):
        return {}
    return _read_file(path, architecture)


def update(architecture: Architecture, changes: Mapping[Key, Choice | None]) -> None:
    """Add plans, or with None remove them. A file that cannot be read is never overwritten."""
    with locked(architecture, "lock") as path:
        merged = {**(_read_file(path, architecture) if path.exists() else {}), **changes}
        entries = [_line(key, choice) for key in sorted(merged) if (choice := merged[key])]
        # One plan on each line, so that a person can read the file and compare two of them.
        header = json.dumps({"format": FORMAT, "version": VERSION, "device": _device(architecture)})
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(header[:-1] + ', "plans": [\n' + ",\n".join(entries) + "\n]}\n")
        partial.replace(path)


def _device(architecture: Architecture) -> dict[str, Any]:
    return {field: getattr(architecture, field) for field in _DEVICE_TYPES}


def _line(key: Key, choice: Choice) -> str:
    entry = key._asdict() | asdict(choice)
    if not key.variant:
        del entry["variant"]
    return json.dumps(entry)


@contextmanager
def locked(architecture: Architecture, purpose: str) -> Iterator[Path]:
    """Yield the file's path, while no other process holds it for the same purpose."""
    path = Path(os.path.realpath(path_for(architecture)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.{purpose}"):
            yield path
    except OSError as error:
        raise MXFP4Error(
            f"cannot write the tuning file {path} ({error.strerror}); "
            f"set {PATH_VARIABLE} to a path that can be written"
        ) from None


def _read_file(path: Path, architecture: Architecture) -> Table:
    with naming(f"the tuning file {path}"):
        content = _json_of(path)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise MXFP4Error(
                f"`mxfp4-linear tune` did not write it; set {PATH_VARIABLE} to another path"
            )
        content = migrate.tuning_file(content)
        _check_header(content, architecture)
        if not isinstance(content.get("plans"), list):
            raise _damaged("it has no list of plans")
        return dict(_entry(entry, number) for number, entry in enumerate(content["plans"], 1))


def _json_of(path: Path) -> Any:
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
            return json.loads(path.read_bytes())
    except OSError as error:
        raise MXFP4Error(f"it cannot be read ({error.strerror}); check the path") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(f"not valid JSON: {error}") from None
    raise MXFP4Error(
        f"it is not a regular file of at most {MAX_BYTES >> 20} MiB; "
        f"set {PATH_VARIABLE} to another path"
    )


def _check_header(content: dict[str, Any], architecture: Architecture) -> None:
    if content.get("version") != VERSION:
        raise MXFP4Error(
            f"it has version {reprlib.repr(content.get('version'))}, and this release reads "
            f"up to version {VERSION}; delete it and run `mxfp4-linear tune` again"
        )
    device = content.get("device")
    if not (
        isinstance(device, dict)
        and {field: type(value) for field, value in device.items()} == _DEVICE_TYPES
        and device["name"].isprintable()
    ):
        raise _damaged("it names no device")
    if device != _device(architecture):
        raise MXFP4Error(
            f"it was made on {device['name']} with {device['compute_units']} compute units, and "
            f"this is {architecture.name} with {architecture.compute_units}; "
            f"run `mxfp4-linear tune` here, with {PATH_VARIABLE} set to another path"
        )


def _entry(entry: Any, number: int) -> tuple[Key, Choice]:
    entry = Key._field_defaults | (entry if isinstance(entry, dict) else {})
    for field, kind in _ENTRY_TYPES.items():
        if type(entry.get(field)) is not kind:
            raise _damaged(f"plan {number} has no valid {field!r}")
    if not all(isinstance(value, int | str) for value in entry["plan"].values()):
        raise _damaged(f"plan {number} has no valid 'plan'")
    key = Key(*(entry[field] for field in Key._fields))
    return key, Choice(entry["backend"], entry["kernel"], entry["plan"])


def _damaged(cause: str) -> MXFP4Error:
    return MXFP4Error(f"it is damaged ({cause}); delete it and run `mxfp4-linear tune` again")
