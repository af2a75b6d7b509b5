"""What PEFT needs to be told about MXFP4 layers. It has no interface for other quantizers."""

import dataclasses
import importlib
import inspect
import re
import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from mxfp4_linear.checkpoints.smoothing_record import output_factors
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.patching import wrap
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.linears import QuantizedLinear, quantized_layers, unrotated_weight
from mxfp4_linear.model.smoothed import ATTRIBUTE, smoothed_modules
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
_WITHOUT_SMOOTHING = "quantize its source again without smoothing"
_SAVED_PREFIX = "base_model.model."
_PROJECTION_KEY = re.compile(r"(?P<experts>.*)\.\d+\.(gate|up|down)_proj\.lora_.*")


def extend(peft: Any) -> None:
    wrap(peft.tuners.tuners_utils.BaseTuner, "inject_adapter", _inject_adapter)
    wrap(peft.tuners.lora.dora, "dequantize_module_weight", _float_weight)
    wrap(peft.utils.other.ModulesToSaveWrapper, "update", _warn_of_frozen_copy)
    wrap(importlib.import_module("transformers").PreTrainedModel, "load_adapter", _load_adapter)


def _inject_adapter(
    inject: Callable[..., None], tuner: Any, model: Any, adapter_name: str, *args: Any, **kw: Any
) -> None:
    if blocks := _blocks(model):
        _conversion()
    if smoothed := smoothed_modules(model):
        _check_fits_smoothed(tuner.peft_config[adapter_name], smoothed)
    # PEFT looks for its targets among the modules, so each expert has to be one meanwhile.
    shown = {b: b.show_all() for b in blocks.values() if isinstance(b, MXFP4Experts)}
    try:
        inject(tuner, model, adapter_name, *args, **kw)
    finally:
        for block, indices in shown.items():
            block.hide(indices)
    for layer in model.modules() if smoothed else ():
        if adapter_name in getattr(layer, "lora_A", ()):
            _undo_smoothing(layer, adapter_name)


def _conversion() -> Any:
    """PEFT's conversion of adapters for stacked experts, extended to ours."""
    try:
        conversion = importlib.import_module("peft.utils.transformers_weight_conversion")
    except ImportError:
        raise MXFP4Error("adapters on a model with MXFP4 experts need a newer PEFT") from None
    wrap(conversion, "convert_peft_config_for_transformers", _target_projections)
    wrap(conversion, "convert_peft_adapter_state_dict_for_transformers", _unstack_adapter)
    return conversion


def _check_fits_smoothed(config: Any, smoothed: dict[str, nn.Module]) -> None:
    parts = {part for path in smoothed for part in accumulate(path.split("."), "{}.{}".format)}
    saved = tuple(getattr(config, "modules_to_save", None) or ())
    obstacles = {
        "the factors of its smoothing are missing": not all(
            vars(module)[ATTRIBUTE] for module in smoothed.values()
        ),
        "only plain LoRA can be rescaled to fit": config.peft_type != "LORA" or config.use_dora,
        "the adapter holds biases or modules that smoothing rescaled": (
            getattr(config, "bias", "none") != "none" or any(p.endswith(saved) for p in parts)
        ),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise MXFP4Error(f"the model is smoothed, and {obstacle}; {_WITHOUT_SMOOTHING}")


def _undo_smoothing(layer: Any, adapter: str) -> None:
    """Let the adapter see the source's values, so that one adapter fits both models."""
    factors = vars(layer.get_base_layer()).get(ATTRIBUTE, {})
    if factors and adapter in getattr(layer, "lora_variant", ()):
        raise MXFP4Error(
            f"the model is smoothed, which this LoRA variant is not; {_WITHOUT_SMOOTHING}"
        )
    a, b = layer.lora_A[adapter], layer.lora_B[adapter]
    if "inputs" in factors:
        a.register_forward_pre_hook(partial(_multiply_input, factors["inputs"]))
    if "outputs" in factors:
        b.register_forward_hook(partial(_divide_output, output_factors(factors, b.out_features)))


def _multiply_input(factors: torch.Tensor, _: nn.Module, args: Any) -> torch.Tensor:
    return args[0] * factors.to(args[0])


def _divide_output(factors: torch.Tensor, _: nn.Module, __: Any, y: torch.Tensor) -> torch.Tensor:
    return y / factors.to(y)


def _float_weight(original: Callable[..., torch.Tensor], module: nn.Module) -> torch.Tensor:
    """DoRA takes the norm of each row of the weight plus the update."""
    if not isinstance(module, QuantizedLinear):
        return original(module)
    return unrotated_weight(module).to(module.weight.dtype)


def _warn_of_frozen_copy(update: Callable[..., None], wrapper: Any, *args: Any, **kw: Any) -> None:
    if frozen := list(quantized_layers(wrapper.original_module).values()):
        others = f" and {len(frozen) - 1} more" if len(frozen) > 1 else ""
        warnings.warn(
            f"modules_to_save covers {frozen[0].label}{others}, whose MXFP4 weights will not "
            "train; name such layers in target_modules, or in `ignore` when quantizing",
            stacklevel=3,
        )
    update(wrapper, *args, **kw)


def _target_projections(
    convert: Callable[..., None], peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Turn `target_parameters` that name stacks of experts into the layers that replace them."""
    convert(peft_config, model, *args, **kwargs)
    targets, used = set(getattr(peft_config, "target_parameters", None) or ()), set()
    if not targets or not (blocks := _blocks(model)):
        return
    already = _targeted_only_in_experts(peft_config, model)
    for path, block in blocks.items():
        for stack, projections in _stacks(block).items():
            name = f"{path}.{stack}"
            matching = {target for target in targets if f".{name}".endswith(f".{target}")}
            used |= matching
            if matching and not already.issuperset(projections):
                _add_targets(peft_config, name, len(block), projections)
    floats = [f".{name}" for name, _ in model.named_parameters()]
    gone = {target for target in used if not any(n.endswith(f".{target}") for n in floats)}
    peft_config.target_parameters = sorted(targets - gone) or None


def _targeted_only_in_experts(config: Any, model: nn.Module) -> set[str]:
    """Such names show that the adapter is made for separate layers, and has their ranks."""
    names = config.target_modules or ()
    elsewhere = {
        name.rpartition(".")[2]
        for name, _ in model.named_modules()
        if not EXPERT_NAME.fullmatch(name)
    }
    return set() if isinstance(names, str) else set(names) - elsewhere


def _add_targets(config: Any, stack: str, count: int, projections: tuple[str, ...]) -> None:
    from peft.utils.other import get_pattern_key

    path = stack.rpartition(".")[0]
    expression = rf"{re.escape(path)}\.\d+\.({'|'.join(projections)})"
    if not isinstance(config.target_modules, str):
        names = {f"{path}.{index}.{name}" for index in range(count) for name in projections}
        config.target_modules = names.union(config.target_modules or ())
    elif config.target_modules.lower() != "all-linear":
        config.target_modules += f"|{expression}"
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, field)
        if (key := get_pattern_key(list(values), stack)) in values:
            setattr(config, field, {expression: values[key]} | values)


def _unstack_adapter(
    convert: Callable[..., dict[str, torch.Tensor]],
    model: nn.Module,
    peft_config: Any,
    adapter_state_dict: dict[str, torch.Tensor],
    adapter_name: str = "default",
) -> dict[str, torch.Tensor]:
    """PEFT stacks the adapters of experts as it loads them, as the float model needs."""
    blocks = _blocks(model)
    blocks |= {_SAVED_PREFIX + path: block for path, block in blocks.items()}
    separate = {
        key: tensor
        for key, tensor in adapter_state_dict.items()
        if (match := _PROJECTION_KEY.fullmatch(key)) and match["experts"] in blocks
    }
    rest = {key: tensor for key, tensor in adapter_state_dict.items() if key not in separate}
    state = dict(convert(model, peft_config, rest, adapter_name))
    for path, block in blocks.items():
        stacks = {
            stack: projections
            for stack, projections in _stacks(block).items()
            if adapter_name in getattr(block[0][projections[0]], "lora_A", ())
        } or _stacks(block)
        for wrapper in (f"{path}.base_layer", path):  # a block's second stack wraps its first
            if f"{wrapper}.lora_A.weight" in state:
                factors = [state.pop(f"{wrapper}.lora_{factor}.weight") for factor in "AB"]
                separate |= _split_factors(path, block, stacks, *factors)
    return state | separate


def _load_adapter(load: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Transformers' own loader stacks the experts' adapters too, unless it gets a mapping."""
    if not _blocks(model):
        return load(model, *args, **kwargs)
    import peft
    from transformers.modeling_utils import LoadStateDictConfig

    conversion = _conversion()
    call = inspect.signature(load).bind(model, *args, **kwargs)
    given = call.arguments
    location, state = given.get("peft_model_id") or "", given.get("adapter_state_dict")
    if location or (state and given.get("peft_config")):
        settings = given.get("load_config") or LoadStateDictConfig()
        hub = {**(settings.download_kwargs or {}), **(given.get("adapter_kwargs") or {})}
        hub = {key: hub[key] for key in _HUB_OPTIONS if hub.get(key)}
        config = given.get("peft_config") or peft.PeftConfig.from_pretrained(location, **hub)
        state = state or peft.load_peft_weights(location, "cpu", **hub)
        given["adapter_state_dict"] = conversion.convert_peft_adapter_state_dict_for_transformers(
            model, config, state, given.get("adapter_name") or "default"
        )
        unchanged = conversion.WeightRenaming("lora_A", "lora_A")  # an empty mapping counts as none
        given["load_config"] = dataclasses.replace(settings, weight_mapping=[unchanged])
    return load(*call.args, **call.kwargs)


def _split_factors(
    path: str, block: Any, stacks: dict[str, tuple[str, ...]], a: torch.Tensor, b: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Give the factors to the first of `stacks` that they fit, and take that one out."""
    a, b = a.unflatten(0, (len(block), -1)), b.unflatten(1, (-1, len(block))).permute(2, 0, 1)
    if expert_loop.is_transposed(block.gating) and not hasattr(block.gating, "is_transposed"):
        a, b = b.mT, a.mT  # PEFT took the stack's inputs for its outputs
    for stack, projections in stacks.items():
        layer = block[0][projections[0]]
        if (b.shape[1], a.shape[2]) == (layer.out_features * len(projections), layer.in_features):
            del stacks[stack]
            return {
                f"{path}.{index}.{name}.lora_{factor}.weight": tensor[index]
                for name, rows in expert_loop.split_gate_up(block.gating, {stack: b}).items()
                for factor, tensor in (("A", a), ("B", rows))
                for index in range(len(block))
            }
    raise MXFP4Error(
        f"{path}: the adapter is for experts of {a.shape[2]} inputs and {b.shape[1]} outputs, "
        "which this block lacks; load it on the model that it was trained on"
    )


def _blocks(model: nn.Module) -> dict[str, Any]:
    kinds = MXFP4Experts, expert_loop.ExpertLoop
    return {p: m for p, m in model.named_modules() if isinstance(m, kinds) and "gating" in vars(m)}


def _stacks(block: Any) -> dict[str, tuple[str, ...]]:
    """The float model's stacks, in its order, and the projections that each one holds."""
    if "gate_proj" in block[0]:
        return {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    return {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
