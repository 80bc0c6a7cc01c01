"""The small ops around a constraint's hinge: its probes, its term, and the step of `t` and `mu`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.ops import backend


@backend.registered()
def draw_probes(
    x: Tensor,
    box: Tensor,
    pinned: Tensor,
    counter: Tensor,
    features: Tensor,
    columns: Tensor,
    signs: Tensor,
    sources: Sequence[int],
    n_probes: int,
    allow_missing: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The probes of each source in turn, the batch's extent, and each constraint's gain."""
    results = (
        x.new_empty(len(sources) * n_probes, x.shape[1]),
        torch.empty_like(box),
        torch.empty_like(signs),
    )
    backend.launch_anywhere(
        "draw_probes",
        x,
        box,
        pinned,
        counter,
        features,
        columns,
        signs,
        sources,
        n_probes,
        allow_missing,
        *results,
        writes=results,
    )
    return results


@backend.registered()
def lagrangian_term(
    hinge: Tensor, rates: Tensor, mu: Tensor, first_mu: Tensor, t: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """The weight of each hinge, which is `mu` unless the default rule limits it, and the term."""
    results = mu.new_empty(mu.shape), mu.new_empty(())
    arguments = (hinge, rates, mu, first_mu, t, alpha)
    backend.launch_anywhere("lagrangian_term", *arguments, *results, writes=results)
    return results


@backend.registered("ledger")
def record_pass(
    upstream: Tensor,
    hinge: Tensor,
    rates: Tensor,
    y: Tensor,
    extent: Tensor,
    weights: Tensor,
    scale: Tensor,
    box_decay: float,
    ledger: Tensor,
) -> Tensor:
    """Adds a backward pass to the ledger, and returns the gradient of the hinge."""
    grad = torch.empty_like(weights)
    backend.launch_anywhere(
        "record_pass",
        upstream,
        hinge,
        rates,
        y,
        extent,
        weights,
        scale,
        box_decay,
        ledger,
        grad,
        writes=(ledger, grad),
    )
    note_written(ledger)
    return grad


def note_written(ledger: Tensor) -> None:
    """Bumps the version, from which the host learns of a pass without waiting for the device."""
    torch._C._increment_version((ledger,))


class Lagrangian(backend.Function):
    """`Σ mu·(hinge − alpha·t)`, whose backward pass writes the ledger.

    Forward passes may be repeated, or never used; a backward pass means that the term was trained
    on, and its upstream gradient says with what weight.
    """

    @staticmethod
    def forward(ctx: Any, hinge: Tensor, term: Any, details: tuple[Any, ...]) -> Tensor:
        """`term` is a `Term`; `details` are the pass's rates, output, extent and box decay."""
        ctx.term, ctx.details = term, details
        weights, value = lagrangian_term(
            hinge, details[0], term.mu, term.first_mu, term.t, term.alpha
        )
        ctx.save_for_backward(hinge, weights)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hinge, weights = ctx.saved_tensors
        rates, y, extent, box_decay = ctx.details
        scale, ledger = ctx.term.scale, ctx.term.ledger
        grad = record_pass(upstream, hinge, rates, y, extent, weights, scale, box_decay, ledger)
        if backend.backward_needs_reference(upstream):
            grad = upstream * weights
        return grad, None, None
