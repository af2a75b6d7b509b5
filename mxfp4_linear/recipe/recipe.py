"""What to quantize, and how: decided here alone, for checkpoints and live models alike."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import FP8, Operation, checked_scheme, precision_named
from mxfp4_linear.recipe.architectures import EXPERT_NAME
from mxfp4_linear.recipe.names import NamePatterns, summarize
from mxfp4_linear.recipe.selection import (
    ALREADY_QUANTIZED,
    HEAD,
    IGNORED,
    OPTIONAL,
    check_groups_agree,
    fused_groups,
    is_head,
    skip_whole_groups,
    width_skip_reason,
)


class Layers(NamedTuple):
    """What a checkpoint or a model offers."""

    widths: Mapping[str, int]  # each layer's K
    reasons: Mapping[str, str]  # why some stay in float, before any pattern is applied
    is_served: bool = True  # engines fuse its layers, so a group has one precision


class Selection(NamedTuple):
    operations: dict[str, Operation]  # of the layers in MXFP4
    fp8: dict[str, Operation]
    skipped: dict[str, str]  # each other layer, with the reason


class Recipe(NamedTuple):
    scheme: str
    ignore: tuple[str, ...]
    scheme_for: tuple[tuple[str, str], ...]  # patterns, each with a scheme; the last match decides
    rotate: bool

    @classmethod
    def of(
        cls,
        scheme: str,
        ignore: Iterable[str],
        scheme_for: Mapping[str, str] | Iterable[tuple[str, str]] | None,
        rotate: bool,
    ) -> "Recipe":
        try:
            pairs = scheme_for.items() if isinstance(scheme_for, Mapping) else scheme_for or ()
            schemes = [(pattern, name) for pattern, name in pairs]
        except (TypeError, ValueError):
            raise MXFP4Error(
                f"scheme_for is {scheme_for!r}; give one like {{'o_proj': 'w4a16'}}"
            ) from None
        checked = tuple((pattern, precision_named(name).name) for pattern, name in schemes)
        return cls(checked_scheme(scheme), NamePatterns(ignore).patterns, checked, rotate)

    def resolve(self, layers: Layers, splits_groups: bool = False) -> Selection:
        """With `splits_groups`, `ignore` may name a part of what engines fuse."""
        widths, ignored = layers.widths, self._ignored(layers.widths)
        misfits = {name: why for name, k in widths.items() if (why := width_skip_reason(k))}
        skipped = misfits | dict(layers.reasons)
        optional = [
            name
            for name, why in skipped.items()
            if why in OPTIONAL and name not in misfits and (is_head(name) or name not in ignored)
        ]
        if layers.is_served:
            skipped = skip_whole_groups(widths, skipped)
        if not splits_groups:
            _check_groups_are_whole(ignored.difference(skipped), widths)
        skipped = dict.fromkeys(ignored, IGNORED) | skipped
        schemes = {name: self.scheme for name in widths if name not in skipped}
        schemes |= self._schemes_by_pattern(list(schemes), optional)
        check_groups_agree(schemes)
        fp8 = {name: Operation(FP8) for name in widths if schemes.get(name) == FP8.name}
        for head in filter(is_head, fp8):
            raise MXFP4Error(f"engines take no {head} in FP8; give it a scheme, or leave it alone")
        if fp8 and len(fp8) == len(schemes) and ALREADY_QUANTIZED not in skipped.values():
            raise MXFP4Error("every layer would be FP8, and none MXFP4; name fewer of them")
        return Selection(
            {
                name: Operation.named(schemes[name], self.rotate and _can_rotate(name))
                for name in widths
                if name in schemes and name not in fp8
            },
            fp8,
            {name: skipped[name] for name in widths if name not in schemes},
        )

    def _ignored(self, names: Iterable[str]) -> set[str]:
        names, patterns = list(names), NamePatterns(self.ignore, loose=True)
        # Recipes ignore `lm_head` by habit, though many models have none.
        if unmatched := patterns.unmatched([*names, HEAD]):
            raise MXFP4Error(
                f"the ignore pattern {unmatched[0]!r} matches no layer; give a name, a glob or a "
                f"'re:' expression for some of {summarize(names, limit=12)}"
            )
        return set(filter(patterns.matches, names))

    def _schemes_by_pattern(self, chosen: list[str], optional: list[str]) -> dict[str, str]:
        """A pattern opts layers in only if it matches no others, so that `*` does not."""
        schemes: dict[str, str] = {}
        for pattern, scheme in self.scheme_for:
            matches = NamePatterns([pattern], loose=True).matches
            if not (matched := [*filter(matches, chosen)] or [*filter(matches, optional)]):
                names = summarize([*chosen, *optional], limit=12)
                raise MXFP4Error(
                    f"the pattern {pattern!r} matches no layer that can be quantized; give a name, "
                    f"a glob or a 're:' expression for some of {names}"
                )
            schemes |= dict.fromkeys(matched, scheme)
        return schemes


def _check_groups_are_whole(ignored: set[str], names: Iterable[str]) -> None:
    for fused, members in fused_groups(names).items():
        if 0 < len(asked := ignored.intersection(members)) < len(members):
            raise MXFP4Error(
                f"cannot ignore {summarize(sorted(asked))} alone: engines fuse "
                f"{summarize(members)} into one layer of one precision; "
                f"ignore all of them, as {fused!r} does, or none"
            )


def _can_rotate(layer: str) -> bool:
    """Stock engines rotate the inputs of neither experts nor the output head."""
    return not (EXPERT_NAME.fullmatch(layer) or is_head(layer))
