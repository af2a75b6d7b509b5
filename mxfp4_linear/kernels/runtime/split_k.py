"""The one planner that cuts K among workgroups."""

from dataclasses import dataclass

from mxfp4_linear.intmath import ceil_div


@dataclass(frozen=True)
class SplitK:
    """`count` splits of `length` elements. Only the last is shorter, and none is empty."""

    count: int
    length: int

    def ranges(self, k: int) -> list[range]:
        starts = (index * self.length for index in range(self.count))
        return [range(start, min(start + self.length, k)) for start in starts]


def split_k(k: int, step: int, max_splits: int) -> SplitK:
    """Cut K into at most `max_splits` splits of whole steps, as short as that allows."""
    steps = ceil_div(k, step)
    steps_each = ceil_div(steps, max(max_splits, 1))
    return SplitK(count=ceil_div(steps, steps_each), length=steps_each * step)
