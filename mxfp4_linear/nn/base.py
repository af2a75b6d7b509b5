"""What our modules share: frozen weights, an operation, and a plain state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from mxfp4_linear import ON_FIRST_MODULE, migrate
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES, ROTATION_KEY
from mxfp4_linear.kernels.dispatch.warmup import CallSettings, prepare_all
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS
from mxfp4_linear.operation import Operation, scheme_named
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.placeholder import WeightPlaceholder, refuse_weight

# Not named `weight`: a tool that assigned a checkpoint's plain bytes to it would go unnoticed.
BUFFER_NAMES = ("shuffled_codes", "shuffled_scales", "row_ranges", "input_scale")


class PackedModule(nn.Module):
    """Holds weights as the kernels read them, and saves and loads them in the plain layout."""

    name: str
    operation: Operation
    dtype_marker: Tensor  # empty; follows .to() and .half() even when there is no bias

    _PACKED: ClassVar[tuple[str, ...]] = BUFFER_NAMES  # how the buffers end that no cast changes
    _version = 2  # A state of version 1 does not record rotation.
    # Keys of the state that name no tensor of the module. Distributed checkpoints look every key
    # up as an attribute, so each has one.
    _STATE_ONLY: ClassVar[tuple[str, ...]]
    input_rotation = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        while ON_FIRST_MODULE:  # unpickling and copying come here too
            ON_FIRST_MODULE[0]()
            del ON_FIRST_MODULE[:1]
        return super().__new__(cls)

    @property
    def label(self) -> str:
        """What error messages call this module."""
        raise NotImplementedError

    @property
    def scheme(self) -> str:
        return self.operation.scheme.name

    @scheme.setter
    def scheme(self, name: str) -> None:
        self.operation = self.operation._replace(scheme=scheme_named(name))

    @property
    def rotate(self) -> bool:
        return self.operation.rotate

    @rotate.setter
    def rotate(self, rotate: bool) -> None:
        self.operation = self.operation._replace(rotate=rotate)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, WeightPlaceholder):  # as pruning tries
            refuse_weight(self.label)
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._STATE_ONLY or name == ROTATION_KEY:
            raise MXFP4Error(
                f"{self.label}: .{name} cannot be assigned, because the weights are packed; "
                "use load_state_dict, or give functional_call the module's named_buffers()"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate.module_state(self, state))

    def __prepare_scriptable__(self) -> NoReturn:
        raise MXFP4Error(
            f"{self.label}: torch.jit.script cannot compile it; use torch.compile or torch.export"
        )

    def _as_leaf(self, *arguments: Any) -> Any:
        """Record the call in a `torch.fx` graph, as one of `nn.Linear` is."""
        tracer = next(each.tracer for each in arguments if isinstance(each, fx.Proxy))
        assert isinstance(tracer, fx.Tracer)
        if not (path := tracer.path_of_module(self)):
            raise MXFP4Error(f"{self.label}: torch.fx traces it only inside another module")
        return tracer.create_proxy("call_module", path, arguments, {})

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        """The kinds of call to warm up. `dtype` is the input's, or None for the module's own."""
        raise NotImplementedError

    def _plain_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _plain_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        """The keys that must load together, and those that may come with them."""
        raise NotImplementedError

    def _load_plain(self, state: Mapping[str, Tensor], replace_storage: bool) -> None:
        """Check everything, and only then write."""
        raise NotImplementedError

    def _hold(self, weight: PackedWeight, prefix: str = "") -> None:
        for name, tensor in zip(BUFFER_NAMES, (*weight[:3], weight.input_scale), strict=True):
            self.register_buffer(prefix + name, tensor, persistent=False)
        setattr(self, prefix + "spread", weight.spread)

    def _mark(self, dtype: torch.dtype | None, device: torch.device | str | None) -> None:
        marker = torch.empty(0, dtype=dtype, device=device)
        self.register_buffer("dtype_marker", marker, persistent=False)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        packed = {id(tensor) for key, tensor in self._buffers.items() if key.endswith(self._PACKED)}

        def keep_dtype(tensor: Tensor) -> Tensor:
            """`.half()` would round a static scale, and `.type()` casts even packed bytes."""
            if id(tensor) not in packed:
                return fn(tensor)
            with torch.inference_mode(False):  # keeps a version counter, which notices reloads
                moved: Tensor = fn(tensor)
                return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keep_dtype, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + key, tensor) for key, tensor in self._plain_state().items())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.rotate:
            marker = self.dtype_marker.new_full((1,), BLOCK_SIZE, dtype=torch.uint8)
            destination[prefix + ROTATION_KEY] = marker

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        needed, optional = self._plain_keys()
        keys = (*needed, *optional, ROTATION_KEY)
        own = {
            key: state_dict[prefix + key] for key in (*keys, "bias") if prefix + key in state_dict
        }
        absent = [prefix + key for key in needed if key not in own]
        missing_keys += absent
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            with naming(prefix + needed[0]):
                for key, value in own.items():
                    if not isinstance(value, Tensor):
                        raise MXFP4Error(f"{key} is a {type(value).__name__}, not a tensor")
                if absent and any(key in own for key in keys):
                    raise MXFP4Error(
                        f"a layer's quantized tensors load together, but {absent[0]} is missing; "
                        "if these are float weights, quantize them first"
                    )
                self._check_state(own)
                if not absent:
                    self._check_rotation(own.get(ROTATION_KEY), local_metadata.get("version", 1))
                    self._check_has_storage(assign or own[needed[0]].is_meta)
                    self._load_plain(own, replace_storage=assign)
        except MXFP4Error as error:
            error_msgs.append(str(error))
            return
        handled = {prefix + key for key in keys}
        rest = {key: value for key, value in state_dict.items() if key not in handled}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _check_state(self, state: Mapping[str, Tensor]) -> None:
        """Check what torch itself will load, before anything is written."""

    def _check_rotation(self, marker: Tensor | None, version: int) -> None:
        is_recorded = marker is not None
        if (
            marker is not None
            and not marker.is_meta
            and marker.flatten()[:2].tolist() != [BLOCK_SIZE]
        ):
            raise MXFP4Error(
                f"its {ROTATION_KEY} is not one that state_dict() wrote; "
                "read a checkpoint with from_safetensors or load_model"
            )
        if self.rotate and not is_recorded and version < self._version:
            raise MXFP4Error(
                "the weights do not say that they are rotated, and this layer has rotate=True; if "
                "version 0.1.0 saved them from a rotated layer, load "
                "mxfp4_linear.migrate.mark_rotated(state, model), and else use rotate=False"
            )
        if is_recorded != bool(self.rotate):
            raise MXFP4Error(
                f"the weights were saved with rotate={is_recorded}, and this layer has "
                f"rotate={self.rotate}; make it with the same rotation"
            )

    def _check_has_storage(self, needs_none: bool) -> None:
        if self.dtype_marker.is_meta and not needs_none:
            raise MXFP4Error(
                "the layer is on the meta device; pass assign=True, or call to_empty() first"
            )


def warm_up(
    model: nn.Module, max_tokens: int = TOKEN_BUCKETS[-1], dtype: torch.dtype | None = None
) -> None:
    """Compile every kernel that the model's MXFP4 modules need for 1 to `max_tokens` tokens.

    `dtype` is that of the inputs, and defaults to each module's own.
    """
    callers: list[Any] = [each for each in model.modules() if hasattr(type(each), "_calls")]
    prepare_all((call for caller in callers for call in caller._calls(dtype)), max_tokens)


def check_bias(bias: Tensor, shape: tuple[int, ...], device: torch.device | None = None) -> None:
    if bias.shape != shape or bias.dtype not in FLOAT_DTYPES:
        raise MXFP4Error(
            f"the bias is {bias.dtype} of shape {list(bias.shape)}; "
            f"it must be bfloat16, float16 or float32 of shape {list(shape)}"
        )
    if device is not None and bias.device != device:
        raise MXFP4Error(
            f"the bias is on device {bias.device} and the weights on {device}; "
            "move them to one device"
        )
    if not bias.is_meta and not bias.isfinite().all():
        raise MXFP4Error("the bias holds non-finite values (NaN or Inf); repair the source weights")


def check_codes(packed: Tensor, shape: tuple[int, ...]) -> None:
    if packed.shape != shape:
        raise MXFP4Error(
            f"the weight is {packed.dtype} of shape {list(packed.shape)}, where this layer "
            f"needs uint8 codes of shape {list(shape)}, as quantize() returns"
        )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`."""
    return "forward" in module.__dict__ or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
