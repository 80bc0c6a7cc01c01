"""A plain MLP's own forward and backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.ops import backend, reference
from monofast.ops.chain import Chain, as_rows, autocast_dtype, check_floating


def fused_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """Linear layers with ReLU, or LeakyReLU of these `slopes`, between them."""
    return chain_mlp(Chain.of(weights, biases, slopes), x)


def chain_mlp(chain: Chain, x: Tensor) -> Tensor:
    check_floating(x, "x")
    dtype = autocast_dtype(x)
    if dtype is not None:
        chain, x = chain.to(dtype), x.to(dtype)
    widths = chain.check(x)
    rows = as_rows(x)
    parameters = chain.parameters()
    if not backend.pick("mlp_forward", rows, parameters, widths):
        return reference.mlp(chain, x)
    y = Mlp.apply(chain.slopes, rows, *parameters)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], widths[-1])


@backend.registered()
def mlp_forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], slopes: Sequence[float]
) -> Tensor:
    y = x.new_empty((x.shape[0], weights[-1].shape[0]))
    backend.launch("mlp_forward", x, (weights, biases, slopes), x, y)
    return y


@backend.registered()
def mlp_backward(
    upstream: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    slopes: Sequence[float],
    wanted: Sequence[bool],
) -> list[Tensor]:
    chain = Chain(weights, biases, slopes)
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    grads = chain.new_gradients(wanted[1:])
    backend.launch("mlp_backward", x, chain, x, upstream, grad_x, grads)
    return [grad for grad in (grad_x, *grads) if grad is not None]


class Mlp(torch.autograd.Function):
    """Saves only its inputs: recomputing a tile's activations in cache beats storing them."""

    @staticmethod
    def forward(ctx: Any, slopes: Sequence[float], x: Tensor, *parameters: Any) -> Tensor:
        ctx.slopes = slopes
        ctx.save_for_backward(x, *parameters)
        return mlp_forward(x, *Chain.unflatten(parameters, slopes))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if backend.backward_needs_reference(upstream):

            def forward(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.mlp(Chain.unflatten(parameters, ctx.slopes), x)

            return None, *backend.reference_gradients(forward, [x, *parameters], wanted, upstream)
        found = mlp_backward(upstream, x, *Chain.unflatten(parameters, ctx.slopes), wanted)
        return None, *backend.spread(found, wanted)
