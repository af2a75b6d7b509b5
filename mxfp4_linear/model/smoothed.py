"""Smoothing's factors on the modules of a live model, where adapters and saving find them."""

from torch import nn

from mxfp4_linear.checkpoints.smoothing_record import Factors

# A module's own part of `Factors`. An empty one means that the factors were lost.
ATTRIBUTE = "smoothing_factors"


def attach_factors(model: nn.Module, factors: Factors) -> None:
    """They are keyed by paths in the whole model, which this one may be the base of."""
    modules = dict(model.named_modules())
    modules |= dict(model.named_modules(prefix=getattr(model, "base_model_prefix", "")))
    places = {key: modules.get(key.rpartition(".")[0]) for key in factors}
    if not places or None in places.values():
        vars(model)[ATTRIBUTE] = {}
        return
    for key, module in places.items():
        vars(module).setdefault(ATTRIBUTE, {})[key.rpartition(".")[2]] = factors[key]


def smoothed_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if ATTRIBUTE in vars(module)}


def factors_of(model: nn.Module) -> Factors:
    return {
        f"{path}.{side}": factors
        for path, module in smoothed_modules(model).items()
        for side, factors in vars(module)[ATTRIBUTE].items()
    }
