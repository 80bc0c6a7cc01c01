"""Counts the points at which a step in a feature moves the output the wrong way."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monofast.auditing.model_adapter import ModelAdapter
from monofast.auditing.noise import Noise, Pairs
from monofast.auditing.steps import step_ends
from monofast.auditing.targets import Target

SUSPECTS = 16


@dataclass
class Tally:
    """One constraint's counts."""

    tested: int = 0
    """The number of points at which the feature is not blank."""
    violations: int = 0
    suspects: Pairs | None = None
    """The steps with the largest drop, where the search starts."""

    def consider(self, pairs: Pairs) -> None:
        kept = _worst(pairs)
        self.suspects = kept if self.suspects is None else _worst(Pairs.join([self.suspects, kept]))


def _worst(pairs: Pairs) -> Pairs:
    drop = pairs.drop.nan_to_num(-math.inf)
    return pairs.take(drop.topk(min(SUSPECTS, len(drop))).indices)


class _Move:
    """One step along `column` from each of `points`, whose outputs are `here`."""

    def __init__(
        self, noise: Noise, column: int, points: Tensor, here: Tensor, step: float
    ) -> None:
        self.noise, self.column, self.points, self.here = noise, column, points, here
        self.ends = step_ends(noise, column, points[:, column], step)
        self.up = self.ends[:, :1] == points[:, column, None]
        other_end = self.ends[:, 1:].where(self.up, self.ends[:, :1])
        self.there = noise.adapter.along(points, column, other_end)[:, 0]

    def judge(self, target: Target) -> tuple[Pairs, Tensor]:
        """Returns each step's pair at its worst output, and whether it violates or gives NaN."""
        noise, outputs, count = self.noise, target.outputs, len(self.points)
        here, there = (y.index_select(1, outputs) for y in (self.here, self.there))
        drop = target.constraint.sign * torch.where(self.up, here - there, there - here)
        fraction = self.ends.diff() / noise.space.width[self.column]
        usual = noise.tolerance(outputs, here, there, fraction)
        output = outputs.expand(count, -1)
        if len(outputs) > 1:
            # An output that did not change gives the search nothing to follow. NaN ranks first.
            worst = (drop - usual).where(drop != 0, -math.inf).argmax(1, keepdim=True)
            output, drop, usual = (field.gather(1, worst) for field in (output, drop, usual))
        column = torch.tensor(self.column, device="cpu").expand(count)
        pairs = Pairs(self.points, column, output[:, 0], self.ends, drop[:, 0], usual[:, 0])
        return pairs, noise.exceeds(pairs) | pairs.drop.isnan()


def scan(
    chunks: Iterable[Tensor],
    targets: Sequence[Target],
    steps: dict[int, list[float]],
    native: ModelAdapter,
    noise: Noise,
) -> list[Tally]:
    """Counts the points of `chunks` at which any of a feature's `steps` goes the wrong way.

    A series counts once, whichever of its time steps go wrong.
    """
    tallies = [Tally() for _ in targets]
    by_feature = defaultdict(list)
    for target, tally in zip(targets, tallies, strict=True):
        by_feature[target.constraint.feature].append((target, tally))
    for points in chunks:
        here = native(points)
        if noise.adapter is not native:  # the float64 copy would hide an overflow
            here = noise.adapter(points).where(here.isfinite(), torch.nan)
        for feature, group in by_feature.items():
            columns = group[0][0].columns
            filled = ~points.index_select(1, columns).isnan()
            wrong = torch.zeros(len(group), len(points), dtype=torch.bool, device="cpu")
            for column, present in zip(columns.tolist(), filled.T, strict=True):
                some = slice(None) if present.all() else present
                for length in steps[feature] if present.any() else ():
                    move = _Move(noise, column, points[some], here[some], length)
                    for (target, tally), failed in zip(group, wrong, strict=True):
                        pairs, violates = move.judge(target)
                        failed[some] |= violates
                        tally.consider(pairs)
            for (_, tally), failed in zip(group, wrong, strict=True):
                tally.tested += int(filled.any(1).sum())
                tally.violations += int(failed.sum())
    return tallies


@functools.lru_cache(maxsize=256)
def upper_bound(violations: int, points: int, confidence: float) -> float:
    """Returns the exact one-sided bound on a binomial rate (Clopper and Pearson, 1934)."""
    if violations == points:
        return 1.0
    # Counts more than ten standard deviations below the observed one have negligible mass.
    first = max(0, violations - 10 * math.isqrt(violations) - 50)
    counts = torch.arange(first, violations + 1, dtype=torch.float64, device="cpu")
    log_choose = math.lgamma(points + 1) - (counts + 1).lgamma() - (points - counts + 1).lgamma()
    low, high = violations / points, 1.0
    for _ in range(36):
        rate = (low + high) / 2
        log_mass = log_choose + counts * math.log(rate) + (points - counts) * math.log1p(-rate)
        low, high = (rate, high) if log_mass.exp().sum() > 1 - confidence else (low, rate)
    return high
