"""A ReLU MLP's own forward and backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.network.activations import IDENTITY
from monofast.network.graph import Network, count_outputs, widths_if_plain
from monofast.ops import backend
from monofast.ops.mlp import reference
from monofast.spec.tensors import as_rows, autocast_dtype, check_floating


def fused_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """Applies linear layers with ReLU or LeakyReLU between them, as `FusedMLP` does.

    Args:
        x: The input, `[..., features]`.
        weights: The `[out, in]` matrix of each layer.
        biases: A vector or None for each layer, or None for all.
        slopes: The negative slope of the hidden activations, as one number or one per hidden
            layer. 0 is ReLU, and 1 is no activation.

    Returns:
        The output, `[..., outputs]`.

    Raises:
        TypeError: If a tensor is not floating-point, or the dtypes differ.
        ValueError: If the shapes or the devices do not fit each other.

    Example:
        >>> weights = [torch.randn(8, 4), torch.randn(1, 8)]
        >>> mf.ops.fused_mlp(torch.rand(5, 4), weights).shape
        torch.Size([5, 1])
    """
    return network_output(Network.of_arguments(weights, biases, slopes), x)


def network_output(network: Network, x: Tensor, at_any_size: bool = False) -> Tensor:
    """Applies the layers of a ReLU MLP to `x`. Its `input_activation` is left to the caller.

    With `at_any_size`, float32 and float64 get the kernel even where it is slower, so that a row's
    rounding does not depend on its batch.
    """
    parameters, activations = network.parameters, network.activations
    rows, widths = x, widths_if_plain(x, parameters)
    if widths is None or autocast_dtype(x) is not None:
        check_floating(x, "x")
        if (dtype := autocast_dtype(x)) is not None:
            network, x = network.to(dtype), x.to(dtype)
        rows, widths, parameters = as_rows(x), network.check(x), network.parameters
    load = None if at_any_size and x.dtype.itemsize > 2 else (rows.shape[0], activations)
    if not backend.select_backend("mlp_forward", rows, parameters, widths, 0, load):
        return reference.output(network, x)
    last = activations[-1]  # the kernels end with a linear layer
    encoded = backend.encode(activations if last is IDENTITY else [*activations[:-1], IDENTITY])
    if torch.is_grad_enabled():
        y = Mlp.call(encoded, rows, *parameters)
    else:
        y = mlp_forward(rows, parameters, encoded.numbers)
    y = y if rows is x else y.reshape(*x.shape[:-1], widths[-1])
    return y if last is IDENTITY else last.of(y)


@backend.registered()
def mlp_forward(
    x: Tensor, parameters: Sequence[Tensor | None], activations: Sequence[float]
) -> Tensor:
    y = x.new_empty(x.shape[0], count_outputs(parameters))
    backend.launch("mlp_forward", x, parameters, activations, x, y)
    return y


@backend.registered()
def mlp_backward(
    upstream: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Returns the wanted ones among the gradients of `x` and of the parameters."""
    grads = backend.empty_gradients([x, *parameters], wanted)
    backend.launch("mlp_backward", x, parameters, activations, x, upstream, grads[0], grads[1:])
    return backend.present(grads)


class Mlp(backend.Function):
    """Saves only its inputs, since recomputing a tile's activations in cache beats storing them."""

    @staticmethod
    def forward(ctx: Any, encoded: backend.Encoded, x: Tensor, *parameters: Any) -> Tensor:
        ctx.encoded = encoded
        ctx.save_for_backward(x, *parameters)
        return mlp_forward(x, parameters, encoded.numbers)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if backend.backward_needs_reference(upstream):

            def forward(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.output(Network(parameters, ctx.encoded.activations), x)

            return None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        found = mlp_backward(upstream, inputs[0], inputs[1:], ctx.encoded.numbers, wanted)
        return None, *backend.spread(found, wanted)
