"""A model that Transformers has built on the meta device, and some of whose layers we fill.

Transformers loads every parameter that the model has. A layer is deferred by taking its weight out
of the parameters, so no float copy is ever made, and it is filled once the rest has loaded.
`HfQuantizer`'s own operations would not do: they get a weight after it has been cast to the model's
dtype, which changes its codes, and calibration needs no weight read until its block's turn.
"""

import copy
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mxfp4_linear.checkpoints.encodings import RUNTIME_SCALE_NAMES
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.checkpoints.float_layer import check_finite
from mxfp4_linear.checkpoints.reader import LayerTensors
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.linears import (
    is_conv1d,
    is_linear,
    layer_in_place_of,
    linear_shape,
    linear_weight,
    replace,
)
from mxfp4_linear.model.loader.rearranging import (
    Layer,
    Placed,
    RearrangedError,
    Rows,
    experts_renaming,
    trace,
)
from mxfp4_linear.model.swap import unstack_around
from mxfp4_linear.recipe.architectures import EXPERT_NAME, NUMBERED_PROJECTIONS
from mxfp4_linear.recipe.names import NamePatterns

# Gives a layer's quantized tensors or its float `[N, K]` weight, on a device.
Reader = Callable[[torch.device], LayerTensors | torch.Tensor]


class Skeleton:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.deferred: dict[str, nn.Module] = {}
        self.afterwards: list[Callable[[], None]] = []  # what `fill` does once the layers are there
        self._readers: dict[str, Reader] = {}
        self._postponed: dict[str, dict[str, Reader]] = {}  # by block
        conversions = get_model_conversion_mapping(model)
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._experts_renaming = experts_renaming(model)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._expert_biases: dict[str, StoredTensor] = {}
        self._kept_in_float32 = NamePatterns(model._get_dtype_plan(model.dtype), loose=True)
        self._ignored_keys = {rf"[._]({'|'.join(RUNTIME_SCALE_NAMES)})$"}

    def path_of(self, layer: str) -> str | None:
        """Return the module path of a checkpoint's layer, if the model takes it as it is."""
        is_converted = rename_source_key(f"{layer}.weight", self._renamings, self._converters)[1]
        for path in self._spellings(self._renamed(layer), layer):
            if path in self._modules and is_converted is None:
                return path
            if (expert := EXPERT_NAME.fullmatch(path)) and expert["experts"] in self._modules:
                return self._expert_path(expert)
        return None

    def place(self, layers: Iterable[Layer]) -> dict[str, Placed[Layer]]:
        """Return the model's layers that these make, leaving out those it has no part for."""
        placed: dict[str, Placed[Layer]] = {}
        others: dict[str, Layer] = {}
        for layer in layers:
            with naming(layer.name):
                if path := self.path_of(layer.name):
                    placed[path] = Placed(Rows((layer.name,)), [layer])
                    continue
            renamed = self._renamed(layer.name)
            if any(path in self._modules for path in self._parents(renamed)):
                others[renamed] = layer
        tracing = trace(self.model, self._converters, {k: v.shape[0] for k, v in others.items()})
        for name in tracing.untraceable:
            raise RearrangedError(
                f"{others[name].name}: Transformers transposes this weight as it loads, or merges "
                "it with one of another precision; convert the model again with --ignore for it"
            )
        for name, rows in tracing.results.items():
            parts = [others[source] for source in rows.sources]
            if len({part.shape[1] for part in parts}) > 1:
                raise MXFP4Error(f"{parts[0].name}: the layers merged with it have other widths")
            if path := next((p for p in self._spellings(name) if p in self._modules), None):
                placed[path] = Placed(Rows(tuple(part.name for part in parts), rows.index), parts)
        return placed

    def defer(self, path: str, layer: Placed[Layer], read: Reader | None, bits: float) -> nn.Module:
        """Keep Transformers from loading this weight, which `fill` will take from `read`."""
        unstack_around(self.model, path)
        try:
            module: nn.Module = self.model.get_submodule(path)
            weight = module.get_parameter("weight")
        except AttributeError:
            raise MXFP4Error(f"the config describes no layer {path} to hold it") from None
        expected = linear_shape(module) if is_linear(module) else tuple(weight.shape)
        if layer.shape != expected:
            raise MXFP4Error(
                f"its weights are {list(layer.shape)}; the config implies {list(expected)}"
            )
        has_bias = getattr(module, "bias", None) is not None
        if not has_bias and any(part.bias for part in layer.parts):
            raise MXFP4Error("the checkpoint has a bias for it, but the config describes none")
        if has_bias and isinstance(self._block_of(path), expert_loop.ExpertLoop):
            self._defer_bias(path, module, layer.parts[0].bias)
        dtype = torch.float32 if self._kept_in_float32.matches(path) else weight.dtype
        del module.weight
        # A plain attribute, for code that initializes by name.
        module.weight = weight.detach().to(dtype)
        module.weight._is_hf_initialized = True  # type: ignore[attr-defined]
        # Device maps count buffers, and Transformers moves this one to the layer's device.
        reserved = torch.empty(
            int(math.prod(expected) * bits / 8), dtype=torch.uint8, device="meta"
        )
        module.register_buffer("reserved", reserved, persistent=False)
        self.deferred[path] = module
        if read:
            self._readers[path] = read
        for name in (*layer.rows.sources, path):
            self._ignore_keys_under(name)
        return module

    def ignore_keys(self, pattern: str) -> None:
        self._ignored_keys.add(pattern)

    def finish_deferring(self) -> None:
        self._untie()
        known = self.model._keys_to_ignore_on_load_unexpected or ()
        self.model._keys_to_ignore_on_load_unexpected = {*known, *self._ignored_keys}
        for path, module in self.model.named_modules():
            if isinstance(module, expert_loop.ExpertLoop):
                for name, _ in module.named_parameters(path):
                    raise MXFP4Error(f"the checkpoint has no weights for {name}")
                for stack in expert_loop.STACKS:  # some models initialize these from the parent
                    setattr(module, stack, torch.empty(0))

    def postpone(self, blocks: Iterable[str]) -> None:
        """Leave these modules' deferred layers empty. Only a `filled_copy` will have them."""
        for prefix in blocks:
            paths = [path for path in self._readers if path.startswith(f"{prefix}.")]
            self._postponed[prefix] = {path: self._readers.pop(path) for path in paths}
            for path in paths:
                del self.deferred[path].reserved

    def fill(self) -> None:
        self._finish_loading()
        for path, read in self._readers.items():
            device = self.deferred[path].get_buffer("reserved").device
            del self.deferred[path].reserved
            self._fill(self.model, path, path, read(device))
        for step in self.afterwards:
            step()

    def filled_copy(
        self, prefix: str, device: torch.device, dtype: torch.dtype | None = None
    ) -> nn.Module:
        """Read a block that was postponed."""
        block: nn.Module = copy.deepcopy(self.model.get_submodule(prefix)).to(device, dtype)
        for path, read in self._postponed[prefix].items():
            self._fill(block, path.removeprefix(f"{prefix}."), path, read(device), dtype)
        return block

    def _fill(
        self,
        owner: nn.Module,
        name: str,
        path: str,
        weight: LayerTensors | torch.Tensor,
        dtype: torch.dtype | None = None,
    ) -> None:
        """The layer at `path` in the model has this name in `owner`."""
        module = owner.get_submodule(name)
        if isinstance(weight, torch.Tensor):
            weight = weight.T.contiguous() if is_conv1d(module) else weight
            module.weight = nn.Parameter(weight.to(dtype or linear_weight(module).dtype))
            if (bias := self._expert_bias(path, weight.device)) is not None:
                module.bias = nn.Parameter(bias.to(linear_weight(module).dtype))
        else:  # its bias is the one that Transformers loaded, or an expert's
            tensors = weight._replace(bias=self._expert_bias(path, weight.packed.device))
            replace(owner, name, layer_in_place_of(module, path, tensors))

    def _finish_loading(self) -> None:
        for module in self.model.modules():
            if isinstance(module, expert_loop.ExpertLoop):
                for stack in expert_loop.STACKS:
                    delattr(module, stack)
        # Saving undoes the conversions that loading used, and Transformers knows only its own.
        known = [conversion.source_patterns for conversion in self.model._weight_conversions]
        self.model._weight_conversions += [
            c for c in self._converters if c.was_used() and c.source_patterns not in known
        ]
        # Some releases of Transformers skip this check whenever there is a quantizer.
        for name, parameter in self.model.named_parameters():
            if parameter.shape != self._shapes.get(name, parameter.shape):
                raise MXFP4Error(
                    f"{name} has shape {list(parameter.shape)} in the checkpoint; "
                    f"the config implies {list(self._shapes[name])}"
                )

    def _block_of(self, path: str) -> nn.Module | None:
        expert = EXPERT_NAME.fullmatch(path)
        return self.model.get_submodule(expert["experts"]) if expert else None

    def _defer_bias(self, path: str, module: nn.Module, bias: StoredTensor | None) -> None:
        """An expert's is a row of a stack, which Transformers would not find."""
        if bias is None:
            raise MXFP4Error("the config gives it a bias, which the checkpoint lacks")
        module.register_parameter("bias", None)
        self._expert_biases[path] = bias

    def _expert_bias(self, path: str, device: torch.device) -> torch.Tensor | None:
        bias = self._expert_biases.get(path)
        with naming(path):
            return None if bias is None else check_finite(bias.read()).to(device)

    def _renamed(self, layer: str) -> str:
        key: str = rename_source_key(f"{layer}.weight", self._renamings, [])[0]
        return key.removesuffix(".weight").replace(*self._experts_renaming)

    def _spellings(self, *names: str) -> list[str]:
        """A checkpoint may have been saved with or without the head around the base model."""
        prefix = f"{self.model.base_model_prefix}."
        return [s for name in names for s in (name, prefix + name, name.removeprefix(prefix))]

    def _parents(self, layer: str) -> list[str]:
        """The spellings of the numbered block that holds a layer, or of the model itself."""
        block = re.match(r".*?\.\d+(?=\.)", layer)
        return self._spellings(block[0] if block else "")

    def _expert_path(self, expert: re.Match[str]) -> str:
        stacked = self._modules[expert["experts"]]
        if not expert_loop.can_unstack(stacked):
            raise RearrangedError(
                f"{type(stacked).__name__} stacks its experts in a form that is not supported; "
                "convert the model again with --ignore experts"
            )
        projection = NUMBERED_PROJECTIONS.get(expert["projection"], expert["projection"])
        return f"{expert['experts']}.{expert['index']}.{projection}"

    def _untie(self) -> None:
        tied = self.model.all_tied_weights_keys
        for follower, leader in list(tied.items()):
            if follower.removesuffix(".weight") in self.deferred:  # it has a weight of its own
                del tied[follower]
                config = self.model.config
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            elif leader.removesuffix(".weight") in self.deferred:
                raise MXFP4Error(f"{leader} is stored quantized, but {follower} is tied to it")

    def _ignore_keys_under(self, name: str) -> None:
        expert = EXPERT_NAME.fullmatch(name)
        name = expert["experts"] if expert else name
        name = re.escape(name.removeprefix(f"{self.model.base_model_prefix}."))
        # One expression for all blocks, or the search would take time in the square of the layers.
        self.ignore_keys(r"(^|\.)" + re.sub(r"\d+", r"\\d+", name) + r"\.(?!bias$)")
