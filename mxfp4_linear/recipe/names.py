"""The one matcher for layer names, and ways to order and list them."""

import fnmatch
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping

import regex

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.recipe.architectures import NUMBERED_PROJECTIONS, fused_name

_REGEX_PREFIX = "re:"
_WRAPPERS = ("base_model", "base_layer", "model", "language_model", "vision_model", "transformer")
_ALIASES = {"block_sparse_moe": "mlp"}
_GLOB_CHARACTERS = frozenset("*?[")

MAX_PATTERN_CHARACTERS = 500_000  # of all globs and expressions together; literal names are free
MAX_REPEATS = 100_000  # the compiler writes counted repeats out
SPARE_SECONDS, SECONDS_FOR_A_NAME = 2.0, 0.01

_Matcher = Callable[[str, float], object]  # of a name, and the seconds that it may take


class NamePatterns:
    """Literal names, globs (`*` crosses dots) and `re:` expressions (anchored at the start).

    A checkpoint's patterns cover a whole name, as the tools that wrote them have it. A person's are
    `loose`: a name or glob may cover any run of the dotted parts, so `o_proj` and `layers.0` both
    match `model.layers.0.self_attn.o_proj`, and a fused layer's name stands for its parts.
    """

    def __init__(self, patterns: Iterable[str], *, loose: bool = False) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        self.loose = loose
        # Large models list thousands of literal names, which a dictionary finds at once.
        self._literals: dict[str, int] = {}
        others: dict[str, int] = {}
        for index, pattern in enumerate(self.patterns):
            if not isinstance(pattern, str):
                raise MXFP4Error(f"{pattern!r} is not a layer name, a glob or a 're:' expression")
            is_literal = not loose and _is_literal(pattern)
            (self._literals if is_literal else others).setdefault(pattern, index)
        _check_size(others)
        self._matchers = [(index, _compile(pattern, loose)) for pattern, index in others.items()]
        self._seconds_left = SPARE_SECONDS

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(NamePatterns, loose=self.loose), (self.patterns,)

    def matches(self, name: str) -> bool:
        return self.first_match(name) is not None

    def first_match(self, name: str) -> int | None:
        """Return the position of the first pattern that matches."""
        literal = self._literals.get(name)
        spellings = (name, f"{name}.weight", fused_name(name)) if self.loose else (name,)
        # CPU time, so that a busy machine refuses nothing.
        allowed, started = self._seconds_left + SECONDS_FOR_A_NAME, time.thread_time()
        try:
            for index, matcher in self._matchers:
                if literal is not None and literal < index:
                    break
                for spelling in spellings:
                    if matcher(spelling, allowed):
                        return index
                if time.thread_time() - started > allowed:
                    raise TimeoutError
        except (TimeoutError, MemoryError):
            raise MXFP4Error(
                f"matching layer names takes too long, at the pattern {self.patterns[index]!r}; "
                "write it without nested repeats, or list the layers by name"
            ) from None
        finally:
            left = allowed - (time.thread_time() - started)
            self._seconds_left = min(max(left, 0), SPARE_SECONDS)
        return literal

    def unmatched(self, names: Iterable[str]) -> list[str]:
        """Return the patterns that match none of `names`."""
        names = list(names)
        alone = {p: NamePatterns([p], loose=self.loose) for p in self.patterns}
        return [p for p, patterns in alone.items() if not any(map(patterns.matches, names))]


def child_name(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def by_bare_name(names: Iterable[str]) -> dict[str, str]:
    """Index names by `bare_name`, leaving out those that it does not tell apart."""
    groups = group_by_value({name: bare_name(name) for name in names})
    return {bare: members[0] for bare, members in groups.items() if len(members) == 1}


def bare_name(name: str) -> str:
    """What a checkpoint's name and a module's path share, whatever Transformers renames."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    aliases = _ALIASES | (NUMBERED_PROJECTIONS if "experts" in parts else {})
    return ".".join(aliases.get(part, part) for part in parts)


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layers.2` before `layers.10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]


def group_by_value(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(value, []).append(name)
    return groups


def summarize(names: Iterable[str], limit: int = 6) -> str:
    """List names in one line, with those that differ only in their numbers folded together."""
    families = group_by_value({name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names})
    entries = [
        members[0] if len(members) == 1 else f"{family} ({len(members)})"
        for family, members in families.items()
    ]
    rest = f" and {len(entries) - limit} more" if len(entries) > limit else ""
    return ", ".join(entries[:limit]) + rest


def _is_literal(pattern: str) -> bool:
    return not pattern.startswith(_REGEX_PREFIX) and _GLOB_CHARACTERS.isdisjoint(pattern)


def _check_size(patterns: Iterable[str]) -> None:
    characters = repeats = 0
    for pattern in patterns:
        characters += len(pattern)
        if pattern.startswith(_REGEX_PREFIX):
            counts = [(end, float(n)) for end, n in re.findall(r"(\)?)\{(\d+)", pattern)]
            of_groups = math.prod(max(count, 1) for end, count in counts if end)
            repeats += int(min(of_groups * sum(n for _, n in counts), MAX_REPEATS + 1))
        if characters > MAX_PATTERN_CHARACTERS or repeats > MAX_REPEATS:
            raise MXFP4Error(
                f"with {pattern[:80]!r}, the globs and expressions pass the limit of "
                f"{MAX_PATTERN_CHARACTERS:,} characters or {MAX_REPEATS:,} counted repeats; "
                "list the layers by name"
            )


def _compile(pattern: str, loose: bool) -> _Matcher:
    if pattern.startswith(_REGEX_PREFIX):
        source = pattern.removeprefix(_REGEX_PREFIX)
        try:
            re.compile(source)  # the engines' syntax; but only `regex` can stop a match
            expression = regex.compile(source)
        except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
            raise MXFP4Error(f"{pattern!r} is not a valid regular expression: {error}") from None
        return lambda name, seconds: expression.match(name, timeout=seconds)
    globs = [pattern]
    if loose:
        inner = pattern.strip(".")
        globs = [inner, f"*.{inner}", f"{inner}.*", f"*.{inner}.*"]
    match = re.compile("|".join(map(fnmatch.translate, globs))).match  # globs never backtrack
    return lambda name, seconds: match(name)
