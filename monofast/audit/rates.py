"""Counts the points at which a small step in a feature moves the output the wrong way."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.audit.noise import Noise
from monofast.audit.response import Response
from monofast.spec import Constraint

SUSPECTS = 16
CROWDED = 1 / 32
"""If the middle half of the rows spans less than this share of a range, it has a heavy tail."""


class Scan(NamedTuple):
    violations: list[int]
    """Per constraint."""
    suspects: list[Tensor]
    """Per constraint, the points with the worst slope, where the search starts."""


def choose_step(noise: Noise, feature: int, pilot: Tensor, observed: Tensor) -> float:
    """A step that the model's precision resolves, or one that crosses a tree's thresholds."""
    width = noise.box.width[feature].item()
    step = width * min(noise.eps ** (1 / 3), 1 / 16)
    ends = step_ends(noise, feature, pilot, step)
    positions = torch.stack([ends[:, 0], ends.mean(1), ends[:, 1]], dim=1)
    changed = noise.response.along(pilot, feature, positions).diff(dim=1).ne(0).any(2)
    if 2 * changed.all(1).sum() > changed.any(1).sum():
        return step
    # The output moves in jumps. For a count or a flag, go at least to its next value.
    gaps = observed.unique().diff()
    return min(width, max(step, width / 32, gaps.min().item() if len(gaps) else 0))


def steps_for_rows(noise: Noise, feature: int, observed: Tensor, step: float) -> list[float]:
    """`step` and, where a few outliers set the range, a shorter one that suits the other rows."""
    middle = (observed.quantile(0.75) - observed.quantile(0.25)).item()
    share = middle / noise.box.width[feature].item()
    return [step, step * share] if 0 < share < CROWDED else [step]


def step_ends(noise: Noise, feature: int, points: Tensor, step: float) -> Tensor:
    """`[points, 2]`: each point's value of `feature` and one `step` above, or below at the top."""
    low, high = noise.box.low[feature].item(), noise.box.high[feature].item()
    here = points[:, feature]
    length = (torch.finfo(noise.response.dtype).eps * here.abs()).clamp(min=step)
    up = (here + length <= high) | (here - low < high - here)
    there = torch.where(up, (here + length).clamp(max=high), (here - length).clamp(min=low))
    return noise.response.representable(torch.stack([here.minimum(there), here.maximum(there)], 1))


class _Move:
    """One step along `feature` from each of `points`, whose outputs are `here`."""

    def __init__(
        self, noise: Noise, feature: int, points: Tensor, here: Tensor, step: float
    ) -> None:
        self.noise, self.points, self.here = noise, points, here
        self.ends = step_ends(noise, feature, points, step)
        self.up = self.ends[:, 0] == points[:, feature]
        other_end = self.ends[:, 1].where(self.up, self.ends[:, 0])
        self.there = noise.response.along(points, feature, other_end[:, None])[:, 0]

    def judge(self, constraint: Constraint) -> tuple[Tensor, Tensor]:
        """Each point's drop, and whether that is a violation, as NaN is."""
        output, feature, sign = constraint
        noise, here, there = self.noise, self.here[:, output], self.there[:, output]
        drop = sign * torch.where(self.up, here - there, there - here)
        share = self.ends.diff()[:, 0] / noise.box.width[feature]
        usual = noise.tolerance(output, here, there, share)
        real = noise.exceeds(output, feature, self.points, self.ends, drop, usual)
        return drop, real | drop.isnan()


def scan(
    chunks: Iterable[Tensor],
    constraints: Sequence[Constraint],
    steps: dict[int, list[float]],
    native: Response,
    noise: Noise,
) -> Scan:
    """Counts the points of `chunks` at which any of a feature's `steps` goes the wrong way."""
    response = noise.response
    violations = [0] * len(constraints)
    worst: dict[int, tuple[Tensor, Tensor]] = {}
    for chunk in chunks:
        points = native.representable(chunk)
        here = native(points)
        if response is not native:  # an overflow shows in the model's own type only
            here = response(points).where(here.isfinite(), torch.nan)
        for feature, lengths in steps.items():
            moves = [_Move(noise, feature, points, here, length) for length in lengths]
            for index, constraint in enumerate(constraints):
                if constraint.feature != feature:
                    continue
                drops, wrong = zip(*(move.judge(constraint) for move in moves), strict=True)
                violations[index] += int(functools.reduce(torch.logical_or, wrong).sum())
                worst[index] = _keep_worst(worst.get(index), drops[0].nan_to_num(-math.inf), points)
    return Scan(violations, [worst[index][1] for index in range(len(constraints))])


def _keep_worst(
    kept: tuple[Tensor, Tensor] | None, drop: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    drop, index = drop.topk(min(SUSPECTS, len(drop)))
    if kept is None:
        return drop, points[index]
    return _keep_worst(None, torch.cat([kept[0], drop]), torch.cat([kept[1], points[index]]))


def upper_bound(violations: int, points: int, confidence: float) -> float:
    """The exact one-sided bound on a binomial rate (Clopper and Pearson, 1934)."""
    if violations == points:
        return 1.0
    # At rates above the observed one, counts ten deviations below it add nothing.
    first = max(0, violations - 10 * math.isqrt(violations) - 50)
    counts = torch.arange(first, violations + 1, dtype=torch.float64, device="cpu")
    log_choose = math.lgamma(points + 1) - (counts + 1).lgamma() - (points - counts + 1).lgamma()
    low, high = violations / points, 1.0
    for _ in range(36):
        rate = (low + high) / 2
        log_mass = log_choose + counts * math.log(rate) + (points - counts) * math.log1p(-rate)
        low, high = (rate, high) if log_mass.exp().sum() > 1 - confidence else (low, rate)
    return high
