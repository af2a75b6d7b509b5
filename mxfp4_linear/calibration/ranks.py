"""The processes that `torchrun` starts for one calibration, or the one process without it."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error

_PATIENCE = timedelta(days=7)  # one rank may generate all the text, while the others wait
_POLL_SECONDS, _FAREWELL_SECONDS = 0.2, 5.0
_FAILURE, _INFORMED = "failure", "informed"  # keys in the ranks' store
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    """All ranks must make the same calls in the same order, but for `share`."""

    rank: int = 0
    size: int = 1
    on_this_host: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's run of `count` things. It is empty for some, if there are too few."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def dealt(self, things: Sequence[_Value]) -> Sequence[_Value]:
        return things[self.share(len(things))]

    def add_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            _exchange(dist.all_reduce, tensor)
        return tensor

    def copy_(self, tensor: torch.Tensor, owner: int = 0) -> torch.Tensor:
        """Give every rank the owner's values. The tensor must be contiguous."""
        if self.size > 1:
            _exchange(dist.broadcast, tensor, owner)
        return tensor

    def joined(self, own: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor | None:
        """All ranks' tensors laid end to end, on `device`. None if no rank has any."""
        rows = torch.cat([each.to(device) for each in own]) if own else None
        if self.size == 1:
            return rows
        parts = []
        for owner, spec in enumerate(self.each(None if rows is None else (rows.shape, rows.dtype))):
            if rows is not None and owner == self.rank:
                parts.append(rows.contiguous())
            elif spec:
                parts.append(torch.empty(spec[0], dtype=spec[1], device=device))
            if spec and parts[-1].numel():  # as bytes, since not every backend has every dtype
                self.copy_(parts[-1].view(-1).view(torch.uint8), owner)
        return torch.cat(parts) if parts else None

    def each(self, value: _Value) -> list[_Value]:
        """Every rank's value, which holds no tensor on a GPU."""
        values = [value] * self.size
        if self.size > 1:
            _exchange(dist.all_gather_object, values, value)
        return values

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """Only the first rank calls `make`. What it returns holds no tensor on a GPU."""
        box: list[Any] = [make() if self.is_first else None]
        if self.size > 1:
            _exchange(dist.broadcast_object_list, box, 0)
        return box[0]


ALONE = Ranks()


class LostRankError(Exception):
    """An exchange failed. No fallback may take it for a failure of its own."""


def _exchange(collective: Callable[..., Any], *args: Any) -> None:
    try:
        collective(*args)
    except RuntimeError as error:
        raise LostRankError(str(error).partition("\n")[0]) from error


def started_ranks() -> Ranks:
    """As `torchrun` describes them. A scheduler may set some of its variables for one process."""
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
        return ALONE
    names = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    return Ranks(*(int(os.environ.get(name, 1)) for name in names))


@contextmanager
def connected(
    ranks: Ranks, device: str | None, stop: Callable[[str], object]
) -> Iterator[torch.device]:
    """Yield this rank's device. When another rank fails, a thread calls `stop` with its message.

    That has to end the process, whose main thread may be waiting for the other on a GPU.
    """
    if ranks.size == 1:
        yield working_device(device)
        return
    shared, *_ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    store: Any = dist.PrefixStore(f"mxfp4/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    with _sharing_failure(ranks, store.clone(), stop):
        own = _own_device(device)
        backend = "cpu:gloo,cuda:nccl" if own.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=_PATIENCE
        )
        yield own
    dist.destroy_process_group()


def _own_device(asked: str | None) -> torch.device:
    if asked not in (None, "cpu", "cuda"):
        raise MXFP4Error(f"each rank takes a GPU of its own, so leave out --device {asked}")
    if asked == "cpu" or not (asked or torch.cuda.is_available()):
        return working_device("cpu")
    device = working_device(f"cuda:{os.environ['LOCAL_RANK']}")
    torch.cuda.set_device(device)
    return device


@contextmanager
def _sharing_failure(ranks: Ranks, store: Any, stop: Callable[[str], object]) -> Iterator[None]:
    has_ended = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # the store has gone, and the next exchange will fail
            while not has_ended.wait(_POLL_SECONDS):
                if store.check([_FAILURE]):
                    message = store.get(_FAILURE).decode()
                    store.add(_INFORMED, 1)
                    stop(message)

    def tell(cause: str) -> None:
        """Wait until all know, since `torchrun` ends them as soon as one has exited."""
        with suppress(RuntimeError):
            store.compare_set(_FAILURE, "", f"rank {ranks.rank}: {cause}")
            store.add(_INFORMED, 1)
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while store.add(_INFORMED, 0) < ranks.size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            time.sleep(_POLL_SECONDS)  # for them to print it

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        try:
            yield
        except LostRankError as error:
            time.sleep(2 * _POLL_SECONDS)  # in which the watcher would find a better message
            raise MXFP4Error(f"another rank has stopped ({error})") from None
        finally:
            has_ended.set()
            watcher.join()
    except Exception as error:
        tell(str(error) if isinstance(error, MXFP4Error) else repr(error))
        raise
