"""Searches for the pair of inputs that breaks a constraint most, using model calls alone.

1. Sweep the feature along many segments, long and short, each divided into cells.
2. Zoom in on the cells with the lowest slope, and on notches, whose slope is lower than on both
   sides. A dip too narrow to hit still lowers the slope of the cell that contains it.
3. Climb: mutate the best pairs in every feature, toward a lower slope and then a larger drop. A
   lineage is one starting pair and its mutations.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.auditing.data import uniform
from monofast.auditing.noise import Noise, Pairs, of_output
from monofast.auditing.targets import Target

CELLS = 32
"""The cells per segment. A zoom splits four cells in eight each, so it revisits their ends."""
ZOOMS = 5
ROUNDS = 24
CHILDREN = 16
FINALISTS = 256
KINKS = 8


class Lines(NamedTuple):
    """Lines through `points`, each along its own `column`, and the `output` to track on each."""

    points: Tensor
    column: Tensor
    output: Tensor

    def take(self, index: Tensor) -> "Lines":
        return Lines(*(field[index] for field in self))

    @staticmethod
    def join(parts: list["Lines"]) -> "Lines":
        return Lines(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


class Kinks(NamedTuple):
    """Points near which the output bends sharply. `radius` is a fraction of a feature's range."""

    points: Tensor
    radius: float


class Found(NamedTuple):
    pairs: Pairs
    """The pairs whose drop is not noise, worst first."""
    promise: float
    """How far the lowest slope fell short of the typical one, as a fraction of it."""


def find_kinks(noise: Noise, targets: list[Target], start: Tensor, cells: int) -> Kinks:
    """Sweeps all the constrained features at once, so that they share one fine grid.

    The other features' slopes hide a narrow dip on this diagonal, but not the bend at its edges.
    """
    space = noise.space
    columns = torch.cat([target.columns for target in targets]).unique()
    columns = columns[~space.whole[columns] | (space.width[columns] >= cells)]

    def at(index: Tensor) -> Tensor:
        points = start.repeat(len(index), 1)
        points[:, columns] = space.low[columns] + space.width[columns] * index[:, None] / cells
        return space.round(points)

    grid = torch.arange(cells + 1, dtype=torch.float64, device="cpu")
    values = torch.cat([noise.adapter(at(part)) for part in grid.split(noise.adapter.batch_size)])
    bend = (values.diff(n=2, dim=0).abs() / noise.magnitude.clamp(min=1e-300)).nan_to_num().amax(1)
    return Kinks(at(grid[1 + bend.topk(KINKS).indices]), 2 / cells)


class Search:
    """The search for one constraint."""

    def __init__(self, target: Target, noise: Noise, generator: torch.Generator) -> None:
        self.target, self.noise, self.space, self.generator = target, noise, noise.space, generator
        _, self.feature, self.sign = target.constraint
        self.low, self.high = (
            end[self.feature].item() for end in (self.space.low, self.space.high)
        )
        self.width = self.high - self.low

    def run(
        self, starts: Tensor, suspects: Pairs, kinks: Kinks | None = None, rounds: int = ROUNDS
    ) -> Found:
        """Searches from `starts` and `suspects`. A brief one takes `kinks`, and zooms in less."""
        lineages = 2 * max(2, len(starts) // 32)
        lines, spans = self._segments(self._lines(starts), Lines(*suspects[:3]), kinks)
        explored, slope = self._explore(lines, spans, lineages)
        found = [self._measure(Lines(*suspects[:3]), suspects.ends), *explored]
        # Zoomed pairs crowd around few places, so half the lineages start from the first sweep.
        parents = Pairs.join([found[1].best(lineages // 2), Pairs.join(found).best(lineages // 2)])
        climbed = self._climb(parents, rounds)
        last = Lines(*climbed[:3]), self._whole_range(lineages)
        found += [
            climbed,
            *(self._explore(*last, 4)[0] if kinks is None else self._sweep(*last)[:1]),
        ]
        pairs = Pairs.join(found).best(FINALISTS)
        typical = slope[: len(starts)].where(slope[: len(starts)] < 1e300, torch.nan).nanmedian()
        promise = ((typical + pairs.score[0]) / typical.abs()).nan_to_num().item()
        return Found(pairs.take(self.noise.exceeds(pairs)), promise)

    def _lines(self, points: Tensor) -> Lines:
        """Gives each point a random time step to move. Half track the output of that step."""
        columns, outputs = self.target.columns, self.target.outputs
        turn = torch.arange(len(points), device="cpu")
        step = watched = turn * 0
        if len(columns) > 1:
            draws = uniform(self.generator, 2, len(points))
            step, watched = (draws[0] * len(columns)).long(), (draws[1] * len(outputs)).long()
            watched = watched.where(turn % 2 == 1, step * len(outputs) // len(columns))
        return Lines(points, columns[step], outputs[watched])

    def _segments(
        self, starts: Lines, suspects: Lines, kinks: Kinks | None
    ) -> tuple[Lines, Tensor]:
        """Returns the lines to sweep first, and the span of each.

        The spans are the whole range, short segments that tile it evenly and by the quantiles of
        the data, and windows around the suspects and the kinks.
        """
        count = len(starts.points)
        even = torch.linspace(self.low, self.high, count + 1, dtype=torch.float64, device="cpu")
        by_data = self._position(starts).nan_to_num(self.high).sort().values[::2].unfold(0, 2, 1)
        whole_range = self._whole_range(count)
        order = uniform(self.generator, count).argsort()
        parts = [
            (starts, whole_range),
            (starts.take(order), even.unfold(0, 2, 1)),
            (starts.take(order[: len(by_data)]), by_data),
            (suspects, self._window(self._position(suspects), self.width / 128)),
        ]
        if kinks is not None:
            lines = self._lines(kinks.points)
            middle = self._position(lines).nan_to_num(self.high)
            parts.append((lines, self._window(middle, kinks.radius * self.width)))
        return Lines.join([lines for lines, _ in parts]), torch.cat([spans for _, spans in parts])

    @staticmethod
    def _position(lines: Lines) -> Tensor:
        return lines.points.gather(1, lines.column[:, None])[:, 0]

    def _whole_range(self, count: int) -> Tensor:
        """Returns spans one cell longer than the range, each shifted so that its grid differs."""
        cell = self.width / (CELLS - 1)
        middle = (self.low + self.high) / 2 + cell * (uniform(self.generator, count) - 0.5)
        return self._window(middle, cell * CELLS / 2)

    def _window(self, middle: Tensor, radius: Tensor | float) -> Tensor:
        if self.space.has_levels(self.feature):  # a narrower window may hold only one level
            radius = torch.as_tensor(radius, dtype=torch.float64, device="cpu").clamp(min=1)
        return torch.stack([middle - radius, middle + radius], dim=1)

    def _explore(self, lines: Lines, spans: Tensor, keep: int) -> tuple[list[Pairs], Tensor]:
        """Sweeps the segments, then zooms in on the `keep` lowest slopes and deepest notches.

        Returns the best pair of each sweep of each segment, and the first sweep's slopes.
        """
        pairs, grid, first = self._sweep(lines, spans)
        found = [pairs]
        if self.space.has_levels(self.feature) and self.width < CELLS:
            return found, first  # the sweep of the whole range has visited every level
        notch = first[:, :-2].minimum(first[:, 2:]) - first[:, 1:-1]
        depth, notch_cell = notch.nan_to_num(-math.inf, posinf=-math.inf).max(1)
        lowest, lowest_cell = first.min(1)
        notched, low = depth.topk(keep).indices, lowest.topk(keep, largest=False).indices
        chosen, cell = (
            torch.cat([notched, low]),
            torch.cat([notch_cell[notched] + 1, lowest_cell[low]]),
        )
        lines, grid = Lines(*pairs[:3]).take(chosen), grid[chosen]
        for _ in range(ZOOMS):
            middle = grid.gather(1, cell[:, None])[:, 0]
            spans = self._window(middle, 2 * (grid[:, 1] - grid[:, 0]))
            pairs, grid, slope = self._sweep(lines, spans)
            found.append(pairs)
            cell = slope.argmin(1)
        return found, first

    def _sweep(self, lines: Lines, spans: Tensor) -> tuple[Pairs, Tensor, Tensor]:
        """Returns each segment's best pair, its grid, and an upper bound on each cell's slope."""
        fractions = torch.linspace(0, 1, CELLS + 1, dtype=torch.float64, device="cpu")
        grid = spans[:, :1].lerp(spans[:, 1:], fractions)
        positions = self.space.round_column(grid.clamp(self.low, self.high), self.feature)
        lines, values = self._signed(lines, positions)
        gaps, before, after = positions.diff(), values[:, :-1], values[:, 1:]
        noise = self.noise.tolerance(lines.output[:, None], before, after, gaps / self.width)
        slope = ((after - before + noise) / gaps).where(gaps > 0, math.inf)
        slope = slope.nan_to_num(math.inf, posinf=math.inf)

        def pairs_at(first: Tensor, second: Tensor) -> Pairs:
            index = torch.stack([first, second], dim=1)
            return self._pairs(lines, positions.gather(1, index), values.gather(1, index))

        peak, peak_at = values.nan_to_num(-math.inf).cummax(1)
        trough = (peak - values).nan_to_num(-math.inf).argmax(1)
        deepest = pairs_at(peak_at.gather(1, trough[:, None])[:, 0], trough)
        cell = slope.argmin(1)
        return self._best_of([deepest, pairs_at(cell, cell + 1)]), grid, slope

    def _climb(self, parents: Pairs, rounds: int) -> Pairs:
        """Replaces each pair by the best of its mutations, round after round."""
        low, high, width = self.space.low, self.space.high, self.space.width
        count, columns = len(parents.drop) * CHILDREN, len(low)
        lineage = torch.arange(count, device="cpu") % len(parents.drop)
        for _ in range(rounds):
            # Each child draws how far it moves, and how many features move, from one to all.
            reach = 2 * 1000 ** -uniform(self.generator, count, 1)
            chance = columns ** -uniform(self.generator, count, 1)
            moved = uniform(self.generator, count, columns) < chance
            stride = reach * width
            if self.space.whole.any():  # a shorter stride would round back to the same level
                stride = stride.maximum(self.space.whole)
            jump = moved * stride * (2 * uniform(self.generator, count, columns) - 1)
            children = parents.take(lineage)
            points = self.space.round((children.points + jump).clamp(low, high))
            ends = children.ends + jump.gather(1, children.column[:, None])
            ends += ends.diff() * (uniform(self.generator, count, 2) - 0.5) * reach.sqrt()
            ends = ends.sort().values.clamp(self.low, self.high)
            children = self._measure(Lines(points, children.column, children.output), ends)
            parents = self._best_of([parents, children])
        return parents

    @staticmethod
    def _best_of(rivals: list[Pairs]) -> Pairs:
        """Returns the best pair of each lineage. Pair `i` belongs to lineage `i % lineages`."""
        lineages = len(rivals[0].drop)
        pairs = Pairs.join(rivals)
        winner = pairs.score.view(-1, lineages).argmax(0)
        return pairs.take(winner * lineages + torch.arange(lineages, device="cpu"))

    def _measure(self, lines: Lines, ends: Tensor) -> Pairs:
        ends = self.space.round_column(ends, self.feature)
        lines, values = self._signed(lines, ends)
        return self._pairs(lines, ends, values)

    def _pairs(self, lines: Lines, ends: Tensor, values: Tensor) -> Pairs:
        before, after = values.unbind(1)
        fraction = (ends[:, 1] - ends[:, 0]) / self.width
        tolerance = self.noise.tolerance(lines.output, before, after, fraction)
        return Pairs(*lines, ends, (before - after).where(fraction > 0, torch.nan), tolerance)

    def _signed(self, lines: Lines, positions: Tensor) -> tuple[Lines, Tensor]:
        """Evaluates the tracked output of each line, times the sign.

        In a series, a line switches to the output of another time step if that one drops.
        """
        values = self.sign * self.noise.adapter.along(lines.points, lines.column, positions)
        outputs = self.target.outputs
        if len(outputs) > 1:
            own = values[:, :, outputs]
            peak = own.cummax(1).values
            fraction = (positions[:, -1:] - positions[:, :1])[..., None] / self.width
            excess = peak - own - self.noise.tolerance(outputs, peak, own, fraction)
            most, step = excess.nan_to_num().amax(1).max(1)
            lines = lines._replace(output=outputs[step].where(most > 0, lines.output))
        return lines, of_output(values, lines.output)
