"""The whole calibration: gradients, then each block in turn, and last a check against RTN."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from mxfp4_linear.calibration.blocks import advising, within
from mxfp4_linear.calibration.data.sampling import CalibrationText
from mxfp4_linear.calibration.fitting import BlockFit
from mxfp4_linear.calibration.job import Batch, Job
from mxfp4_linear.calibration.layers import FittedBlock, Layers
from mxfp4_linear.calibration.methods.fisher import measure_fisher, stored_fisher
from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.calibration.passes import PROBE, Passes
from mxfp4_linear.calibration.store import Store
from mxfp4_linear.calibration.stream import Stream
from mxfp4_linear.errors import FallbackWarning, naming
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

TOKENS_AT_ONCE, _CHECKED_AT_ONCE = 4096, 2048
REMEDY = "quantize it without calibration"
_WIDER_WITH_EXPERTS = 4  # each is launched for each batch, however few its tokens
_FITTED, _CHECKED = "fitted", "checked"


class Check(NamedTuple):
    """Mean losses on text that was not fitted."""

    text: str
    tokens: int
    measure: str
    calibrated: float
    rtn: float

    @property
    def has_passed(self) -> bool:
        return self.calibrated <= self.rtn

    def __str__(self) -> str:
        return (
            f"{self.measure} on {self.tokens:,} tokens {self.text}: {self.calibrated:.4g} "
            f"calibrated, {self.rtn:.4g} rounded to nearest"
        )


def fit_blocks(
    job: Job,
    operations: Mapping[str, Operation],
    vectors: Mapping[str, torch.dtype] | None,
    text: CalibrationText,
) -> list[Check]:
    """Leave the fitted blocks in the job's store, and go on from any that are there.

    `vectors` has the stored dtype of each parameter that smoothing may change. With None, nothing
    is smoothed.
    """
    if (found := job.store.get(_CHECKED)) is None:
        with advising(REMEDY):
            measure_fisher(job, operations, text.fitted, is_for_smoothing=vectors is not None)
            found = _fit_and_check(job, operations, vectors, text)
        job.store.put(_CHECKED, found)
    measure = "Mean KL" if found["are_logits"] else "Relative squared error"
    return [
        Check(name, sum(ids.numel() for ids in sequences), measure, *losses)
        for (name, sequences), losses in zip(
            text.checked.items(), found["losses"].tolist(), strict=True
        )
    ]


def is_kept(checks: Sequence[Check]) -> bool:
    """Whether the fitted weights are the better ones. If not, this says so."""
    for failed in (check for check in checks if not check.has_passed):
        warnings.warn(
            f"calibration did worse than RTN, so the weights are rounded to nearest ({failed}); "
            "more, and more varied, text may do better",
            FallbackWarning,
            stacklevel=2,
        )
        return False
    return True


def fitted_blocks(store: Store, prefixes: Sequence[str]) -> Iterator[tuple[str, FittedBlock]]:
    """For the first rank alone."""
    for prefix in prefixes:
        if (tree := store.read(f"{_FITTED}-{prefix}")) is not None:
            yield prefix, FittedBlock.of(tree)


def _fit_and_check(
    job: Job,
    operations: Mapping[str, Operation],
    vectors: Mapping[str, torch.dtype] | None,
    text: CalibrationText,
) -> dict[str, torch.Tensor]:
    is_wider = job.has_room and any(map(EXPERT_NAME.fullmatch, operations))
    at_once = TOKENS_AT_ONCE * (_WIDER_WITH_EXPERTS if is_wider else 1)
    probe, batches = job.probe(text.fitted), job.batches(text.fitted, at_once)
    checks = [job.batches(each, _CHECKED_AT_ONCE) for each in text.checked.values()]
    held_back = [batch for each in checks for batch in each]
    total = sum(bool(within(prefix, operations)) for prefix in job.model.blocks)
    with ExitStack() as streams:
        exact, quantized, rtn = (
            streams.enter_context(job.stream([probe, *each, *held_back]))
            for each in (batches, batches, [])
        )
        done: set[str] = set()
        for prefix, *_ in zip(exact, quantized, rtn, strict=True):
            with job.model.taken(prefix) as block, naming(prefix):
                layers = Layers(block, within(prefix, operations))
                with fast_products(job.model.device), layers.simulation.round_to_nearest():
                    rtn.advance(block)
                stored = job.store.get(key := f"{_FITTED}-{prefix}")
                if stored is None:
                    passes = Passes(block, batches, exact, quantized)
                    smoothable = None if vectors is None else within(prefix, vectors)
                    BlockFit(
                        layers, passes, job.ranks, stored_fisher(job, prefix), smoothable
                    ).run()
                    job.store.put(key, layers.fitted.as_tree())
                    del passes
                else:  # in an earlier run, or at an earlier call of a block that is used again
                    with fast_products(job.model.device):
                        exact.advance(block)
                    layers.restore(FittedBlock.of(stored))
                with fast_products(job.model.device):
                    quantized.advance(block)
            if layers.operations and prefix not in done:
                done.add(prefix)
                job.progress(len(done), total, "Fitting" if stored is None else "Catching up")
        return _losses(job, checks, exact, quantized, rtn)


def _losses(
    job: Job, checks: list[list[Batch]], exact: Stream, quantized: Stream, rtn: Stream
) -> dict[str, torch.Tensor]:
    sums = torch.zeros(len(checks), 3, dtype=torch.float64)  # calibrated, RTN, and predictions
    numbers = [number for number, batches in enumerate(checks) for _ in batches]
    with job.model.fast_head():
        for index, number in enumerate(numbers, start=-len(numbers)):  # they end every stream
            wanted = exact.result(index).checked()
            for column, stream in enumerate((quantized, rtn)):
                losses = stream.result(index).losses(wanted)
                sums[number, column] += losses.sum().nan_to_num(math.inf, math.inf)
            sums[number, 2] += len(losses)
    job.ranks.add_(sums)
    are_logits = torch.tensor(exact.result(PROBE).are_logits)
    return {"losses": sums[:, :2] / sums[:, 2:], "are_logits": are_logits}
