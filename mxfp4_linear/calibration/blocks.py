"""A model as numbered blocks, of which only one at a time needs its weights."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.errors import FallbackWarning, MXFP4Error

HOST = torch.device("cpu")
_Value = TypeVar("_Value")


class ReachedError(Exception):
    """Ends a run at the point of interest."""


class ModelError(MXFP4Error):
    """The model's own code failed. The way out depends on the command."""


@dataclass(frozen=True)
class Blockwise:
    model: Any  # runs all that lies around the blocks
    blocks: Mapping[str, nn.Module]  # its own, by path, which may have no weights
    take: Callable[[str], nn.Module]  # a frozen copy of one, with its weights, to be used up
    device: torch.device  # of those copies, or of the first
    dtype: torch.dtype | None = None  # in which they compute, if not in the model's

    @contextmanager
    def taken(self, prefix: str) -> Iterator[nn.Module]:
        """Frees the weights afterwards, whatever still refers to the block."""
        block = self.take(prefix)
        yield block
        for module in block.modules():
            module._parameters.clear()
            module._buffers.clear()
            module._forward_pre_hooks.clear()

    @contextmanager
    def fast_head(self) -> Iterator[None]:
        """Have the output head run with fast products, and on the device if it fits."""
        head = twin = self.model.get_output_embeddings()
        if head is None:
            yield
            return
        if self.device != HOST and device_of(head) == HOST:
            try:
                moved = {id(p): nn.Parameter(p.to(self.device), False) for p in head.parameters()}
                twin = copy.deepcopy(head, moved)
            except torch.OutOfMemoryError:
                message = f"the output head does not fit {self.device}, so the host runs it"
                warnings.warn(message, FallbackWarning, stacklevel=1)
        forward, device = twin.forward, device_of(twin)

        def run(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            """Back where it came from, since the model may add a tensor of its own."""
            with fast_products(device):
                return forward(hidden.to(device), *args, **kwargs).to(hidden.device)

        with standing_in({head: run}):
            yield


def blocks_around(model: nn.Module, layers: Iterable[str]) -> dict[str, nn.Module]:
    """The outermost numbered modules that hold these layers, and that can be called."""
    found: dict[str, nn.Module] = {}
    for layer in layers:
        parts = layer.split(".")
        first = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts))
        for end in range(first + 1, len(parts)):
            module = model.get_submodule(prefix := ".".join(parts[:end]))
            if type(module).forward is not nn.Module.forward:
                found[prefix] = module
                break
    return found


def within(prefix: str, by_path: Mapping[str, _Value]) -> dict[str, _Value]:
    start = f"{prefix}."
    return {path.removeprefix(start): v for path, v in by_path.items() if path.startswith(start)}


def device_of(module: nn.Module) -> torch.device:
    return next((t.device for t in (*module.parameters(), *module.buffers())), HOST)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def parked(tensor: torch.Tensor) -> torch.Tensor:
    """A bfloat16 copy for later. It waits on the host, unless its GPU is mostly free."""
    tensor = tensor.detach().to(torch.bfloat16, copy=True)
    return tensor if is_mostly_free(tensor.device) else tensor.cpu()


def is_mostly_free(device: torch.device, share: float = 0.75) -> bool:
    """Whether this is a GPU, with that share left of what this process could have."""
    if device.type != "cuda":
        return False
    return torch.cuda.memory_allocated(device) < (1 - share) * gpu_memory(device)


def gpu_memory(device: torch.device) -> int:
    """The bytes that this process could have, with those that it has."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Torch prefers it on Hopper, but it takes some 50 ms to plan for each new length."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def watching(block: nn.Module, watchers: Mapping[str, Callable[..., None]]) -> ExitStack:
    """Show the watchers the arguments of these modules, before any is rounded."""
    hooks = ExitStack()
    for name, watch in watchers.items():
        hook = partial(_show, watch)
        hooks.enter_context(
            block.get_submodule(name).register_forward_pre_hook(
                hook, with_kwargs=True, prepend=True
            )
        )
    return hooks


def _show(watch: Callable[..., None], _: nn.Module, args: Any, kwargs: Any) -> None:
    watch(*args, *kwargs.values())


def replacing_outputs(
    block: nn.Module, names: Iterable[str], replace: Callable[[str, Any, torch.Tensor], Any]
) -> ExitStack:
    """`replace` takes a module's name, its arguments and its output."""

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> Any:
        return replace(name, args, output) if torch.is_tensor(output) else output

    hooks = ExitStack()
    for name in names:
        hooks.enter_context(block.get_submodule(name).register_forward_hook(partial(hook, name)))
    return hooks


@contextmanager
def standing_in(stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    patched = {module: vars(module).get("forward") for module in stand_ins}  # as Accelerate does
    for module, stand_in in stand_ins.items():
        module.forward = stand_in
    try:
        yield
    finally:
        for module, forward in patched.items():
            del module.forward
            if forward is not None:
                module.forward = forward


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except (MXFP4Error, ReachedError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # model code fails with whatever error comes
        raise ModelError(f"{failure} ({error!r})") from error


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise MXFP4Error(f"{error}; {remedy}") from error.__cause__
