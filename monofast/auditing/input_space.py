"""The inputs that the audit may make up: a range for each column, and levels within it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monofast.auditing.data import uniform


class Space:
    """A box of points, in which every column with levels has them at consecutive whole numbers.

    A column whose levels have gaps is encoded by rank, and `tables` has the value at each rank. A
    series has one column per time step and feature. All steps have the same range, so column `f`
    also describes feature `f`.
    """

    def __init__(
        self,
        low: Tensor,
        high: Tensor,
        whole: Tensor,
        dtypes: Sequence[torch.dtype],
        tables: dict[int, Tensor],
        one_hot: list[tuple[list[int], bool]],
    ) -> None:
        self.whole, self.tables = whole, tables
        self.one_hot: list[tuple[list[int], bool]] = []  # set last: the corners are not one-hot
        self.dtypes = [torch.float64 if c in tables else dtype for c, dtype in enumerate(dtypes)]
        self._is_whole, self._any_whole = whole.tolist(), bool(whole.any())
        self._narrow = {
            dtype: torch.tensor([own == dtype for own in self.dtypes], device="cpu")
            for dtype in set(self.dtypes) - {torch.float64}
        }
        if tables:
            sizes = torch.tensor([len(table) for table in tables.values()], device="cpu")
            self._ranked = torch.tensor(list(tables), device="cpu")
            self._joined, self._offsets = torch.cat(list(tables.values())), sizes.cumsum(0) - sizes
        self.low, self.high = self.round(self.encode(torch.stack([low, high])))
        self.width, self.one_hot = self.high - self.low, one_hot

    def has_levels(self, column: int) -> bool:
        return bool(self._is_whole[column])

    def encode(self, values: Tensor) -> Tensor:
        """Replaces each value by its rank, in the columns that have a table."""
        points = values.clone() if self.tables else values
        for column, table in self.tables.items():
            cells = values[:, column].contiguous()
            points[:, column] = cells.where(cells.isnan(), torch.searchsorted(table, cells))
        return points

    def decode(self, points: Tensor) -> Tensor:
        """Replaces each rank by its value, looking up all the tables at once."""
        if not self.tables:
            return points
        ranks = points.index_select(1, self._ranked)
        values = self._joined[ranks.nan_to_num().long() + self._offsets]
        return points.index_copy(1, self._ranked, ranks.where(ranks.isnan(), values))

    def decode_column(self, positions: Tensor, column: int) -> Tensor:
        if column not in self.tables:
            return positions
        return positions.where(
            positions.isnan(), self.tables[column][positions.nan_to_num().long()]
        )

    def round(self, points: Tensor) -> Tensor:
        """Moves `points` to their nearest levels, and rounds them to the model's dtypes."""
        raw = points
        if self._any_whole:
            points = points.round().where(self.whole, points) + 0.0  # no negative zeros
        for columns, always in self.one_hot:
            most, winner = raw[:, columns].max(1, keepdim=True)
            on = ((most > 0.5) | always).double()
            points[:, columns] = torch.zeros_like(raw[:, columns]).scatter(1, winner, on)
        for dtype, mask in self._narrow.items():
            rounded = points.to(dtype).double()
            points = rounded if mask.all() else rounded.where(mask, points)
        return points

    def round_column(self, positions: Tensor, column: int) -> Tensor:
        if self.has_levels(column):
            positions = positions.round() + 0.0
        return positions.to(self.dtypes[column]).double()

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draws uniform points. The lowest and the highest level are as likely as the others."""
        margin = 0.499 * self.whole
        fractions = uniform(generator, count, len(self.low))
        return self.round(self.low - margin + (self.width + 2 * margin) * fractions)
