"""A backward pass a block at a time. The blocks' inputs wait on the disk in between."""

import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import IO, Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from mxfp4_linear.calibration.blocks import ModelError, device_of, replacing_outputs
from mxfp4_linear.calibration.job import Batch, Job
from mxfp4_linear.calibration.ranks import Ranks
from mxfp4_linear.calibration.stream import Call, Stream, map_leaves
from mxfp4_linear.errors import MXFP4Error

LONGEST_SEQUENCE = 512  # the backward pass keeps all of one's activations in a block
_TOKENS_AT_ONCE = 2048  # each has a few rows as wide as the vocabulary


class NoGradientsError(Exception):
    """The memory ran out, or the model has no backward pass. All ranks raise it together."""


class Seen(NamedTuple):
    """One call of a module. The gradient is the output's."""

    input: torch.Tensor | None
    output: torch.Tensor
    gradient: torch.Tensor


Visit = Callable[[Batch, Call, dict[str, list[Seen]]], None]


class Step(NamedTuple):
    prefix: str
    block: nn.Module
    probe: Callable[[], torch.Tensor]  # runs the block on a few tokens
    # Must be called once. It shows each batch at the modules that are named.
    differentiate: Callable[[Collection[str], Visit], None]


def leading_sequences(sequences: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """The starts of the first few, all of one length, which have about `tokens` tokens."""
    starts = [ids[:, :LONGEST_SEQUENCE] for ids in sequences]
    return [
        ids for ids in starts[: -(-tokens // starts[0].numel())] if ids.shape == starts[0].shape
    ]


def pass_back(job: Job, sequences: Sequence[torch.Tensor], stage: str) -> Iterator[Step]:
    """Pass back gradients that are drawn from the predictions, from the last block on."""
    batches = [job.probe(sequences), *job.batches(sequences, _TOKENS_AT_ONCE)]
    with job.store.scratch_file() as file:
        tapes, prefixes = [_Tape(file) for _ in batches], []
        with _together(job.ranks), job.stream(batches, is_differentiable=True) as stream:
            for prefix in stream:
                with job.model.taken(prefix) as block:
                    for index, tape in enumerate(tapes):
                        stream.advance_one(block, index, tape.record(stream.call(index)))
                prefixes.append(prefix)
                job.progress(len(prefixes), 4 * max(len(job.model.blocks), len(prefixes)), stage)
            _start(job, stream, batches, tapes)
        for done, prefix in enumerate(reversed(prefixes), start=1):
            with job.model.taken(prefix) as block:
                probe = partial(tapes[0].last_call()[0].run, block, job.model.dtype)
                yield Step(prefix, block, probe, partial(_step, job, block, batches, tapes))
            job.progress(len(prefixes) + 3 * done, 4 * len(prefixes), stage)


def _start(job: Job, stream: Stream, batches: list[Batch], tapes: list["_Tape"]) -> None:
    with job.model.fast_head():
        for index in range(1, len(batches)):
            found = stream.result(index).checked()
            gradient = found.drawn_gradient(batches[index].first, job.model.device)
            tapes[index].send_back([found.values], [gradient])
            del found, gradient


def _step(
    job: Job,
    block: nn.Module,
    batches: list[Batch],
    tapes: list["_Tape"],
    names: Collection[str],
    visit: Visit,
) -> None:
    with _together(job.ranks):
        for batch, tape in zip(batches[1:], tapes[1:], strict=True):
            visit(batch, *_differentiate(block, job.model.dtype, tape, names))


@torch.enable_grad()
def _differentiate(
    block: nn.Module, dtype: torch.dtype | None, tape: "_Tape", names: Collection[str]
) -> tuple[Call, dict[str, list[Seen]]]:
    call, inputs, edges, known = tape.last_call()
    calls: list[tuple[str, Any, torch.Tensor]] = []
    outputs: list[torch.Tensor] = []

    def export(tensor: torch.Tensor) -> torch.Tensor:
        outputs.append(tensor)
        return tensor

    def keep(name: str, args: Any, output: torch.Tensor) -> torch.Tensor:
        calls.append((name, args[0].detach() if args else None, output.requires_grad_()))
        return output.clone()  # the model may change it in place

    with replacing_outputs(block, names, keep), ExitStack() as context:
        if device_of(block).type == "cuda":  # fused attention's gradients vary from run to run
            context.enter_context(sdpa_kernel(SDPBackend.MATH))
        map_leaves(torch.clone, call).complete(block, dtype, export)
    reached = [place for place in known if outputs[place].requires_grad]
    wanted = [*inputs, *(output for *_, output in calls)]
    if not (reached and wanted):
        return call, {}
    found = _gradients(
        [outputs[place] for place in reached],
        wanted,
        [known[place].to(outputs[place]) for place in reached],
        materialize_grads=True,
    )
    tape.send_back(edges, found[: len(inputs)])
    seen: dict[str, list[Seen]] = {}
    for (name, x, output), gradient in zip(calls, found[len(inputs) :], strict=True):
        seen.setdefault(name, []).append(Seen(x, output.detach(), gradient))
    return call, seen


def _gradients(*args: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    """On this thread. Autograd's own has no CUDA context at first, of which cuBLAS warns."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(*args, **options)


@contextmanager
def _together(ranks: Ranks) -> Iterator[None]:
    cause = None
    try:
        yield
    except (RuntimeError, ModelError) as error:
        cause = str(error).partition("\n")[0] or repr(error)
    if cause := next(filter(None, ranks.each(cause)), None):
        raise NoGradientsError(cause)


class _Spilled(NamedTuple):
    """Stands for a tensor in a call."""

    place: int
    device: torch.device
    dtype: torch.dtype
    edge: GradientEdge | None


class _Tape:
    """One run's calls of blocks. Autograd sees only what the model computes in between."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._anchor = file, torch.zeros((), device="cpu", requires_grad=True)
        # Each call, where its tensors lie, and the gradients of its outputs so far, by place.
        self._calls: list[tuple[Call, range, dict[int, torch.Tensor]]] = []

    def record(self, call: Call) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return what the call's outputs must pass through."""
        tensors: list[torch.Tensor] = []

        def spill(tensor: torch.Tensor) -> _Spilled:
            edge = get_gradient_edge(tensor) if tensor.requires_grad else None
            tensors.append(tensor.detach().to("cpu", torch.bfloat16 if edge else None, copy=True))
            return _Spilled(len(tensors) - 1, tensor.device, tensor.dtype, edge)

        with torch.enable_grad():
            call, buffer = map_leaves(spill, call), io.BytesIO()
        torch.save(tensors, buffer)
        try:
            start = self._file.seek(0, io.SEEK_END)
            span = range(start, start + self._file.write(buffer.getbuffer()))
            self._file.flush()
        except OSError as error:
            raise MXFP4Error(f"cannot keep the blocks' inputs on disk: {error.strerror}") from None
        gradients: dict[int, torch.Tensor] = {}
        self._calls.append((call, span, gradients))
        return partial(self._export, gradients, count())

    def last_call(
        self,
    ) -> tuple[Call, list[torch.Tensor], list[GradientEdge], dict[int, torch.Tensor]]:
        """Pop a call, its inputs that take gradients, their edges, and its outputs' gradients."""
        call, span, gradients = self._calls.pop()
        self._file.seek(span.start)
        tensors = torch.load(io.BytesIO(self._file.read(len(span))), weights_only=True)
        inputs, edges = [], []

        def restore(spilled: _Spilled) -> torch.Tensor:
            tensor = tensors[spilled.place].to(spilled.device, spilled.dtype)
            if spilled.edge:
                inputs.append(tensor.requires_grad_())
                edges.append(spilled.edge)
            return tensor

        call, known = map_leaves(restore, call, _Spilled), dict(gradients)
        gradients.clear()  # the graph still refers to it
        return call, inputs, edges, known

    def send_back(self, outputs: Sequence[Any], gradients: Sequence[torch.Tensor]) -> None:
        """Carry gradients as far as the outputs of earlier blocks."""
        if outputs:
            _gradients(outputs, self._anchor, gradients, retain_graph=True, allow_unused=True)

    @torch.enable_grad()
    def _export(
        self, gradients: dict[int, torch.Tensor], places: Iterator[int], tensor: torch.Tensor
    ) -> torch.Tensor:
        place = next(places)
        if not tensor.is_floating_point():
            return tensor
        return _Collecting.apply(self._anchor, tensor.detach(), gradients, place)


class _Collecting(torch.autograd.Function):
    """Sums a tensor's gradients without keeping the tensor alive, as a leaf would."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor, *where: Any) -> torch.Tensor:
        ctx.where = where
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        gradients, place = ctx.where
        gradients[place] = gradient + gradients.get(place, 0)
        return None, None, None, None
