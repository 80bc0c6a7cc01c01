"""Searches for the pair of inputs that breaks a constraint most, using model calls alone.

1. Sweep the feature along many segments, long and short.
2. Zoom in where the slope is lowest, or lower than on both sides: a dip too narrow to hit still
   takes away from the rise of the cell that holds it.
3. Climb: mutate the best pairs in every feature, toward a lower slope and then a larger drop.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.audit.noise import Noise
from monofast.audit.response import Response
from monofast.audit.rows import uniform
from monofast.spec import Constraint

CELLS = 32
"""Per segment. A zoom takes four cells and splits each in eight, so it keeps their points."""
ZOOMS = 5
ROUNDS = 24
CHILDREN = 16
FINALISTS = 256


class Pairs(NamedTuple):
    """Inputs that equal `points`, but for the searched feature, which takes the two `ends`."""

    points: Tensor
    ends: Tensor
    drop: Tensor
    tolerance: Tensor

    @property
    def score(self) -> Tensor:
        """The drop where it is above the noise, and otherwise minus the slope."""
        excess = self.drop - self.tolerance
        score = excess.where(excess > 0, excess / (self.ends[:, 1] - self.ends[:, 0]))
        return score.nan_to_num(-math.inf, neginf=-math.inf)

    def take(self, index: Tensor) -> "Pairs":
        return Pairs(*(field[index] for field in self))

    def best(self, count: int) -> "Pairs":
        return self.take(self.score.topk(min(count, len(self.drop))).indices)

    @staticmethod
    def join(parts: list["Pairs"]) -> "Pairs":
        return Pairs(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


class Search:
    """The search for one constraint."""

    def __init__(
        self, constraint: Constraint, native: Response, noise: Noise, generator: torch.Generator
    ) -> None:
        self.output, self.feature, self.sign = constraint
        self.native, self.noise, self.generator = native, noise, generator
        self.low, self.high = (end[self.feature].item() for end in noise.box)
        self.width = self.high - self.low

    def run(self, starts: Tensor, suspects: Tensor, suspect_ends: Tensor) -> Pairs:
        """The pairs whose drop is not noise, worst first."""
        lineages = 2 * max(2, len(starts) // 32)
        points, spans = self._segments(starts, suspects)
        found = [self._measure(suspects, suspect_ends), *self._explore(points, spans, lineages)]
        # Zoomed pairs crowd around few places, so half the lineages start from the first sweep.
        parents = Pairs.join([found[1].best(lineages // 2), Pairs.join(found).best(lineages // 2)])
        climbed = self._climb(parents)
        found += [climbed, *self._explore(climbed.points, self._whole_range(lineages), 4)]
        pairs = Pairs.join(found).best(FINALISTS)
        return pairs.take(self.noise.exceeds(self.output, self.feature, *pairs))

    def _segments(self, starts: Tensor, suspects: Tensor) -> tuple[Tensor, Tensor]:
        """Whole lines, short segments that tile the range evenly and by the data, and suspects."""
        count = len(starts)
        even = torch.linspace(self.low, self.high, count + 1, dtype=torch.float64, device="cpu")
        by_data = starts[:, self.feature].sort().values[::2]
        spans = [
            self._whole_range(count),
            even.unfold(0, 2, 1),
            by_data.unfold(0, 2, 1),
            self._window(suspects[:, self.feature], self.width / 128),
        ]
        shuffled = starts[uniform(self.generator, count).argsort()]
        return torch.cat([starts, shuffled, shuffled[: len(spans[2])], suspects]), torch.cat(spans)

    def _whole_range(self, count: int) -> Tensor:
        """Spans that overhang the range by one cell, each with its grid in another place."""
        cell = self.width / (CELLS - 1)
        middle = (self.low + self.high) / 2 + cell * (uniform(self.generator, count) - 0.5)
        return self._window(middle, cell * CELLS / 2)

    @staticmethod
    def _window(middle: Tensor, radius: Tensor | float) -> Tensor:
        return torch.stack([middle - radius, middle + radius], dim=1)

    def _explore(self, points: Tensor, spans: Tensor, keep: int) -> list[Pairs]:
        """Sweeps the segments, then zooms in on the `keep` lowest slopes and deepest notches."""
        pairs, grid, slope = self._sweep(points, spans)
        found = [pairs]
        notch = slope[:, :-2].minimum(slope[:, 2:]) - slope[:, 1:-1]
        depth, notch_cell = notch.nan_to_num(-math.inf, posinf=-math.inf).max(1)
        lowest, lowest_cell = slope.min(1)
        notched, low = depth.topk(keep).indices, lowest.topk(keep, largest=False).indices
        lines, cell = (
            torch.cat([notched, low]),
            torch.cat([notch_cell[notched] + 1, lowest_cell[low]]),
        )
        points, grid = points[lines], grid[lines]
        for _ in range(ZOOMS):
            middle = grid.gather(1, cell[:, None])[:, 0]
            pairs, grid, slope = self._sweep(
                points, self._window(middle, 2 * (grid[:, 1] - grid[:, 0]))
            )
            found.append(pairs)
            cell = slope.argmin(1)
        return found

    def _sweep(self, points: Tensor, spans: Tensor) -> tuple[Pairs, Tensor, Tensor]:
        """The best pair of each segment, its grid, and an upper bound on each cell's slope."""
        shares = torch.linspace(0, 1, CELLS + 1, dtype=torch.float64, device="cpu")
        grid = spans[:, :1].lerp(spans[:, 1:], shares)
        positions = self.native.representable(grid.clamp(self.low, self.high))
        values = self._signed(points, positions)
        gaps = positions.diff()
        noise = self.noise.tolerance(self.output, values[:, :-1], values[:, 1:], gaps / self.width)
        slope = ((values.diff() + noise) / gaps).where(gaps > 0, math.inf)
        slope = slope.nan_to_num(math.inf, posinf=math.inf)

        def pairs_at(first: Tensor, second: Tensor) -> Pairs:
            index = torch.stack([first, second], dim=1)
            return self._pairs(points, positions.gather(1, index), values.gather(1, index))

        peak, peak_at = values.nan_to_num(-math.inf).cummax(1)
        trough = (peak - values).nan_to_num(-math.inf).argmax(1)
        deepest = pairs_at(peak_at.gather(1, trough[:, None])[:, 0], trough)
        cell = slope.argmin(1)
        return self._best_of([deepest, pairs_at(cell, cell + 1)]), grid, slope

    def _climb(self, parents: Pairs) -> Pairs:
        """Replaces each pair by the best of its mutations, round after round."""
        low, high = self.noise.box
        count, features = len(parents.drop) * CHILDREN, len(low)
        for _ in range(ROUNDS):
            # Each child has its own reach, and changes between one feature and all of them.
            reach = 2 * 1000 ** -uniform(self.generator, count, 1)
            chance = features ** -uniform(self.generator, count, 1)
            moved = uniform(self.generator, count, features) < chance
            jump = moved * reach * (2 * uniform(self.generator, count, features) - 1) * (high - low)
            points = (parents.points.repeat(CHILDREN, 1) + jump).clamp(low, high)
            ends = parents.ends.repeat(CHILDREN, 1) + jump[:, self.feature, None]
            ends += ends.diff() * (uniform(self.generator, count, 2) - 0.5) * reach.sqrt()
            children = self._measure(points, ends.sort().values.clamp(self.low, self.high))
            parents = self._best_of([parents, children])
        return parents

    @staticmethod
    def _best_of(rivals: list[Pairs]) -> Pairs:
        """The best pair of each lineage; pair `i` of any rival is of lineage `i % lineages`."""
        lineages = len(rivals[0].drop)
        pairs = Pairs.join(rivals)
        winner = pairs.score.view(-1, lineages).argmax(0)
        return pairs.take(winner * lineages + torch.arange(lineages, device="cpu"))

    def _measure(self, points: Tensor, ends: Tensor) -> Pairs:
        points, ends = self.native.representable(points), self.native.representable(ends)
        return self._pairs(points, ends, self._signed(points, ends))

    def _pairs(self, points: Tensor, ends: Tensor, values: Tensor) -> Pairs:
        before, after = values.unbind(1)
        share = (ends[:, 1] - ends[:, 0]) / self.width
        tolerance = self.noise.tolerance(self.output, before, after, share)
        return Pairs(points, ends, (before - after).where(share > 0, torch.nan), tolerance)

    def _signed(self, points: Tensor, positions: Tensor) -> Tensor:
        outputs = self.noise.response.along(points, self.feature, positions)
        return self.sign * outputs[:, :, self.output]
