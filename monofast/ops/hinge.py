"""The hinge on a plain MLP's input partials."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monofast.ops import backend, reference
from monofast.ops.chain import Chain, check_floating, penalty_rows
from monofast.ops.table import Table, read_table
from monofast.spec import Monotone

Margin = float | Tensor | ArrayLike


class Hinges(NamedTuple):
    """What one pass over groups of rows finds. Only `mean` is differentiable."""

    mean: Tensor  # [groups, constraints]
    share: Tensor  # [groups, constraints]: the share of rows whose hinge is active
    y: Tensor  # [rows, outputs]: the model's output, if it was asked for


def monotone_hinge(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    monotone: Monotone,
    t: Margin = 1e-4,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """`monofast.monotone_hinge` on raw weights; `slopes` are the hidden activations' leaks."""
    check_floating(x, "x")
    return chain_hinge(Chain.of(weights, biases, slopes), x, monotone, t)


def chain_hinge(
    chain: Chain,
    x: Tensor,
    monotone: Monotone,
    t: Margin,
    feature_names: Sequence[Any] | None = None,
) -> Tensor:
    """The mean hinge of each constraint, over all rows."""
    rows = penalty_rows(chain, x)
    widths = chain.check(rows)
    table = read_table(monotone, rows, widths[-1], feature_names)
    return hinges(chain, widths, rows, table, table.signs, read_margin(t, table), False).mean


def read_margin(t: Margin, table: Table) -> Tensor:
    """The argument `t` as one value per constraint."""
    signs = table.signs
    if isinstance(t, (int, float)):
        if not -math.inf < t < math.inf:
            raise ValueError(f"t must be finite, got {t}")
        return torch.full_like(signs, t)
    if isinstance(t, Tensor) and t.ndim > 0 and t.device != signs.device:
        raise ValueError(f"x is on device {signs.device}, but t is on {t.device}")
    t = torch.as_tensor(t, dtype=signs.dtype, device=signs.device)
    if t.shape != signs.shape and (t.ndim > 1 or t.numel() != 1):
        raise ValueError(
            f"t must be a number or one value for each of the {len(signs)} constraints, "
            f"got shape {[*t.shape]}"
        )
    return t.expand_as(signs)


def hinges(
    chain: Chain,
    widths: tuple[int, ...],
    x: Tensor,
    table: Table,
    gain: Tensor,
    t: Tensor,
    wants_y: bool,
) -> Hinges:
    """`[t − gain·partial]₊` on checked rows: one group of them, or one per row of a matrix `t`."""
    parameters = chain.parameters()
    n_features = table.features.shape[0]
    if n_features and backend.pick("hinge_forward", x, [t, *parameters], widths, n_features):
        options = (chain.slopes, table, torch.is_grad_enabled(), wants_y)
        return Hinges(*Hinge.apply(options, gain, t, x, *parameters))
    partials, y = reference.jacobian(chain, x, table.features)
    return Hinges(*reference.hinge(partials, table, gain, t), y.to(t.dtype))


@backend.registered()
def hinge_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    slots: Tensor,
    gain: Tensor,
    t: Tensor,
    save: bool,
    wants_y: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    chain = Chain(weights, biases, slopes)
    rows = x.shape[0]
    saved_rows = rows if save else 0
    results = (
        t.new_empty(t.shape),
        t.new_empty(t.shape),
        t.new_empty((rows if wants_y else 0, weights[-1].shape[0])),
        x.new_empty(saved_rows * chain.mask_words(), dtype=torch.int64),
        x.new_empty((saved_rows, gain.shape[0]), dtype=torch.uint8),
    )
    backend.launch("hinge_forward", x, chain, x, features, slots, gain, t, *results)
    return results


@backend.registered()
def hinge_backward(
    upstream: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    slots: Tensor,
    gain: Tensor,
    masks: Tensor,
    active: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    chain = Chain(weights, biases, slopes)
    grads = chain.new_gradients(wanted)
    backend.launch(
        "hinge_backward", upstream, chain, features, slots, gain, masks, active, upstream, grads
    )
    return [grad for grad in grads if grad is not None]


class Hinge(torch.autograd.Function):
    """Saves one bit per hidden unit and one flag per constraint; backward skips inactive rows."""

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[Sequence[float], Table, bool, bool],
        gain: Tensor,
        t: Tensor,
        x: Tensor,
        *parameters: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        slopes, table, save, wants_y = options
        chain = Chain.unflatten(parameters, slopes)
        mean, share, y, masks, active = hinge_forward(
            x, *chain, table.features, table.slots, gain, t, save, wants_y
        )
        ctx.slopes, ctx.table = slopes, table
        ctx.save_for_backward(share, masks, active, gain, t, x, *parameters)
        ctx.mark_non_differentiable(share, y)
        return mean, share, y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        share, masks, active, gain, t, x, *parameters = ctx.saved_tensors
        wants_t, wants_x, *wanted = ctx.needs_input_grad[2:]
        table = ctx.table
        if backend.backward_needs_reference(upstream):

            def mean(t: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
                chain = Chain.unflatten(parameters, ctx.slopes)
                partials, _ = reference.jacobian(chain, x, table.features)
                return reference.hinge(partials, table, gain, t)[0]

            grads = backend.reference_gradients(
                mean, [t, x, *parameters], [wants_t, wants_x, *wanted], upstream
            )
            return None, None, *grads
        found = []
        if any(wanted):
            chain = Chain.unflatten(parameters, ctx.slopes)
            found = hinge_backward(
                upstream, *chain, table.features, table.slots, gain, masks, active, wanted
            )
        grad_t = upstream * share if wants_t else None
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, None, grad_t, grad_x, *backend.spread(found, wanted)
