"""Each layer's Fisher information: what an error in its inputs or outputs costs in KL.

Gradients that are drawn from the float model's predictions give the KL to second order. They
are passed back a block at a time, and each layer keeps a small summary of its own.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from mxfp4_linear.calibration.backward import (
    NoGradientsError,
    Seen,
    Step,
    leading_sequences,
    pass_back,
)
from mxfp4_linear.calibration.blocks import device_of, parked, rows_of, within
from mxfp4_linear.calibration.job import Batch, Job
from mxfp4_linear.calibration.methods import gptq
from mxfp4_linear.calibration.methods.gptq import OutputCosts
from mxfp4_linear.calibration.methods.products import fast_products, operand, product
from mxfp4_linear.calibration.methods.regression import Regression, token_shares
from mxfp4_linear.calibration.methods.rounding import rounded_input
from mxfp4_linear.calibration.methods.smoothquant import Sizes, weighted_sizes
from mxfp4_linear.calibration.store import Tree
from mxfp4_linear.calibration.tracing import Trace
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.model.linears import linear_weight
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_STAGE, _KEY = "Measuring gradients", "gradients"
TOKENS = 8192
RANK = 512  # of what a layer's outputs share; at 64, half of the gain is lost
# What is added to each output's cost, of its own and of the median's, for text unlike this.
_OF_OWN, _OF_MEDIAN = 0.1, 1.3
_MAX_EMPHASIS = 4.0  # about, over the median token's
_TESTED_SHARE = 4
_POWER_STEPS = 2
_NEGLIGIBLE = 1e-4  # of the main direction's cost; short operands leave about this much noise


class Fisher(NamedTuple):
    costs: OutputCosts  # of this layer's outputs; layers that read one input share directions
    first_token: float  # the size of its gradient, over that of the others
    emphases: torch.Tensor  # `[sequences, T, 1]`, of those that were measured
    sizes: Sizes | None = None  # of the input's channels, for smoothing
    loss: float | None = None  # the mean KL that this layer would cause alone, once it is fitted

    def emphasis(self, batch: Batch) -> torch.Tensor:
        """How much each token's errors matter. Those not measured get 1."""
        found = torch.ones(len(batch.ids), batch.positions, 1)
        measured = self.emphases[batch.first : batch.first + len(found), : batch.positions]
        found[: len(measured), 1 : measured.shape[1]] = measured[:, 1:]  # see `first_token`
        return found


def measure_fisher(
    job: Job,
    layers: Collection[str],
    sequences: Sequence[torch.Tensor],
    is_for_smoothing: bool,
    estimated: Mapping[str, Operation] | None = None,
) -> None:
    """Store that of those `layers` that are not experts, and that gradients reach.

    Those in `estimated` get a `loss`.
    """
    if job.store.has(_KEY):
        return
    dense = dict.fromkeys(path for path in layers if not EXPERT_NAME.fullmatch(path))
    sequences = leading_sequences(sequences, TOKENS)
    try:
        with fast_products(job.model.device):
            for step in pass_back(job, sequences, _STAGE):
                if job.store.has(key := f"{_KEY}-{step.prefix}"):
                    step.differentiate((), lambda *_: None)
                else:
                    names = list(within(step.prefix, dense))
                    wanted = is_for_smoothing, within(step.prefix, estimated or {})
                    job.store.put(key, _measure(job, step, names, len(sequences), *wanted))
    except NoGradientsError as error:
        warnings.warn(
            f"the model gives no gradients ({error}), so all of a layer's errors count alike",
            FallbackWarning,
            stacklevel=2,
        )
    job.store.put(_KEY, {})


def stored_fisher(job: Job, prefix: str) -> dict[str, Fisher]:
    """By the layers' names in this block."""
    return {
        name: Fisher(
            OutputCosts(**tree["costs"]),
            float(tree["first_token"]),
            tree["emphases"],
            Sizes(**tree["sizes"]) if "sizes" in tree else None,
            float(tree["loss"]) if "loss" in tree else None,
        )
        for name, tree in (job.store.get(f"{_KEY}-{prefix}") or {}).items()
    }


def _measure(
    job: Job,
    step: Step,
    names: list[str],
    count: int,
    is_for_smoothing: bool,
    estimated: Mapping[str, Operation],
) -> Tree:
    """The ranks deal out the groups of layers that read one input."""
    trace, device, ranks = Trace(step.block, step.probe), device_of(step.block), job.ranks
    groups = trace.groups([name for name in names if name in trace.inputs])
    inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
    gradients: dict[str, list[torch.Tensor]] = defaultdict(list)

    def keep(batch: Batch, _: object, seen: dict[str, list[Seen]]) -> None:
        for group in (group for group in groups if all(name in seen for name in group)):
            rows = torch.cat([rows_of(seen[name][-1].gradient) for name in group], dim=1)
            if (whole := batch.by_sequence(rows)) is not None:
                gradients[group[0]].append(parked(whole))
                x = seen[group[0]][-1].input
                if x is not None and (is_for_smoothing or group[0] in estimated):
                    inputs[group[0]].append(parked(rows_of(x)))

    def weights(group: list[str]) -> list[torch.Tensor]:
        return [linear_weight(step.block.get_submodule(name)) for name in group]

    step.differentiate([name for group in groups for name in group], keep)
    loads, own = [0] * ranks.size, []
    for group in sorted(groups, key=lambda group: -sum(map(len, weights(group)))):
        owner = loads.index(min(loads))
        loads[owner] += sum(map(len, weights(group)))
        outputs, x = (ranks.joined(kept.pop(group[0], []), device) for kept in (gradients, inputs))
        if owner == ranks.rank and outputs is not None:
            own.append((group, parked(outputs), None if x is None else parked(x)))
    found: Tree = {}
    for group, outputs, x in own:
        outputs, sizes = outputs.to(device).float(), {}
        x, weight = None if x is None else x.to(device).float(), torch.cat(weights(group))
        if x is not None and is_for_smoothing and outputs.any():
            sizes = weighted_sizes(x, product(rows_of(outputs), weight))._asdict()
        is_estimated = x is not None and group[0] in estimated and len(outputs) > 1
        last = outputs[-max(len(outputs) // _TESTED_SHARE, 1) :].clone() if is_estimated else None
        if joint := _summary(outputs):
            share = {}
            if x is not None and last is not None:
                x = x.view(len(outputs), -1, x.shape[-1])
                loss = _fitted_loss(weight, estimated[group[0]], joint, x, last)
                share = {"loss": loss / len(group)}
            parts = (each.split(list(map(len, weights(group)))) for each in joint.costs)
            for name, *costs in zip(group, *parts, strict=True):
                found[name] = share | {
                    "costs": OutputCosts(*(each.clone() for each in costs))._asdict(),
                    "first_token": torch.tensor(joint.first_token),
                    # If some sequences took another branch, the others cannot be told apart.
                    "emphases": joint.emphases[: count if len(outputs) == count else 0],
                    "sizes": sizes,
                }
    return {name: tree for each in ranks.each(found) for name, tree in each.items()}


def _fitted_loss(
    weight: torch.Tensor,
    operation: Operation,
    fisher: Fisher,
    inputs: torch.Tensor,
    gradients: torch.Tensor,
) -> torch.Tensor:
    """Fit roughly on the first sequences, and measure on the last, whose `gradients` these are.

    RTN's loss is a poor guide, since fitting takes far more off some layers than off others.
    """
    fitted, tested = inputs.split([len(inputs) - len(gradients), len(gradients)])
    emphasis = fisher.emphasis(Batch(fitted[..., 0], 0, fitted.shape[1])).to(inputs.device)
    regression = Regression(weight)
    regression.add(0, fitted, fitted, token_shares(fitted, fisher.first_token) * emphasis)
    error = gptq.fit(*regression.solve(), operation).weight(operation, weight.device) - weight
    rounded = rounded_input(operation, tested)
    change = product(rounded, error.T)
    if operation.scheme.rounds_inputs:
        change += product(rounded - tested, weight.T)
    # Outputs' errors are independent, so their products would only add noise to the estimate.
    return (change * gradients).square().sum(-1).mean().cpu() / 2


def _summary(gradients: torch.Tensor) -> Fisher | None:
    """Consumes `[sequences, T, N]` gradients. None if they are all zero or are not finite."""
    lengths = gradients.norm(dim=-1, keepdim=True)
    if not 0 < lengths.mean() < torch.inf:
        return None
    squares = (lengths / lengths.mean()).square()
    first_token = (squares[:, 0].mean() / squares[:, 1:].mean()).sqrt().nan_to_num(1.0, 1.0)
    # A few tokens have most of the gradient, so each becomes g / sqrt(|g| * mean|g|).
    gradients /= (lengths * lengths.mean()).sqrt().clamp(min=torch.finfo().tiny)
    rows = rows_of(gradients)
    costs = _output_costs(rows.mul_(token_shares(rows)))
    return Fisher(costs, max(float(first_token), 1.0), _emphases(lengths).cpu())


def _emphases(lengths: torch.Tensor) -> torch.Tensor:
    """Weights for tokens whose gradients have these lengths, with a mean square of 1.

    In prose, a tenth of the tokens have half of the KL, and many are pieces of rare words. One draw
    tells a token's gradient only roughly, so its root is taken, and no token is left out.
    """
    relative = lengths / lengths.median().clamp(min=torch.finfo().tiny)
    weights = ((relative.square() + 0.5) ** 0.25).clamp(max=_MAX_EMPHASIS)
    return weights / weights.square().mean().sqrt()


def _output_costs(gradients: torch.Tensor) -> OutputCosts:
    """Each output's own cost, and the main directions of their correlation, by Nyström's method."""
    energy = torch.stack([rows.square().sum(0) for rows in gradients.split(RANK)]).sum(0)
    own = (_OF_OWN * energy + _OF_MEDIAN * energy.median() + 1e-6 * energy.mean()).sqrt()
    gradients /= own
    rank = min(RANK, *gradients.shape)
    image, gradients = _sketch(gradients, rank).T, operand(gradients)
    # Forming the whole correlation takes as long as applying it to half as many directions.
    whole = operand(product(gradients.T, gradients)) if len(own) < 4 * rank else None
    for step in range(_POWER_STEPS):  # the sketch is random enough not to need a QR
        basis = operand(torch.linalg.qr(image).Q if step else image)
        image = (
            product(gradients.T, product(gradients, basis))
            if whole is None
            else product(whole, basis)
        )
    core = basis.float().T @ image
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    weights = values.rsqrt().where(values > _NEGLIGIBLE * values[-1], 0)
    shared = image @ (vectors * weights)
    # An output costs no less than it was seen to, where the directions are too few to cover it.
    lift = (energy / own.square() - shared.square().sum(1)).clamp(min=1).sqrt()
    return OutputCosts((own * lift).cpu(), shared.div_(lift[:, None]).cpu())


def _sketch(rows: torch.Tensor, rank: int) -> torch.Tensor:
    """Sum the rows into `rank` of them, at random and with random signs, which takes no product."""
    generator, sketch = torch.Generator().manual_seed(0), rows.new_zeros(rank, rows.shape[1])
    for chosen in torch.randperm(len(rows), generator=generator).split(rank):
        signs = torch.randint(2, (len(chosen), 1), generator=generator) * 2.0 - 1
        sketch[: len(chosen)].addcmul_(rows[chosen.to(rows.device)], signs.to(rows.device))
    return sketch
