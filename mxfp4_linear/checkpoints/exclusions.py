"""The float layers, spelled for a config so that engines find them under their own names."""

import re
from collections.abc import Collection, Mapping

from mxfp4_linear.recipe.architectures import engine_aliases, fused_name
from mxfp4_linear.recipe.selection import HEAD, TOWER, TOWER_PART, is_head, is_lookup_table

_OUTSIDE_BLOCKS = re.compile(r"(?:[^\W\d]\w*\.)+(?P<ending>(?P<layer>[^\W\d]\w*)(?:\.\d+)?)")


def exclusion_patterns(
    skipped: Mapping[str, str], quantized: Collection[str], model_type: object
) -> list[str]:
    """Engines read names and `re:`, but no globs."""
    names = [name for name in skipped if not is_lookup_table(name)]
    experts = {fused_name(name) for name in names if fused_name(name).endswith(".experts")}
    # A tied head has no tensor, but loaders still build the layer and must leave it alone.
    head = [] if any(map(is_head, quantized)) else [HEAD]
    expressions = [*_moved_layers(names, skipped, quantized), *engine_aliases(names, model_type)]
    return [
        *dict.fromkeys([*names, *sorted(experts), *head]),
        *(f"re:{expression}" for expression in expressions),
    ]


def _moved_layers(
    names: list[str], reasons: Mapping[str, str], quantized: Collection[str]
) -> list[str]:
    """Loaders put towers, and other layers outside the blocks, under prefixes of their own."""
    taken = {part for name in quantized for part in f"{name}.{fused_name(name)}".split(".")}
    expressions = set()
    for name in names:
        outside = _OUTSIDE_BLOCKS.fullmatch(name)
        if reasons[name] == TOWER:
            tower = next(part for part in name.split(".") if re.fullmatch(TOWER_PART, part))
            expressions.add(rf"(.*\.)?{tower}\..*")
        elif outside and outside["layer"] not in taken and not is_head(name):
            expressions.add(rf"(.*\.)?{re.escape(outside['ending'])}$")
    return sorted(expressions)
