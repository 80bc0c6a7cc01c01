"""The Lagrangian term and the dual step of csrc/jobs/dual.h in pure PyTorch.

Like the kernels, they never make the host wait for the device. They write through `data`, so that a
tensor's version counts backward passes and nothing else.
"""

import torch
from torch import Tensor

from monofast.ops.dual.accumulator import AccumulatorLayout
from monofast.ops.dual.arguments import Multipliers, StepSettings, StepState
from monofast.ops.dual.rule import DefaultRule


def lagrangian_term(
    hinge: Tensor, active: Tensor, multipliers: Multipliers, alpha: float, rule: DefaultRule
) -> tuple[Tensor, Tensor]:
    """Returns the weight of each hinge, and the term."""
    mu, first, t = multipliers
    limit = (mu * rule.full_force / active).maximum(first)
    weights = torch.where((first > 0) & (active > rule.full_force), mu.minimum(limit), mu)
    return weights.contiguous(), (weights * (hinge - alpha * t)).sum()


def record_pass(
    upstream: Tensor,
    hinge: Tensor,
    rates: Tensor,
    y: Tensor,
    extent: Tensor,
    centre: Tensor,
    box_decay: float,
    accumulator: Tensor,
    at: AccumulatorLayout,
) -> None:
    """Adds one backward pass to the accumulator. `y` is the output on the first source's probes."""
    one, offsets = hinge.new_ones(1), y - centre
    sums = [one, hinge.flatten(), rates.flatten(), offsets.mean(0), offsets.square().mean(0)]
    accumulator.data[: at.sums].add_(upstream * torch.cat(sums))
    maxima = accumulator.data[at.sums : at.loss_scale]
    maxima.copy_(maxima.maximum(torch.cat([-extent[0], extent[1], one * box_decay])))


def dual_step(
    accumulator: Tensor,
    at: AccumulatorLayout,
    state: StepState,
    settings: StepSettings,
    rule: DefaultRule,
    found_inf: Tensor | None,
) -> None:
    """Commits the accumulator and empties it.

    It commits nothing if the accumulator is empty or has a sum that is not finite, or on
    `found_inf`.
    """
    sums = accumulator[: at.sums]
    commits = (sums[at.upstream] != 0) & sums.isfinite().all()
    if found_inf is not None:
        commits = commits & (found_inf.reshape(()) == 0)
    means = sums / sums[at.upstream]
    hinge, active, violating = means[at.hinge : at.offset].view(3, *state.mu.shape)
    offset, square = means[at.offset :].view(2, -1)
    step = state.counter[1]

    def moving_average(old: Tensor, new: Tensor, least_rate: float) -> Tensor:
        """It starts as a plain mean."""
        return old + (step + 1).to(old.dtype).reciprocal().clamp(min=least_rate) * (new - old)

    # The centre is the last step's mean, so that a batch of one row has a spread too.
    variance = (square - offset.square() * (step == 0)).clamp(min=0)
    centre = state.output_scale[0] + offset
    spread = moving_average(state.output_scale[1], variance.sqrt(), rule.least_spread_rate)
    own = state.outputs.long()

    if settings.dual_lr > 0:
        mu = (state.mu + settings.dual_lr * (hinge - settings.alpha * state.t)).clamp(min=0)
        first_mu = state.first_mu
    else:
        loss_scale = accumulator[at.loss_scale]
        mu, first_mu = _next_mu(state, rule, violating, loss_scale, centre[own], spread[own])
    if settings.t_given == 0:
        t = _next_t(state.t, rule, violating, state.output_scale[1, own], spread[own])
    elif settings.t_lr > 0:
        t = state.t - settings.t_lr * state.mu * (active - settings.alpha)
        t = t.clamp(min=settings.t_given)
    else:
        t = state.t

    violation_rate = moving_average(state.violation_rate, violating, rule.least_violation_rate)
    for old, new in (
        (state.mu, mu),
        (state.first_mu, first_mu),
        (state.t, t),
        (state.violation_rate, violation_rate),
        (state.output_scale, torch.stack([centre, spread])),
        (state.box, _next_box(accumulator, at, state)),
        (step, step + 1),
    ):
        old.data.copy_(torch.where(commits, new, old))
    accumulator.data[: at.sums] = 0
    accumulator.data[at.sums :] = -torch.inf


def _factor(rule: DefaultRule, violating: Tensor) -> Tensor:
    return (rule.rate * (violating.clamp(max=rule.most_violating) - rule.goal)).exp()


def _next_mu(
    state: StepState,
    rule: DefaultRule,
    violating: Tensor,
    loss_scale: Tensor,
    centre: Tensor,
    spread: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns `mu` and `first_mu`. A `mu` that was set by hand becomes the first value."""
    mu, first = state.mu, state.first_mu
    balanced = rule.first_mu * loss_scale / centre.hypot(spread)
    initial = mu.where(mu > 0, balanced.where((balanced > 0) & (balanced < 1e30), spread))
    damped = violating.clamp(max=rule.most_violating_at_high_mu)
    moved = mu * _factor(rule, damped.where(mu > rule.high_mu * first, violating))
    moved = moved.clamp(rule.least_mu * first, rule.most_mu * first)
    return moved.where(first > 0, initial), first.where(first > 0, initial)


def _next_t(
    t: Tensor, rule: DefaultRule, violating: Tensor, old_spread: Tensor, spread: Tensor
) -> Tensor:
    moved = t / old_spread * _factor(rule, violating)
    relative = moved.clamp(rule.least_t, rule.most_t).where(old_spread > 0, rule.least_t)
    return relative * spread.clamp(min=rule.least_spread)


def _next_box(accumulator: Tensor, at: AccumulatorLayout, state: StepState) -> Tensor:
    """Widens the box to what was seen, and shrinks its free columns toward that."""
    seen = torch.stack([-accumulator[at.minus_low : at.high], accumulator[at.high : at.box_decay]])
    box, decay = state.box, accumulator[at.box_decay] * state.free
    holds = torch.stack([box[0] <= seen[0], box[1] >= seen[1]])
    moved = torch.where(holds, box + decay * (seen - box), seen)
    return moved.where((state.pinned == 0) & (seen[0] <= seen[1]), box)
