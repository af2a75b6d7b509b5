"""The text at one block: what reaches its modules in the float model, and in the quantized one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import ReachedError, parked, rows_of, watching
from mxfp4_linear.calibration.job import Batch
from mxfp4_linear.calibration.stream import Stream

Arguments = dict[str, tuple[Any, ...]]  # by module
PROBE = 0  # its place in a stream. The batches that are fitted follow, and then those held back.


class Passes:
    def __init__(
        self, block: nn.Module, batches: Sequence[Batch], exact: Stream, quantized: Stream
    ) -> None:
        self.block, self._exact, self._quantized = block, exact, quantized
        self.batches = dict(enumerate(batches, start=PROBE + 1))
        self.recorded: dict[str, dict[int, torch.Tensor]] = {}  # by module and batch
        self.factors: dict[str, torch.Tensor] = {}  # by which smoothing has since divided them

    def probe(self) -> torch.Tensor:
        return self._quantized.run(self.block, PROBE)

    def record(self, names: Sequence[str]) -> None:
        """Move the float model past the block, and keep its inputs to these modules."""

        def keep(index: int, name: str, x: torch.Tensor, *_: Any) -> None:
            # Rows can be matched between the two models only where each token has one.
            kept = self.recorded.setdefault(name, {})
            if index not in kept and self.batches[index].by_sequence(x) is not None:
                kept[index] = parked(rows_of(x))

        for index in range(len(self._exact)):
            watched = names if index in self.batches else ()
            with watching(self.block, {name: partial(keep, index, name) for name in watched}):
                self._exact.advance_one(self.block, index)

    def exact(self, name: str, index: int, ours: torch.Tensor) -> torch.Tensor:
        """The float model's input to a module, or ours where its rows cannot be matched."""
        rows = self.recorded.get(name, {}).get(index)
        if rows is None or rows.numel() != ours.numel():
            return ours
        rows = rows.to(ours.device).float().view(ours.shape)
        return rows / self.factors[name] if name in self.factors else rows

    def reaching(self, names: Sequence[str], stops: bool = True) -> Iterator[tuple[int, Arguments]]:
        """Run each batch through the block as it now is."""
        for index in self.batches:
            run = partial(self._quantized.run, self.block, index)
            yield index, arguments_of(self.block, names, run, stops)


def arguments_of(
    block: nn.Module, names: Sequence[str], run: Callable[[], object], stops: bool = True
) -> Arguments:
    """Return what these modules are given. With `stops`, the run ends at the last of them."""
    seen = {}

    def keep(name: str, *args: Any) -> None:
        seen[name] = args
        if stops and name == names[-1]:
            raise ReachedError

    with watching(block, {name: partial(keep, name) for name in names}), suppress(ReachedError):
        run()
    return seen
