"""The input partials of a plain MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.ops import backend, reference
from monofast.ops.chain import Chain, check_floating, penalty_rows
from monofast.spec import select_features


def input_partials(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    features: Sequence[int] | None = None,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """`monofast.input_partials` on raw weights; `slopes` are the hidden activations' leaks."""
    check_floating(x, "x")
    return chain_partials(
        Chain.of(weights, biases, slopes), x, select_features(features, x.shape[-1])
    )


def chain_partials(chain: Chain, x: Tensor, features: Sequence[int]) -> Tensor:
    """The partials `[..., outputs, features]` in these columns of `x`."""
    rows = penalty_rows(chain, x)
    widths = chain.check(rows)
    distinct = tuple(dict.fromkeys(features))
    index = backend.constant(distinct, torch.int32, x.device)
    parameters = chain.parameters()
    if distinct and backend.pick("partials_forward", rows, parameters, widths, len(distinct)):
        save = torch.is_grad_enabled()
        partials = Partials.apply(chain.slopes, index, save, rows, *parameters)
    else:
        partials = reference.jacobian(chain, rows, index)[0].to(rows.dtype)
    if len(distinct) < len(features):
        partials = partials[..., [distinct.index(feature) for feature in features]]
    return partials if x.ndim == 2 else partials.reshape(*x.shape[:-1], *partials.shape[1:])


@backend.registered()
def partials_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    save: bool,
) -> tuple[Tensor, Tensor]:
    chain = Chain(weights, biases, slopes)
    rows = x.shape[0]
    partials = x.new_empty((rows, weights[-1].shape[0], features.shape[0]))
    masks = x.new_empty(rows * chain.mask_words() if save else 0, dtype=torch.int64)
    backend.launch("partials_forward", x, chain, x, features, partials, masks)
    return partials, masks


@backend.registered()
def partials_backward(
    upstream: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    masks: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    chain = Chain(weights, biases, slopes)
    grads = chain.new_gradients(wanted)
    backend.launch("partials_backward", upstream, chain, features, masks, upstream, grads)
    return [grad for grad in grads if grad is not None]


class Partials(torch.autograd.Function):
    """Saves one bit per hidden unit. The gradients of `x` and of the biases are zero."""

    @staticmethod
    def forward(
        ctx: Any, slopes: Sequence[float], features: Tensor, save: bool, x: Tensor, *parameters: Any
    ) -> Tensor:
        partials, masks = partials_forward(x, *Chain.unflatten(parameters, slopes), features, save)
        ctx.slopes = slopes
        ctx.save_for_backward(features, masks, x, *parameters)
        return partials

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, masks, x, *parameters = ctx.saved_tensors
        wants_x, *wanted = ctx.needs_input_grad[3:]
        if backend.backward_needs_reference(upstream):

            def partials(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.jacobian(Chain.unflatten(parameters, ctx.slopes), x, features)[0]

            grads = backend.reference_gradients(
                partials, [x, *parameters], [wants_x, *wanted], upstream
            )
            return None, None, None, *grads
        found = []
        if any(wanted):
            chain = Chain.unflatten(parameters, ctx.slopes)
            found = partials_backward(upstream, *chain, features, masks, wanted)
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, None, None, grad_x, *backend.spread(found, wanted)
