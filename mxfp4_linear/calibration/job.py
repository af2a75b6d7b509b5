"""What every stage of a calibration is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mxfp4_linear.calibration.blocks import Blockwise
from mxfp4_linear.calibration.objective import Objective
from mxfp4_linear.calibration.ranks import Ranks
from mxfp4_linear.calibration.store import Store
from mxfp4_linear.calibration.stream import Stream
from mxfp4_linear.calibration.tracing import TRACED_TOKENS

StageProgress = Callable[[int, int, str], None]  # done, total, and what is being done


def no_progress(done: int, total: int, stage: str) -> None:
    """The `StageProgress` that shows nothing."""


def batch_tokens(on_a_gpu: int, device_type: str) -> int:
    """A CPU is quickest on what fits its cache."""
    return on_a_gpu // 4 if device_type == "cpu" else on_a_gpu


class Batch(NamedTuple):
    """Sequences that follow one another in the text, and have one length."""

    ids: torch.Tensor
    first: int  # the number of the first, among those of all ranks
    positions: int  # that a layer sees of each

    def by_sequence(self, x: torch.Tensor) -> torch.Tensor | None:
        """`[sequences, positions, channels]`, if `x` has a row for each token."""
        is_whole = x.shape[:-1].numel() == len(self.ids) * self.positions
        return x.reshape(len(self.ids), self.positions, -1) if is_whole else None


@dataclass(frozen=True)
class Job:
    model: Blockwise
    objective: Objective
    store: Store = field(default_factory=Store)
    progress: StageProgress = no_progress
    has_room: bool = False  # on its GPU, for larger batches

    @property
    def ranks(self) -> Ranks:
        return self.store.ranks

    def batches(self, sequences: Sequence[torch.Tensor], tokens: int) -> list[Batch]:
        """This rank's `[1, length]` sequences. A GPU takes `tokens` at once."""
        tokens = batch_tokens(tokens, self.model.device.type)
        runs: list[list[int]] = []
        for number in self.ranks.dealt(range(len(sequences))):
            length = sequences[number].numel()
            if runs and sequences[number - 1].numel() == length <= tokens / (len(runs[-1]) + 1):
                runs[-1].append(number)
            else:
                runs.append([number])
        return [self._batch(torch.cat([sequences[n] for n in run]), run[0]) for run in runs]

    def probe(self, sequences: Sequence[torch.Tensor]) -> Batch:
        """A few tokens that lead a stream on every rank, and on which blocks are traced."""
        return self._batch(sequences[0][:, :TRACED_TOKENS], 0)

    def stream(self, batches: Sequence[Batch], is_differentiable: bool = False) -> Stream:
        return Stream(self.model, self.objective, [b.ids for b in batches], is_differentiable)

    def _batch(self, ids: torch.Tensor, first: int) -> Batch:
        return Batch(ids, first, self.objective.positions(ids.shape[1]))
