"""What a layer should compute: the float model's outputs, from the quantized model's inputs.

Fitting to that, as GPFQ, GPTAQ and Qronos do, makes a layer correct what it can of the error of
earlier layers and of its own rounded inputs.
"""

import math

import torch

from mxfp4_linear.calibration.methods.products import add_product_, operand, product
from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.errors import MXFP4Error

# A token counts for at most this many times the median's length. A sequence's first token can be
# thousands of times longer than the rest, and would be all that the sums see.
_MAX_TOKEN_NORM = 3.0
# Damping: each channel's own energy, and the median channel's, are added to the diagonal in this
# share, and in more where the tokens are few. GPTQ's usual share of the mean would mostly measure a
# few outliers.
_DAMPING = 0.1
# The Hessian that rounding goes by gets a further share, and little of its own energy: other text
# differs from this about as much in a quiet channel as in a loud one.
_ROUNDING_DAMPING, _OF_OWN, _OF_MEDIAN = 0.1, 0.1, 1.9
_MIN_ENERGY = 1e-6  # of the mean, for when most channels are silent
_RIDGES = (0.0, 4.0)  # further shares, for the correction alone


class Regression:
    """The sums of a linear fit, for a float32 `[N, K]` weight."""

    def __init__(self, weight: torch.Tensor, has_shortfall: bool = False) -> None:
        n, k = weight.shape
        self.weight, self.tokens, self._has_shortfall = weight, 0, has_shortfall
        self.hessian = weight.new_zeros(k, k)
        self._cross = torch.zeros_like(self.hessian)  # of our inputs and the exact ones
        # Two sums over separate sequences, since what they agree on will hold for other text.
        # Most layers without a shortfall are tall, so their weight is multiplied in last.
        self._sums = weight.new_zeros(2, n if has_shortfall else k, k)

    def add(
        self,
        half: int,
        inputs: torch.Tensor,
        exact: torch.Tensor,
        shares: torch.Tensor,
        shortfall: torch.Tensor | None = None,
    ) -> None:
        """Take `[..., K]` inputs, the float model's, and how much each token counts, as `[..., 1]`.

        `shortfall` is what the outputs should make up for, beyond those of the exact inputs.
        """
        inputs, exact = ((each * shares).flatten(0, -2) for each in (inputs, exact))
        missing, inputs, exact = map(operand, (exact - inputs, inputs, exact))
        add_product_(self.hessian, inputs.T, inputs)
        # The exact inputs serve as instruments. By least squares, a layer would shrink its outputs
        # to damp their noise, which lowers the squared error but raises the KL.
        add_product_(self._cross, inputs.T, exact)
        self.tokens += len(inputs)
        if shortfall is not None:
            missing = add_product_((shortfall * shares).flatten(0, -2), missing, self.weight.T)
        add_product_(self._sums[half], missing.T, exact)

    def add_other_ranks(self, ranks: Ranks) -> None:
        for sums in (self.hessian, self._cross, self._sums):
            ranks.add_(sums)
        self.tokens = sum(ranks.each(self.tokens))

    def solve(self, ranks: Ranks = ALONE) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight that is to be rounded, and the Hessian to round it by.

        This uses up the sums. The ranks deal out the ridges.
        """
        hessian, cross, sums = self.hessian, self._cross, self._sums
        del self.hessian, self._cross, self._sums
        tops = torch.stack([each.abs().max() for each in (hessian.diagonal(), *sums)]).tolist()
        if not all(map(math.isfinite, tops)):  # a GPU is waited for only here
            raise MXFP4Error("its inputs on the text are not finite; inspect the source")
        energy = hessian.diagonal()
        usual = energy.median() + _MIN_ENERGY * energy.mean()
        share, floor = _DAMPING + len(energy) / max(self.tokens, len(energy)), energy + usual
        energy += (share + _ROUNDING_DAMPING) * (_OF_OWN * energy + _OF_MEDIAN * usual)
        if not all(tops[1:]):
            return self.weight, hessian
        first, second = (
            each if self._has_shortfall else product(self.weight, each) for each in sums
        )
        cross.diagonal().add_(share * floor)
        gain, move = first.new_full((), -1.0), torch.zeros_like(first)
        for ridge in ranks.dealt(_RIDGES):
            own_gain, own_move = _move(first, second, cross, ridge * floor)
            move, gain = own_move.where(own_gain > gain, move), gain.fmax(own_gain)
        if ranks.size > 1:
            gains = ranks.each(float(gain))
            move = ranks.copy_(move.contiguous(), gains.index(max(gains)))
        return self.weight + move, hessian


def _move(
    first: torch.Tensor, second: torch.Tensor, cross: torch.Tensor, ridge: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the expected gain, and the ridge solution shrunk by its split-half correlation.

    With `m = m1 + m2` from the two halves and `C` for `cross`, that is `4 (m1 C m2) / (m C m)`.
    Most of the error of earlier layers is noise to this one, and would overfit without it.
    """
    ridged = cross.clone()
    ridged.diagonal().add_(ridge)
    halves = torch.cat((first, second))
    if len(halves) < len(ridged):
        moves = torch.linalg.solve_ex(ridged, halves, left=False).result.chunk(2)
    else:
        moves = product(halves, torch.linalg.inv_ex(ridged).inverse).chunk(2)
    move, agreed = moves[0] + moves[1], 4 * (moves[0] * second).sum()
    size = (move * (first + second - move * ridge)).sum()  # under `cross`
    share = (agreed / size.clamp(min=0)).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    return (share * agreed).nan_to_num(0.0), move.mul_(share).masked_fill_(share == 0, 0)


def token_shares(rows: torch.Tensor, first: float = 1.0) -> torch.Tensor:
    """How much each of sequences' `[..., T, K]` rows counts. The first may count for more."""
    lengths = rows.norm(dim=-1, keepdim=True)
    zeros = (lengths == 0).sum(-2, keepdim=True)
    middle = (zeros + lengths.shape[-2] - 1) // 2  # of the others; `quantile` waits for a GPU
    usual = lengths.sort(-2).values.gather(-2, middle)
    shares = (_MAX_TOKEN_NORM * usual / lengths).nan_to_num_(1.0, 1.0)
    shares[..., :1, :].clamp_(max=first)
    shares[..., 1:, :].clamp_(max=1)
    return shares
