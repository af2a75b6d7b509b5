"""What a layer should compute: the float model's outputs, from the quantized model's inputs.

Fitting to that, as GPFQ, GPTAQ and Qronos do, makes a layer correct what it can of the error of
earlier layers and of its own rounded inputs.
"""

import torch

from mxfp4_linear.errors import MXFP4Error

# A token counts for at most this many times the median's length. A sequence's first token can be
# thousands of times longer than the rest, and would be all that the sums see.
_MAX_TOKEN_NORM = 3.0
# Damping: each channel's own energy, and the median channel's, are added
# to the Hessian's diagonal in this share, and in more where the tokens are few. GPTQ's usual share
# of the mean would mostly measure a few outliers.
_DAMPING = 0.1
_ROUNDING_DAMPING = 0.1  # a further share, for the Hessian that rounding goes by
_MIN_ENERGY = 1e-6  # of the mean, for when most channels are silent
_RIDGES = (0.0, 2.0)  # further shares, for the correction alone


class Regression:
    """The sums of a linear fit, for a float32 `[N, K]` weight."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        self.hessian = weight.new_zeros(weight.shape[1], weight.shape[1])
        self._cross = torch.zeros_like(self.hessian)  # of our inputs and the exact ones
        self.tokens = 0
        # Two sums over separate sequences, since what they agree on will hold for other text.
        self._sums: list[torch.Tensor] = []
        self._is_drift, self._added = False, 0

    def add(
        self,
        inputs: torch.Tensor,
        exact: torch.Tensor,
        shares: torch.Tensor,
        shortfall: torch.Tensor | None = None,
    ) -> None:
        """Take `[T, K]` inputs, the float model's, and how much each token counts, as `[T, 1]`.

        `shortfall` is what the outputs should make up for, beyond those of the exact inputs.
        """
        inputs, exact = inputs * shares, exact * shares
        missing = exact - inputs
        self.hessian.addmm_(inputs.T, inputs)
        # The exact inputs serve as instruments. By least squares, a layer would shrink its outputs
        # to damp their noise, which lowers the squared error but raises the KL.
        self._cross.addmm_(inputs.T, exact)
        self.tokens += len(inputs)
        self._is_drift = shortfall is None  # most such layers are tall, so the weight comes last
        if shortfall is not None:
            missing = (shortfall * shares).addmm_(missing, self.weight.T)
        if len(self._sums) < 2:
            self._sums.append(missing.T @ exact)
        else:
            self._sums[self._added % 2].addmm_(missing.T, exact)
        self._added += 1

    def solve(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight that is to be rounded, and the Hessian to round it by."""
        if not all(each.isfinite().all() for each in (self.hessian, *self._sums)):
            raise MXFP4Error("its inputs on the text are not finite; inspect the source")
        energy = self.hessian.diagonal()
        floor = energy + energy.median() + _MIN_ENERGY * energy.mean()
        scarcity = len(energy) / max(self.tokens, len(energy))
        damping = (_DAMPING + scarcity) * floor
        hessian = self.hessian + torch.diag(damping + _ROUNDING_DAMPING * floor)
        if len(self._sums) < 2 or not any(each.any() for each in self._sums):
            return self.weight, hessian
        first, second = (self.weight @ each if self._is_drift else each for each in self._sums)
        cross = self._cross + torch.diag(damping)
        moves = (_move(first, second, cross, ridge * floor) for ridge in _RIDGES)
        return self.weight + max(moves, key=lambda found: found[0])[1], hessian


def _move(
    first: torch.Tensor, second: torch.Tensor, cross: torch.Tensor, ridge: torch.Tensor
) -> tuple[float, torch.Tensor]:
    """Return the expected gain, and the ridge solution shrunk by its split-half correlation.

    With `m = m1 + m2` from the two halves and `C` for `cross`, that is `4 (m1 C m2) / (m C m)`.
    Most of the error of earlier layers is noise to this one, and would overfit without it.
    """
    inverse = torch.linalg.inv_ex(cross + torch.diag(ridge)).inverse
    moves = [half @ inverse for half in (first, second)]
    move, agreed = moves[0] + moves[1], 4 * (moves[0] * second).sum()
    size = (move * (first + second - move * ridge)).sum()  # under `cross`
    share = (agreed / size.clamp(min=0)).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    return (float(share * agreed), move * share) if share else (0.0, torch.zeros_like(move))


def token_shares(rows: torch.Tensor, first: float = 1.0) -> torch.Tensor:
    """How much each of a sequence's `[T, K]` rows counts. The first may count for more."""
    lengths = rows.norm(dim=1, keepdim=True)
    usual = lengths.where(lengths > 0, torch.nan).nanmedian()
    shares = (_MAX_TOKEN_NORM * usual / lengths).nan_to_num_(1.0, 1.0)
    shares[:1].clamp_(max=first)
    shares[1:].clamp_(max=1)
    return shares
