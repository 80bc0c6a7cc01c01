"""Chooses the step sizes for the rates. A point violates if any of the steps from it does."""

from typing import NamedTuple

import torch
from torch import Tensor

from monofast.auditing.noise import Noise, Pairs, of_output
from monofast.auditing.targets import Target

CROWDED = 1 / 32
"""A feature is heavy-tailed if the middle half of the rows spans less than this of its range."""
SINGLE_STEP_LEVELS = 128
"""A feature with more levels than this also takes the step of a continuous one."""
JUMP_CELLS, JUMP_ZOOMS, JUMP_LINES = 16, 5, 16
LONGEST_STEP = 1 / 8


class Steps(NamedTuple):
    on_box: list[float]
    """The steps taken from box points. The report shows the first one."""
    on_rows: list[float]
    over_jumps: bool = False
    """Whether the first step was chosen to cross the output's jumps."""


def given_steps(noise: Noise, feature: int, fraction: float) -> Steps:
    step = _on_levels(noise, feature, fraction * noise.space.width[feature].item())
    return Steps([step], [step])


def default_steps(noise: Noise, target: Target, pilot: Tensor, observed: Tensor) -> Steps:
    """Chooses the steps for `target`'s feature, given its `observed` values in some rows."""
    feature, space = target.constraint.feature, noise.space
    width, observed = space.width[feature].item(), observed[~observed.isnan()]
    step = _on_levels(noise, feature, width * min(noise.eps ** (1 / 3), 1 / 16))
    next_level = [1.0] if space.has_levels(feature) else []
    if next_level and width <= SINGLE_STEP_LEVELS:
        return Steps(_distinct([1.0, step]), _distinct([1.0, step]))
    jumps = _moves_in_jumps(noise, int(target.columns[-1]), pilot, step)
    if jumps:
        # Cross a tree's thresholds, and go at least to the next value of a coarse feature.
        gaps = observed.unique().diff()
        longer = max(step, width / 32, gaps.min().item() if len(gaps) else 0)
        step = _on_levels(noise, feature, min(width, longer))
    on_rows = [step, *next_level]
    if len(observed):  # where a few outliers set the range, a shorter step suits the other rows
        fraction = (observed.quantile(0.75) - observed.quantile(0.25)).item() / width
        on_rows += [_on_levels(noise, feature, step * fraction)] if 0 < fraction < CROWDED else []
    return Steps(_distinct([step, *next_level]), _distinct(on_rows), jumps)


def _distinct(steps: list[float]) -> list[float]:
    return list(dict.fromkeys(steps))


def _on_levels(noise: Noise, feature: int, step: float) -> float:
    return float(max(1, round(step))) if noise.space.has_levels(feature) else step


def _moves_in_jumps(noise: Noise, column: int, pilot: Tensor, step: float) -> bool:
    """Whether the output, where it changes over `step`, mostly does so in one half only."""
    pilot = pilot[~pilot[:, column].isnan()]
    ends = step_ends(noise, column, pilot[:, column], _on_levels(noise, column, step / 2) * 2)
    middle = ends.mean(1).round() if noise.space.has_levels(column) else ends.mean(1)
    positions = torch.stack([ends[:, 0], middle, ends[:, 1]], dim=1)
    changed = (noise.adapter.along(pilot, column, positions).diff(dim=1).abs() > 0).any(2)
    return bool(2 * changed.all(1).sum() <= changed.any(1).sum())


def step_ends(noise: Noise, feature: int, here: Tensor, step: float) -> Tensor:
    """Pairs each value `here` with the one a `step` above, or below at the top: `[points, 2]`."""
    low, high = noise.space.low[feature].item(), noise.space.high[feature].item()
    dtype = noise.adapter.feed.dtypes[feature % len(noise.adapter.feed.dtypes)]
    dtype = torch.float64 if feature in noise.space.tables else dtype
    length = (torch.finfo(dtype).eps * here.abs()).clamp(min=step)
    if noise.space.has_levels(feature):
        length = length.ceil()
    up = (here + length <= high) | (here - low < high - here)
    there = torch.where(up, (here + length).clamp(max=high), (here - length).clamp(min=low))
    return torch.stack([here.minimum(there), here.maximum(there)], 1).to(dtype).double()


def step_over_jumps(
    noise: Noise, target: Target, pilot: Tensor, found: Pairs, current: float
) -> float | None:
    """Finds a step that reveals wrong-way jumps in a smooth output, if `current` misses them.

    A short step almost never crosses a jump, and a long one lets the slope make up for it. So this
    finds jumps, within the `found` pairs and along lines through the `pilot` points, and returns
    the longest step over which the output still drops across a typical jump.
    """
    feature, space = target.constraint.feature, noise.space
    low, high = space.low[feature].item(), space.high[feature].item()
    if space.has_levels(feature) and high - low <= SINGLE_STEP_LEVELS:
        return None
    found = found.best(2)
    points = torch.cat([found.points, pilot[:: max(1, len(pilot) // JUMP_LINES)]])
    lines = len(points) - len(found.drop)
    column, output = (torch.cat([own, own[:1].expand(lines)]) for own in found[1:3])
    # Each line covers a quarter of the range, so that one smooth dip cannot attract all of them.
    starts = low + (high - low) * (torch.arange(lines, device="cpu").double() % 4) / 4
    ends = torch.cat([found.ends, torch.stack([starts, starts + (high - low) / 4], 1)])

    def signed(positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = space.round_column(positions.clamp(low, high), feature)
        values = of_output(noise.adapter.along(points, column, positions), output)
        return positions, target.constraint.sign * values

    fractions = torch.linspace(0, 1, JUMP_CELLS + 1, dtype=torch.float64, device="cpu")
    for _ in range(JUMP_ZOOMS):
        positions, values = signed(ends[:, :1].lerp(ends[:, 1:], fractions))
        change = values.diff().where(positions.diff() > 0, torch.inf).nan_to_num(torch.inf)
        cell = change.argmin(1, keepdim=True)
        ends = positions.gather(1, torch.cat([cell, cell + 1], 1))
    gap = ends.diff()
    values = signed(torch.cat([ends[:, :1] - gap, ends, ends[:, 1:] + gap], 1))[1]
    before, drop, after = (-values.diff()).unbind(1)
    tolerance = noise.tolerance(output, values[:, 1], values[:, 2], gap[:, 0] / (high - low))
    jumps = drop > 8 * before.abs().maximum(after.abs())
    jumps &= noise.exceeds(Pairs(points, column, output, ends, drop.where(jumps, 0), tolerance))
    if not jumps.any():
        return None
    ladder = LONGEST_STEP * (high - low) * 2 ** (-torch.arange(32, device="cpu").double() / 2)
    reached = signed(ends[:, :1] + ladder)[1]
    wrong = (reached < values[:, 1:2] - tolerance[:, None])[jumps]
    step = _on_levels(
        noise, feature, (ladder * wrong).amax(1).quantile(0.75, interpolation="higher").item()
    )
    return step if step > current or 0 < step < current / 2 else None
