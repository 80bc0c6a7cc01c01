"""Probes for discrete columns: points on their levels, and pairs of points across their jumps."""

from typing import NamedTuple

import torch
from torch import Tensor

# A pair spans between these fractions of its feature's range. A long pair is likely to cross a
# jump, and a short one keeps a trend from hiding it.
_SHORTEST, _LONGEST = 1 / 256, 1 / 8


class Ranges(NamedTuple):
    """Per column, the range that is probed, and whether it holds whole numbers only."""

    low: Tensor
    high: Tensor
    whole: Tensor

    def on_levels(self, points: Tensor) -> Tensor:
        """`points`, with uniform values in whole columns made uniform over the levels."""
        first, last = self.low.ceil(), self.high.floor()
        place = (points - self.low) / (self.high - self.low)
        levels = (first + (place * (last - first + 1)).floor()).minimum(last)
        return torch.where(self.whole & (points != points.round()), levels.to(points.dtype), points)

    def neighbours(self, values: Tensor, columns: Tensor, spread: Tensor, eps: float) -> Tensor:
        """The other end of a pair from each of `values`: above it, unless there is no room.

        Args:
            values: Values of the `columns`, with which they broadcast.
            columns: Indices of columns.
            spread: A number in [0, 1) for each value, from the shortest pair to the longest.
            eps: The model's precision, which a pair must be long enough to overcome.
        """
        low, high, whole = (field[columns] for field in self)
        low, high = low.ceil().where(whole, low), high.floor().where(whole, high)
        shortest = max(_SHORTEST, 8 * eps)
        length = (high - low) * shortest * (_LONGEST / shortest) ** spread
        length = length.round().clamp(min=1).where(whole, length)
        below = (values - length).maximum(low.minimum(values))
        return torch.where(values + length <= high, values + length, below).to(values.dtype)


def whole_columns(rows: Tensor) -> Tensor:
    """Per column, whether every value that is not missing is a whole number."""
    return ~(rows.frac().abs() > 0).any(0)
