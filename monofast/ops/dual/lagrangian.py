"""A constraint's Lagrangian term, from hinges that other ops have computed.

Forward passes may be repeated, or never used. A backward pass means that the term was trained on,
and its upstream gradient says with what weight, so it is the backward pass that is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from monofast import _compat
from monofast.ops import backend
from monofast.ops.dual import reference
from monofast.ops.dual.accumulator import AccumulatorLayout, note_pass
from monofast.ops.dual.arguments import LagrangianArgs, Multipliers
from monofast.ops.dual.probes import draw, read_probes
from monofast.ops.dual.rule import default_rule

Hinges = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""Takes the probes and the signed widths. Returns the mean hinges, the rates and the output."""


def refuse_transforms() -> None:
    if _compat.in_func_transform() or torch.jit.is_tracing():
        raise RuntimeError(
            "A MonotoneConstraint records its backward passes, which torch.func and torch.jit "
            "cannot do. Use monotone_hinge, which has no state and works under torch.func."
        )


def unfused_lagrangian(
    args: LagrangianArgs, evaluate: Hinges, x: Tensor, probes: Tensor | None
) -> Tensor:
    """Returns the term of a row-wise model on the rows `x`, with `probes` if they are given."""
    refuse_transforms()
    drawn, extent, signed_width = draw(args, x, args.n_probes if probes is None else 0)
    points = drawn if probes is None else read_probes(probes, len(args.sources), x)
    hinge, rates, y = evaluate(points, signed_width)
    return Lagrangian.call(hinge, args, (rates, y, extent))


class Lagrangian(backend.Function):
    """`Σ mu·(hinge − alpha·t)`, whose backward pass writes to the accumulator."""

    @staticmethod
    def forward(ctx: Any, hinge: Tensor, args: LagrangianArgs, seen: tuple[Tensor, ...]) -> Tensor:
        """`seen` holds the pass's rates, the model's output and the batch's extent."""
        ctx.args, ctx.seen = args, seen
        weights, term = lagrangian_term(hinge, seen[0], args.multipliers, args.alpha)
        ctx.save_for_backward(hinge, weights)
        return term

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hinge, weights = ctx.saved_tensors
        args, (rates, y, extent) = ctx.args, ctx.seen
        state = args.output_scale, args.box_decay, args.accumulator, args.layout
        grad = record_pass(upstream, hinge, rates, y, extent, weights, *state)
        if backend.backward_needs_reference(upstream):
            grad = upstream * weights
        return grad, None, None


@backend.registered()
def lagrangian_term(
    hinge: Tensor, rates: Tensor, multipliers: Multipliers, alpha: float
) -> tuple[Tensor, Tensor]:
    """Returns each hinge's weight (`mu`, unless the default rule limits it) and the term."""
    mu, rule = multipliers.mu, default_rule(float(alpha))
    if not backend.has_kernel("lagrangian_term", hinge):
        return reference.lagrangian_term(hinge.detach(), rates[0], multipliers, alpha, rule)
    results = mu.new_empty(mu.shape), mu.new_empty(())
    backend.launch("lagrangian_term", hinge, hinge, rates, multipliers, alpha, rule, *results)
    return results


@backend.registered("accumulator")
def record_pass(
    upstream: Tensor,
    hinge: Tensor,
    rates: Tensor,
    y: Tensor,
    extent: Tensor,
    weights: Tensor,
    output_scale: Tensor,
    box_decay: float,
    accumulator: Tensor,
    layout: AccumulatorLayout,
) -> Tensor:
    """Adds a backward pass to the accumulator, and returns the gradient of the hinge."""
    note_pass(accumulator)
    if not backend.has_kernel("record_pass", upstream):
        with torch.no_grad():
            first_source = y[: y.shape[0] // weights.shape[0]]
            seen = hinge, rates, first_source, extent
            reference.record_pass(upstream, *seen, output_scale[0], box_decay, accumulator, layout)
            return upstream * weights
    grad = torch.empty_like(weights)
    state = output_scale, box_decay, accumulator, layout
    backend.launch("record_pass", weights, upstream, hinge, rates, y, extent, weights, *state, grad)
    return grad
