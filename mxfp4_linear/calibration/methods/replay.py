"""Run a function of many small operations from a GPU graph, where launches would take most time."""

import functools
import threading
from collections.abc import Callable

import torch

from mxfp4_linear.kernels.runtime.driver import capture_stream

Step = Callable[..., tuple[torch.Tensor, ...]]

_MOST_GRAPHS = 48


def replayed(function: Step) -> Step:
    """It takes float32 tensors and must not read their values on the host.

    Its results last only until its next call.
    """

    @functools.wraps(function)
    def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not tensors[0].is_cuda:
            return function(*tensors)
        if _captured.cache_info().currsize == _MOST_GRAPHS:
            _captured.cache_clear()  # all at once, since they share cuBLAS's workspace
        shapes = tuple(tensor.shape for tensor in tensors)
        graph, inputs, outputs = _captured(
            function, shapes, tensors[0].device, threading.get_ident()
        )
        for kept, tensor in zip(inputs, tensors, strict=True):
            kept.copy_(tensor)
        graph.replay()
        return outputs

    return call


@functools.cache
@torch.inference_mode(False)  # so that calls in either mode can fill the inputs
def _captured(
    function: Step, shapes: tuple[torch.Size, ...], device: torch.device, _thread: int
) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor], tuple[torch.Tensor, ...]]:
    inputs = [torch.ones(shape, dtype=torch.float32, device=device) for shape in shapes]
    with torch.cuda.device(device):
        function(*inputs)  # sets up what a capture may not
        graph, stream = torch.cuda.CUDAGraph(), capture_stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function(*inputs)
    return graph, inputs, outputs
