"""Probes for discrete columns: points on their levels, and pairs of points across their jumps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A pair spans between these fractions of its feature's range. A long pair is likely to cross a
# jump, and a short one keeps a trend from hiding it.
_SHORTEST, _LONGEST = 1 / 256, 1 / 8


class Ranges(NamedTuple):
    """For each column, the range that is probed and the levels that probes must stay on."""

    low: Tensor
    high: Tensor
    whole: Tensor
    """Whether the levels are the whole numbers."""
    looked_up: Tensor | None = None
    """Whether the levels are the values in `seen`. None if that is so for no column."""
    seen: Tensor | None = None
    """The batch as `[columns, rows]`, sorted, with infinity for each missing value."""

    def on_levels(self, points: Tensor) -> Tensor:
        """Returns `points` on the levels. Uniform values become uniform over the whole numbers."""
        first, last = self.low.ceil(), self.high.floor()
        place = (points - self.low) / (self.high - self.low)
        levels = (first + (place * (last - first + 1)).floor()).minimum(last)
        between = self.whole & (points != points.round())
        moved = torch.where(between, levels.to(points.dtype), points)
        if self.looked_up is None or self.seen is None:
            return moved
        values = points.flatten(0, -2).T
        below, above = _around(self.seen, values, inclusive=True)
        nearest = torch.where(values - below <= above - values, below, above).T.reshape(moved.shape)
        return torch.where(self.looked_up & points.isfinite() & nearest.isfinite(), nearest, moved)

    def neighbours(
        self, values: Tensor, columns: Tensor, spread: Tensor, downward: Tensor, eps: float
    ) -> Tensor:
        """Returns the other end of a pair for each value.

        Args:
            values: The values, as `[columns, sources, pairs]`.
            columns: The indices of their columns, as `[columns, 1, 1]`.
            spread: A number in [0, 1) for each value, from the shortest pair to the longest.
            downward: Whether the other end should lie below, in a column without levels. The output
                may dip at one exact value, which a pair that starts there must see from both sides.
                Any other end lies above, unless there is no room.
            eps: The model's precision, which a pair must be long enough to overcome.
        """
        low, high, whole = self.low[columns], self.high[columns], self.whole[columns]
        low, high = low.ceil().where(whole, low), high.floor().where(whole, high)
        shortest = max(_SHORTEST, 8 * eps)
        length = (high - low) * shortest * (_LONGEST / shortest) ** spread
        length = length.round().clamp(min=1).where(whole, length)
        below = (values - length).maximum(low.minimum(values))
        rises = (values + length <= high) & ~(downward & ~whole & (values - length >= low))
        other = torch.where(rises, values + length, below).to(values.dtype)
        if self.looked_up is None or self.seen is None:
            return other
        below, above = _around(self.seen[columns.flatten()], values.flatten(1), inclusive=False)
        level = above.where(above.isfinite(), below).view(values.shape)
        return torch.where(self.looked_up[columns], level.where(level.isfinite(), values), other)


def _around(seen: Tensor, values: Tensor, inclusive: bool) -> tuple[Tensor, Tensor]:
    """Returns the next entries of `seen` below and above each value, or infinities if none exist.

    With `inclusive`, an entry that equals the value counts as both.
    """
    padded, values = F.pad(seen, (1, 1), value=torch.inf), values.contiguous()
    padded[:, 0] = -torch.inf
    below = torch.searchsorted(seen, values, right=inclusive)
    above = torch.searchsorted(seen, values, right=not inclusive) + 1
    return padded.gather(1, below), padded.gather(1, above)


def whole_columns(rows: Tensor) -> Tensor:
    """Returns for each column whether every value that is not missing is a whole number."""
    return ~(rows.frac().abs() > 0).any(0)
