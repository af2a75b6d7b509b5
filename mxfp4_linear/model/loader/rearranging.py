"""Weights that Transformers cuts, merges or reorders on their way between a checkpoint and a model.

MXFP4 quantizes each row alone, so a conversion that only moves whole rows applies to codes and
scales just as well. Running it on numbered stand-ins shows if it does, and where each row goes.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.reader import LayerTensors, StoredLayer
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.model.linears import is_linear, linear_shape
from mxfp4_linear.recipe.architectures import FLOAT_STACKS


class RearrangedError(MXFP4Error):
    """The checkpoint's layer becomes part of the model in a way that packed weights cannot."""


@dataclass(frozen=True)
class Rows:
    """A layer as rows of others."""

    sources: tuple[str, ...]
    index: torch.Tensor | None = None  # into the sources laid end to end; None for one, as it is

    def gather(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Make the layer's tensor from one of each source."""
        if self.index is None:
            return tensors[0]
        return torch.cat(list(tensors))[self.index.to(tensors[0].device)]

    def gather_layers(self, layers: Sequence[LayerTensors]) -> LayerTensors:
        """The same for quantized layers, without their biases. They must run alike."""
        scales = [None if each.input_scale is None else float(each.input_scale) for each in layers]
        if len({(e.scheme, e.rotate, s) for e, s in zip(layers, scales, strict=True)}) > 1:
            raise RearrangedError(
                "it is merged with a layer of another scheme, rotation or input scale; "
                "quantize the model again with the same options for both"
            )
        return layers[0]._replace(
            packed=self.gather([each.packed for each in layers]),
            scales=self.gather([each.scales for each in layers]),
            bias=None,
        )


Layer = TypeVar("Layer", bound=StoredLayer | FloatLayer, covariant=True)


@dataclass(frozen=True)
class Placed(Generic[Layer]):
    """One layer of the model, and those of the checkpoint that hold its weights."""

    rows: Rows
    parts: list[Layer]

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def shape(self) -> tuple[int, int]:
        n, k = self.parts[0].shape
        return n if self.rows.index is None else len(self.rows.index), k

    def read(self: "Placed[FloatLayer]", device: torch.device | str = "cpu") -> torch.Tensor:
        return self.rows.gather([part.read(device) for part in self.parts])


@dataclass
class Tracing:
    """What a conversion does. The layers that it leaves as they are appear in neither field."""

    results: dict[str, Rows] = field(default_factory=dict)
    # Changed other than by rows, or merged with a layer that was not among those traced.
    untraceable: list[str] = field(default_factory=list)


def trace(model: Any, converters: list[WeightConverter], heights: Mapping[str, int]) -> Tracing:
    """Follow the layers of these names and row counts through the converters."""
    groups: dict[str, dict[str, str]] = {}  # by its first result, each source and its pattern
    for name in heights:
        first_result, pattern = rename_source_key(f"{name}.weight", [], converters)
        if pattern is not None:
            groups.setdefault(first_result, {})[name] = pattern
    tracing = Tracing()
    for first_result, patterns in groups.items():
        converter = next(c for c in converters if _converts(c, next(iter(patterns))))
        is_whole = sorted(patterns.values()) == sorted(converter.source_patterns)
        if is_whole and (results := _run(model, converter, first_result, patterns, heights)):
            tracing.results |= results
        else:
            tracing.untraceable += patterns
    return tracing


def experts_renaming(model: Any) -> tuple[str, str]:
    """Return a part of experts' names on disk, and what the model has for it.

    Transformers renames some checkpoints' stacks, but has no rule for their experts one by one.
    """
    patterns = {p for c in get_model_conversion_mapping(model) for p in c.source_patterns}
    for stacks in FLOAT_STACKS:
        if stacks.in_transformers and stacks.gate_up in patterns:
            return f".{stacks.experts}.", f".{stacks.in_transformers}."
    return "", ""


def reversed_converters(conversions: Iterable[Any]) -> list[Any]:
    """Those that `save_pretrained` applies to undo these, in its order."""
    return [c.reverse_transform() for c in conversions if isinstance(c, WeightConverter)][::-1]


def unsavable_layers(model: Any) -> list[str]:
    """The linear layers that a checkpoint of this model holds in some other form."""
    heights = {path: linear_shape(m)[0] for path, m in model.named_modules() if is_linear(m)}
    converters = reversed_converters(get_model_conversion_mapping(model))
    return trace(model, converters, heights).untraceable


def scatter(
    layers: Sequence[Rows], heights: Mapping[str, int], stacked: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Undo `gather`: cut the tensors of these layers, laid end to end, into their sources'."""
    names = list(dict.fromkeys(name for rows in layers for name in rows.sources))
    sizes = [heights[name] for name in names]
    numbers = dict(zip(names, torch.arange(sum(sizes)).split(sizes), strict=True))
    found, order = torch.cat([r.gather([numbers[n] for n in r.sources]) for r in layers]).sort()
    if not torch.equal(found, torch.arange(sum(sizes))):
        raise RearrangedError(
            "Transformers cuts this weight into layers that read different inputs, which cannot "
            "be calibrated as one; convert the model with --ignore for it"
        )
    return dict(zip(names, stacked[order.to(stacked.device)].split(sizes), strict=True))


def _converts(converter: WeightConverter, name: str) -> bool:
    return rename_source_key(f"{name}.weight", [], [converter])[1] is not None


def _run(
    model: Any,
    converter: WeightConverter,
    first_result: str,
    patterns: Mapping[str, str],
    heights: Mapping[str, int],
) -> dict[str, Rows] | None:
    sizes = [heights[name] for name in patterns]
    # Models are built under the meta device, where stand-ins would have no numbers.
    with torch.device("cpu"):
        numbered = torch.arange(sum(sizes) * BLOCK_SIZE).view(-1, BLOCK_SIZE)
        converter = copy.deepcopy(converter)
        for (name, pattern), stand_in in zip(patterns.items(), numbered.split(sizes), strict=True):
            converter.add_tensor(first_result, f"{name}.weight", pattern, stand_in)
        try:
            converted = converter.convert(first_result, model=model, config=model.config)
        except Exception:  # one that works on columns fails on the stand-ins in a way of its own
            return None
    results = {}
    for key, value in converted.items():
        tensor = value[0] if isinstance(value, list) else value
        if not key.endswith(".weight") or tensor.shape[1:] != (BLOCK_SIZE,):
            return None
        index = (tensor[:, 0].long() // BLOCK_SIZE).clamp(0, len(numbered) - 1)
        if not torch.equal(tensor, numbered[index]):
            return None
        results[key.removesuffix(".weight")] = Rows(tuple(patterns), index)
    return results
