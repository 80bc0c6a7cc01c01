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


def chain_mlp(chain: Chain, x: Tensor, any_size: bool = False) -> Tensor:
    """With `any_size`, float32 and float64 get the kernel even where it is slower.

    A row's rounding then does not depend on its batch.
    """
    rows, widths = x, backend.ordinary_widths(x, chain.parameters)
    if widths is None or autocast_dtype(x) is not None:
        check_floating(x, "x")
        if (dtype := autocast_dtype(x)) is not None:
            chain, x = chain.to(dtype), x.to(dtype)
        rows, widths = as_rows(x), chain.check(x)
    load = None if any_size and x.dtype.itemsize > 2 else (rows.shape[0], chain.slopes)
    if not backend.pick("mlp_forward", rows, chain.parameters, widths, 0, load):
        return reference.mlp(chain, x)
    if torch.is_grad_enabled():
        y = Mlp.call(chain.slopes, widths[-1], rows, *chain.arguments())
    else:
        y = mlp_forward(rows, chain.parameters, chain.slopes, widths[-1])
    return y if rows is x else y.reshape(*x.shape[:-1], widths[-1])


@backend.registered()
def mlp_forward(
    x: Tensor, parameters: Sequence[Tensor | None], slopes: Sequence[float], outputs: int
) -> Tensor:
    y = x.new_empty(x.shape[0], outputs)
    backend.launch("mlp_forward", x, parameters, slopes, x, y)
    return y


@backend.registered()
def mlp_backward(
    upstream: Tensor,
    inputs: Sequence[Tensor | None],
    slopes: Sequence[float],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """`inputs` are `x` and the parameters."""
    grads = backend.empty_gradients(inputs, wanted)
    backend.launch(
        "mlp_backward", upstream, inputs[1:], slopes, inputs[0], upstream, grads[0], grads[1:]
    )
    return backend.present(grads)


class Mlp(backend.Function):
    """Saves only its inputs: recomputing a tile's activations in cache beats storing them."""

    @staticmethod
    def forward(
        ctx: Any, slopes: Sequence[float], outputs: int, x: Tensor, *parameters: Any
    ) -> Tensor:
        ctx.slopes = slopes
        ctx.save_for_backward(x, *parameters)
        return mlp_forward(x, parameters, slopes, outputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if backend.backward_needs_reference(upstream):

            def forward(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.mlp(Chain(parameters, ctx.slopes), x)

            return None, None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        return (
            None,
            None,
            *backend.spread(mlp_backward(upstream, inputs, ctx.slopes, wanted), wanted),
        )
