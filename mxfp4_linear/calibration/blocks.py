"""A model's decoder blocks, run one at a time, so that only one is ever in float on the device."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from mxfp4_linear.errors import MXFP4Error

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Call:
    """What a block is given besides its hidden states: masks, positions and the like."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ReachedError(Exception):
    """Ends a run at the point of interest."""


class Stream:
    """Sequences on their way through the blocks. Between steps they wait on the host."""

    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module],
        sequences: Sequence[torch.Tensor],
    ) -> None:
        self._model, self._blocks, self._sequences = model, blocks, sequences
        self._recorder = recorder = _Recorder(len(blocks))
        with _standing_in(blocks, recorder.stand_in):  # so the blocks need no weights yet
            for ids in sequences:
                with explaining(f"the model cannot run on {ids.numel()} tokens"):
                    recorder.record(partial(self._run_model, ids))
        self._hidden, self._calls = recorder.inputs, recorder.calls
        self._dtype = self._hidden[0].dtype
        self.current = 0  # the sequence that is running

    def __len__(self) -> int:
        return len(self._hidden)

    @property
    def current_length(self) -> int:
        return self._sequences[self.current].numel()

    def hidden(self, index: int) -> torch.Tensor:
        return self._hidden[index]

    def bookmark(self) -> "Stream":
        """A copy that stays at this block, in half the memory."""
        other = copy.copy(self)
        other._hidden, other._calls = list(map(offloaded, self._hidden)), self._calls[:1]
        return other

    def run(self, block: nn.Module, index: int, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """Return the next block's float32 output for a sequence, or for `hidden` in its place."""
        device = next(block.parameters()).device

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)

        self.current, call = index, self._calls[0][index]
        args, values = _map_tensors(move, call.args), _map_tensors(move, call.kwargs.values())
        kwargs = dict(zip(call.kwargs, values, strict=True))
        with explaining("a block cannot run apart from the others"):
            output = block(move(self._hidden[index] if hidden is None else hidden), *args, **kwargs)
        return output if isinstance(output, torch.Tensor) else output[0]

    def advance(self, block: nn.Module) -> None:
        for index in range(len(self)):
            self._hidden[index] = self.run(block, index).cpu()
        del self._calls[0]

    def finish(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        """Return a sequence's logits, given the last block's output."""
        output = self._recorder.as_output(hidden.to(self._model.device, self._dtype))
        with (
            _standing_in(self._blocks, lambda _: lambda *args, **kwargs: output),
            explaining("the model cannot run without its blocks"),
        ):
            return self._run_model(self._sequences[index])[0][0]

    @contextmanager
    def head_on(self, device: torch.device) -> Iterator[None]:
        """Have `finish` use a copy on `device` of an output head that is on the host."""
        head = self._model.get_output_embeddings()
        if head is None or any(p.device != HOST for p in head.parameters()):
            yield
            return
        moved = {id(p): nn.Parameter(p.to(device), requires_grad=False) for p in head.parameters()}
        twin = copy.deepcopy(head, moved)
        with _standing_in([head], lambda _: lambda hidden: twin(hidden.to(device))):
            yield

    def _run_model(self, ids: torch.Tensor) -> Any:
        return self._model(input_ids=ids.to(self._model.device), use_cache=False)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def offloaded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16().cpu()


def main_stack(layer_paths: Iterable[str]) -> str:
    """Return the path of the numbered list that holds the most layers."""
    stacks = Counter(re.split(r"\.\d+(?:\.|$)", path)[0] for path in layer_paths)
    return stacks.most_common(1)[0][0]


@contextmanager
def _standing_in(
    blocks: Sequence[nn.Module], stand_in: Callable[[int], Callable[..., Any]]
) -> Iterator[None]:
    patched = [vars(block).get("forward") for block in blocks]  # as Accelerate's hooks do
    for index, block in enumerate(blocks):
        block.forward = stand_in(index)
    try:
        yield
    finally:
        for block, forward in zip(blocks, patched, strict=True):
            del block.forward
            if forward is not None:
                block.forward = forward


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except (MXFP4Error, ReachedError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # model code fails with whatever error comes
        raise MXFP4Error(f"{failure} ({error!r}); quantize it without calibration") from error


class _NotAChainError(Exception):
    pass


class _Recorder:
    """Keeps each sequence's input to the first block, and each block's call for each sequence."""

    def __init__(self, block_count: int) -> None:
        self.inputs: list[torch.Tensor] = []
        self.calls: list[list[Call]] = [[] for _ in range(block_count)]
        self._current: list[tuple[torch.Tensor, Call]] = []
        # Blocks return their hidden states alone or first in a tuple. The first form that the
        # model accepts is the right one.
        self._tuple_lengths = [0, 2, 3, 4]

    def record(self, run_model: Callable[[], object]) -> None:
        while self._tuple_lengths:
            self._current = []
            try:
                run_model()
            except ReachedError:
                self.inputs.append(self._current[0][0].cpu())
                for calls, (_, call) in zip(self.calls, self._current, strict=True):
                    calls.append(call)
                return
            except (_NotAChainError, ValueError, IndexError, TypeError, AttributeError):
                pass
            self._tuple_lengths.pop(0)
        raise MXFP4Error(
            "its blocks do not simply feed one another, so it cannot be calibrated a block at a "
            "time; quantize it without calibration"
        )

    def stand_in(self, index: int) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
            first = self._current[0][0] if self._current else hidden
            if index != len(self._current) or not torch.equal(hidden, first.to(hidden.device)):
                raise _NotAChainError
            self._current.append((hidden, Call(args, kwargs)))
            if index == len(self.calls) - 1:
                raise ReachedError
            return self.as_output(hidden)

        return forward

    def as_output(self, hidden: torch.Tensor) -> Any:
        length = self._tuple_lengths[0]
        return (hidden, *[None] * (length - 1)) if length else hidden


def _map_tensors(
    change: Callable[[torch.Tensor], torch.Tensor], values: Iterable[Any]
) -> list[Any]:
    # Blocks pass state to later ones through dictionaries, which must stay the same objects.
    return [v if isinstance(v, dict) else tree_map_only(torch.Tensor, change, v) for v in values]
