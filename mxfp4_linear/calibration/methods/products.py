"""Matrix products with shorter operands than float32, where the hardware is quicker so.

That is TF32 on a GPU, and bfloat16 on a CPU that has instructions for it. It is enough to run text
and to sum statistics, but not to factorize.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_FEWEST_ELEMENTS = 1 << 15  # in smaller operands, casts and oneDNN's set-up outweigh the gain


@cache
def cpu_has_bfloat16() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """For a model's linear layers. On a GPU, also for any other product, such as those below."""
    if device.type == "cuda":
        return _tensor_cores()
    return _ShortLinears() if device.type == "cpu" and cpu_has_bfloat16() else nullcontext()


def operand(tensor: torch.Tensor) -> torch.Tensor:
    """Shortens it once, for several products."""
    is_shortened = tensor.is_cpu and tensor.numel() >= _FEWEST_ELEMENTS and cpu_has_bfloat16()
    return tensor.bfloat16() if is_shortened else tensor


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.matmul(*_alike(left, right)).float()


def add_product_(sums: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    left, right = _alike(left, right)
    return sums.addmm_(left, right) if left.dtype == sums.dtype else sums.add_(left @ right)


def _alike(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    left, right = operand(left), operand(right)
    return (left, right) if left.dtype == right.dtype else (left.bfloat16(), right.bfloat16())


class _ShortLinears(TorchFunctionMode):
    """Autocast would also change the dtype that the model's own code meets."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not linear or kwargs or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        x, weight, *bias = args
        weight = operand(weight)
        y = linear(x.to(weight.dtype), weight).float()
        return y + bias[0] if bias and bias[0] is not None else y


@contextmanager
def _tensor_cores() -> Iterator[None]:
    # Torch has an old flag and a new one, and raises an error wherever it finds that they disagree.
    # The new one can always be read, and the old one sets both.
    flags = torch.backends.cuda.matmul
    if (before := flags.fp32_precision) == "tf32":
        yield
        return
    flags.allow_tf32 = True
    try:
        yield
    finally:
        flags.allow_tf32 = False
        flags.fp32_precision = before
