"""Find the dense calls that may read their weights while the kernel before them still runs.

A call of ours lets the next kernel start only once all work before it has ended. So where a graph
shows that nothing comes between two calls, only the first could be writing the second's weights.
"""

from typing import Any

from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.weights.packed import buffer_shapes

_last: tuple[nvidia.Node | None, Call] = None, Call()  # our last kernel, and its call


def capture(stream: int, launches: list[nvidia.Launch], arguments: Any) -> None:
    """Launch one product's kernels into a graph. This changes the `arguments`."""
    global _last
    (node, earlier), call = _last, arguments.owner
    if node and node == nvidia.capture_end(stream):
        call.follows_our_call = not _writes_weights(earlier, call)
    for launch in launches:
        launch(arguments)
    _last = nvidia.capture_end(stream), call


def _writes_weights(first: Call, second: Call) -> bool:
    outputs = (first.y, first.n), (first.new_residual, first.k)
    sizes = [rows * width for rows, width in buffer_shapes(second.n, second.k)]
    return any(
        output and output < start + size and start < output + 2 * first.tokens * columns
        for output, columns in outputs
        for matrix in (second.weight, second.gate)
        for start, size in zip(matrix[:2], sizes, strict=False)  # the rest is read after waiting
    )
