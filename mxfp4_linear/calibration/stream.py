"""Many runs of a model that pass through its blocks together, so that each is loaded only once.

Each run is the model's own `forward`, in a thread that stops wherever it calls a block. So nothing
has to be known of how the blocks feed one another. Only one thread ever runs at a time.
"""

import copy
import threading
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import (
    Blockwise,
    ModelError,
    device_of,
    explaining,
    standing_in,
)

Export = Callable[[torch.Tensor], torch.Tensor]
_current = threading.local()


class Call(NamedTuple):
    """What the model gives a block."""

    prefix: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module, dtype: torch.dtype | None) -> torch.Tensor:
        """Return the hidden states of a trial, which changes nothing that the model holds."""
        args, kwargs = map_leaves(partial(_copied, device_of(block), dtype), self[1:])
        with explaining("a block cannot run apart from the others"):
            return leaves(block(*args, **kwargs))[0]

    def complete(self, block: nn.Module, dtype: torch.dtype | None, export: Export) -> Any:
        """Run for good, with any changes to the arguments. New tensors pass through `export`."""
        device, given = device_of(block), {}
        home = next(t for t in leaves(self[1:]) if t.is_floating_point())

        def take(tensor: torch.Tensor) -> torch.Tensor:
            ours = _copied(device, dtype, tensor)
            given[id(ours)] = ours, ours._version, tensor
            return ours

        def give_back(tensor: torch.Tensor) -> torch.Tensor:
            _, version, original = given.pop(id(tensor), (None, None, tensor))
            if version == tensor._version:
                return original
            is_cast = dtype and tensor.is_floating_point()
            return export(tensor.to(home.device, home.dtype if is_cast else None))

        args, kwargs = map_leaves(take, self[1:])
        with explaining("a block cannot run apart from the others"):
            reply = map_leaves(give_back, block(*args, **kwargs))
        # Blocks also hand on state in the lists, dictionaries and tensors that they are given.
        for theirs, ours in zip(
            (*self.args, *self.kwargs.values()), (*args, *kwargs.values()), strict=True
        ):
            if isinstance(theirs, list):
                theirs[:] = map_leaves(give_back, ours)
            elif isinstance(theirs, dict | UserDict):
                theirs.clear()
                theirs.update(map_leaves(give_back, ours))
        for ours, version, original in given.values():
            if ours._version != version:
                original.detach().copy_(ours.detach())
        return reply


class Stream:
    """Iterating gives the path of each block that the first run calls, which must be `advance`d."""

    def __init__(
        self,
        model: Blockwise,
        forward: Callable[[Any, torch.Tensor], Any],
        inputs: Sequence[torch.Tensor],
        is_differentiable: bool = False,
    ) -> None:
        self._dtype = model.dtype
        self._stand_ins = {b: partial(_stop_at, p) for p, b in reversed(list(model.blocks.items()))}
        self._runs = [_Run(partial(forward, model.model, ids), is_differentiable) for ids in inputs]

    def __len__(self) -> int:
        return len(self._runs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with standing_in(self._stand_ins):  # an interruption may have left one running
            for run in self._runs:
                run.abandon()

    def __iter__(self) -> Iterator[str]:
        """Runs wait after the last block for `result`, since logits are large."""
        while call := self._resumed(self._runs[0], has_all_cores=True):
            for run in self._runs[1:]:
                if (own := self._resumed(run)) is None or own.prefix != call.prefix:
                    raise _diverged()
            yield call.prefix

    def call(self, index: int) -> Call:
        call = self._runs[index].call
        assert call is not None
        return call

    def run(self, block: nn.Module, index: int) -> torch.Tensor:
        return self.call(index).run(block, self._dtype)

    def advance(self, block: nn.Module) -> None:
        for index in range(len(self._runs)):
            self.advance_one(block, index)

    def advance_one(self, block: nn.Module, index: int, export: Export = lambda t: t) -> None:
        self._runs[index].answer(self.call(index).complete(block, self._dtype, export))

    def result(self, index: int) -> Any:
        """What `forward` returns. It can be had once."""
        run = self._runs[index]
        if self._resumed(run, has_all_cores=True):
            raise _diverged()
        result, run.result = run.result, None
        return result

    def _resumed(self, run: "_Run", has_all_cores: bool = False) -> Call | None:
        if run.call is None and not run.has_ended:
            with standing_in(self._stand_ins):
                run.resume(has_all_cores)
        return run.call


class UnevenStream(Stream):
    """Its runs may end at different times, as those that generate text do."""

    def __iter__(self) -> Iterator[str]:
        while waiting := [c for run in self._runs if (c := self._resumed(run, has_all_cores=True))]:
            self._prefix = waiting[0].prefix
            yield self._prefix

    def advance(self, block: nn.Module) -> None:
        for index, run in enumerate(self._runs):
            if run.call and run.call.prefix == self._prefix:
                self.advance_one(block, index)


class _AbandonedError(BaseException):
    """Unwinds a run past any `except Exception` in the model."""


class _Run:
    def __init__(self, forward: Callable[[], Any], is_differentiable: bool) -> None:
        self.call: Call | None = None
        self.result: Any = None
        self.has_ended = self._changed_cores = False
        self._reply: Any = None
        self._to_run: SimpleQueue[tuple[Any, int] | None] = SimpleQueue()
        self._from_run: SimpleQueue[tuple[Call | None, Any, BaseException | None]] = SimpleQueue()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        arguments = forward, is_differentiable, gpu
        self._thread = threading.Thread(target=self._main, args=arguments, daemon=True)

    def answer(self, reply: Any) -> None:
        self.call, self._reply = None, reply

    def resume(self, has_all_cores: bool) -> None:
        """OpenMP keeps a team for each thread that has used one, so most runs get one core."""
        cores = torch.get_num_threads()
        self._to_run.put((self._reply, cores if has_all_cores else 1))
        self._reply = None
        if self._thread.ident is None:
            self._thread.start()
        try:
            self.call, self.result, error = self._from_run.get()
        finally:
            if self._changed_cores:  # which also set the number for all new threads
                torch.set_num_threads(cores)
                self._changed_cores = False
        self.has_ended = self.call is None
        if error:
            raise error

    def abandon(self) -> None:
        if self._thread.ident is not None:
            self._to_run.put(None)
            self._thread.join()
        self.call = self.result = self._reply = None

    def stop_at(self, call: Call) -> Any:
        self._from_run.put((call, None, None))
        return self._wait()

    def _wait(self) -> Any:
        if (message := self._to_run.get()) is None:
            raise _AbandonedError
        reply, cores = message
        if cores != torch.get_num_threads():
            self._changed_cores = True
            torch.set_num_threads(cores)
        return reply

    def _main(self, forward: Callable[[], Any], is_differentiable: bool, gpu: int | None) -> None:
        _current.run = self
        try:
            self._wait()
            if gpu is not None:  # each thread has its own
                torch.cuda.set_device(gpu)
            with torch.set_grad_enabled(is_differentiable):
                self._from_run.put((None, forward(), None))
        except BaseException as error:
            self._from_run.put((None, None, error))


def _stop_at(prefix: str, *args: Any, **kwargs: Any) -> Any:
    return _current.run.stop_at(Call(prefix, args, kwargs))


def _diverged() -> ModelError:
    return ModelError("which blocks it runs depends on the text, so it cannot go a block at a time")


def _copied(device: torch.device, dtype: torch.dtype | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)


def map_leaves(change: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """Copy nested containers. Unlike torch's pytrees, this enters classes that models derive."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict | UserDict):
        changed = copy.copy(value)
        for key, each in value.items():
            changed[key] = map_leaves(change, each, kind)
        return changed
    if isinstance(value, list | tuple):
        items = [map_leaves(change, each, kind) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def leaves(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | UserDict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in leaves(each)]
    return [value] if isinstance(value, torch.Tensor) else []
