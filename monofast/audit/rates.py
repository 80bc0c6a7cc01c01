"""Counts the points at which a small step in a feature moves the output the wrong way."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.audit.noise import Noise
from monofast.audit.response import Response
from monofast.spec import Constraint

SUSPECTS = 16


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


def step_ends(noise: Noise, feature: int, points: Tensor, step: float) -> Tensor:
    """`[points, 2]`: each point's value of `feature` and one `step` above, or below at the top."""
    low, high = noise.box.low[feature].item(), noise.box.high[feature].item()
    here = points[:, feature]
    step = max(step, torch.finfo(noise.response.dtype).eps * max(abs(low), abs(high)))
    up = (here + step <= high) | (here - low < high - here)
    there = torch.where(up, (here + step).clamp(max=high), (here - step).clamp(min=low))
    return noise.response.representable(torch.stack([here.minimum(there), here.maximum(there)], 1))


def scan(
    chunks: Iterable[Tensor],
    constraints: Sequence[Constraint],
    steps: dict[int, float],
    native: Response,
    noise: Noise,
) -> Scan:
    """Steps every point of `chunks` along each constrained feature. NaN counts as a violation."""
    response = noise.response
    violations = [0] * len(constraints)
    worst: dict[int, tuple[Tensor, Tensor]] = {}
    for chunk in chunks:
        points = native.representable(chunk)
        here = native(points)
        if response is not native:  # an overflow shows in the model's own type only
            here = response(points).where(here.isfinite(), torch.nan)
        for feature, step in steps.items():
            ends = step_ends(noise, feature, points, step)
            up = ends[:, :1] == points[:, feature, None]
            there = response.along(points, feature, ends[:, 1:].where(up, ends[:, :1]))[:, 0]
            share = (ends[:, 1] - ends[:, 0]) / noise.box.width[feature]
            for index, (output, constrained, sign) in enumerate(constraints):
                if constrained != feature:
                    continue
                change = sign * (there[:, output] - here[:, output])
                drop = torch.where(up[:, 0], -change, change)
                usual = noise.tolerance(output, here[:, output], there[:, output], share)
                wrong = noise.exceeds(output, feature, points, ends, drop, usual) | drop.isnan()
                violations[index] += int(wrong.sum())
                worst[index] = _keep_worst(worst.get(index), drop.nan_to_num(-math.inf), points)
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
