"""Refuse a reload that brings only part of a layer.

vLLM checks a direct reload only by the names of fused parameters, and fills what a layerwise one
lacks with zeros. The missing part would be zero, or shuffled twice.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from vllm.config import get_current_vllm_config

from mxfp4_linear.integrations.serving.load_check import not_loaded


class LoadedParts:
    """The projections or experts that a layer's loaders have filled since it was last packed."""

    def __init__(self) -> None:
        self.parts: dict[str, set[Hashable]] = defaultdict(set)
        self.is_reload = False
        # A weight-transfer engine may write parameters in place, past their loaders.
        self.may_be_bypassed = get_current_vllm_config().weight_transfer_config is not None

    def add(self, parameter: str, parts: Iterable[Hashable]) -> None:
        new, known = set(parts), self.parts[parameter]
        if not new.isdisjoint(known):  # what is known was left by an update that failed
            known.clear()
        known |= new

    def check(self, layer: str, expected: Mapping[str, int]) -> None:
        """The first load has a check of its own, which also covers the engine's methods."""
        parts, self.parts = self.parts, defaultdict(set)
        is_reload, self.is_reload = self.is_reload, True
        if not is_reload or (self.may_be_bypassed and not parts):
            return
        for name, count in expected.items():
            if (found := len(parts[name])) < count:
                raise not_loaded(layer, f"only {found} of the {count} parts of {name} were loaded")
