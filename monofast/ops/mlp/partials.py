"""The input partials of a plain MLP."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.network.graph import Network, count_outputs
from monofast.ops import backend
from monofast.ops.mlp import reference
from monofast.spec.monotone import select_features
from monofast.spec.tensors import check_floating


def input_partials(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    features: Sequence[int] | None = None,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """Computes `monofast.input_partials` of the MLP that has these weights.

    Args:
        x: The input, `[..., features]`.
        weights: The `[out, in]` matrix of each layer.
        biases: A vector or None for each layer, or None for all.
        features: The columns to differentiate in. The default is all of them.
        slopes: The negative slope of the hidden activations, as one number or one per hidden
            layer. 0 is ReLU, and 1 is no activation.

    Returns:
        The partials, `[..., outputs, features]`.

    Raises:
        TypeError: If a tensor is not floating-point, or the dtypes differ.
        ValueError: If the shapes or the devices do not fit each other.

    Example:
        >>> weights = [torch.randn(8, 4), torch.randn(1, 8)]
        >>> mf.ops.input_partials(torch.rand(5, 4), weights, features=[2]).shape
        torch.Size([5, 1, 1])
    """
    check_floating(x, "x")
    network = Network.of_arguments(weights, biases, slopes)
    return network_partials(network, x, select_features(features, x.shape[-1]))


def network_partials(network: Network, x: Tensor, features: Sequence[int]) -> Tensor:
    """Returns the partials `[..., outputs, features]` in these columns of `x`."""
    rows, widths = network.penalty_rows(x)
    if backend.is_traced():
        columns, repeats, is_all = _columns(features, widths[0], x.device)
    else:  # going through a long list takes longer than a small kernel does
        features = features if type(features) is range else tuple(features)
        columns, repeats, is_all = _remembered_columns(features, widths[0], x.device)
    parameters, activations = network.parameters, network.activations
    count, load = columns.shape[0], (rows.shape[0], activations)
    if count and backend.select_backend("partials_forward", rows, parameters, widths, count, load):
        size = backend.tape_bytes("jacobian", load[0], widths, 0) if torch.is_grad_enabled() else 0
        partials = Partials.call(backend.encode(activations), columns, size, rows, *parameters)
    else:
        partials = reference.jacobian(network, rows, None if is_all else columns)[0].to(rows.dtype)
    if repeats is not None:
        partials = partials.index_select(2, repeats)
    return partials if x.ndim == 2 else partials.reshape(*x.shape[:-1], *partials.shape[1:])


def _columns(
    features: Sequence[int], inputs: int, device: torch.device
) -> tuple[Tensor, Tensor | None, bool]:
    """Returns the distinct columns, where each feature lies in them, and whether they are all.

    The second is None unless a feature is listed twice.
    """
    places = {feature: i for i, feature in enumerate(dict.fromkeys(features))}
    distinct, repeats = tuple(places), None
    if len(distinct) < len(features):
        repeats = backend.constant(tuple([places[f] for f in features]), torch.int64, device)
    is_all = len(distinct) == inputs and distinct == tuple(range(inputs))
    return backend.constant(distinct, torch.int32, device), repeats, is_all


_remembered_columns = functools.lru_cache(maxsize=256)(_columns)


@backend.registered()
def partials_forward(
    x: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    features: Tensor,
    tape_bytes: int,
) -> tuple[Tensor, Tensor]:
    """Returns the partials and the tape. With 0 `tape_bytes` it saves nothing."""
    partials = x.new_empty((x.shape[0], count_outputs(parameters), features.shape[0]))
    tape = x.new_empty(tape_bytes, dtype=torch.uint8)
    saved = tape if tape_bytes else None
    backend.launch("partials_forward", x, parameters, activations, x, features, partials, saved)
    return partials, tape


@backend.registered()
def partials_backward(
    upstream: Tensor,
    tape: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    features: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    grads = backend.empty_gradients(parameters, wanted)
    arguments = parameters, activations, features, tape, upstream, grads
    backend.launch("partials_backward", tape, *arguments)
    return backend.present(grads)


class Partials(backend.Function):
    """Saves one bit per hidden unit. The gradients of `x` and of the biases are zero."""

    @staticmethod
    def forward(
        ctx: Any,
        encoded: backend.Encoded,
        features: Tensor,
        tape_bytes: int,
        x: Tensor,
        *parameters: Any,
    ) -> Tensor:
        ctx.encoded, ctx.features = encoded, features
        partials, tape = partials_forward(x, parameters, encoded.numbers, features, tape_bytes)
        ctx.save_for_backward(tape, x, *parameters)
        return partials

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, x, *parameters = ctx.saved_tensors
        wants_x, *wanted = ctx.needs_input_grad[3:]
        if backend.backward_needs_reference(upstream):

            def partials(x: Tensor, *parameters: Tensor) -> Tensor:
                network = Network(parameters, ctx.encoded.activations)
                return reference.jacobian(network, x, ctx.features)[0]

            grads = backend.reference_gradients(
                partials, [x, *parameters], [wants_x, *wanted], upstream
            )
            return None, None, None, *grads
        found = []
        if any(wanted):
            found = partials_backward(
                upstream, tape, parameters, ctx.encoded.numbers, ctx.features, wanted
            )
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, None, None, grad_x, *backend.spread(found, wanted)
