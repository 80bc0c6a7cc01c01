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
        *results,
        writes=results,
    )
    return results


@backend.registered()
def lagrangian_term(hinge: Tensor, mu: Tensor, t: Tensor, alpha: float) -> Tensor:
    term = mu.new_empty(())
    backend.launch_anywhere("lagrangian_term", hinge, mu, t, alpha, term, writes=(term,))
    return term


@backend.registered("ledger")
def record_pass(
    upstream: Tensor,
    hinge: Tensor,
    rates: Tensor,
    y: Tensor,
    extent: Tensor,
    mu: Tensor,
    scale: Tensor,
    box_decay: float,
    ledger: Tensor,
) -> Tensor:
    """Adds a backward pass to the ledger, and returns the gradient of the hinge."""
    grad = mu.new_empty(mu.shape)
    backend.launch_anywhere(
        "record_pass",
        upstream,
        hinge,
        rates,
        y,
        extent,
        mu,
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
    def forward(
        ctx: Any, hinge: Tensor, t: Tensor, alpha: float, record: tuple[Any, ...]
    ) -> Tensor:
        """`record` holds the arguments of `record_pass` from `rates` on."""
        ctx.record = record
        ctx.save_for_backward(hinge)
        return lagrangian_term(hinge, record[3], t, alpha)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hinge,) = ctx.saved_tensors
        grad = record_pass(upstream, hinge, *ctx.record)
        if backend.backward_needs_reference(upstream):
            grad = upstream * ctx.record[3]
        return grad, None, None, None
