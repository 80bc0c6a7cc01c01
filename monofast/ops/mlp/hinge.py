"""The hinge on a plain MLP's input partials."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monofast.network.graph import Network
from monofast.ops import backend
from monofast.ops.index import ConstraintIndex, read_index
from monofast.ops.mlp import reference
from monofast.spec.monotone import Monotone

Margin = float | Tensor | ArrayLike

_FEW_MARGINS = 64


def monotone_hinge(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    monotone: Monotone,
    t: Margin = 1e-4,
    *,
    slopes: float | Sequence[float] = 0.0,
) -> Tensor:
    """Computes `monofast.monotone_hinge` of the MLP that has these weights.

    Args:
        x: The input, `[..., features]`.
        weights: The `[out, in]` matrix of each layer.
        biases: A vector or None for each layer, or None for all.
        monotone: The sign of each feature.
        t: The margin: a number, or one value per constraint.
        slopes: The negative slope of the hidden activations, as one number or one per hidden
            layer. 0 is ReLU, and 1 is no activation.

    Returns:
        The mean hinge of each constraint.

    Raises:
        TypeError: If a tensor is not floating-point, or the dtypes differ.
        ValueError: If the shapes or the devices do not fit each other.

    Example:
        >>> weights = [torch.randn(8, 4), torch.randn(1, 8)]
        >>> mf.ops.monotone_hinge(torch.rand(5, 4), weights, None, {0: +1, 3: -1}).shape
        torch.Size([2])
    """
    return network_hinge(Network.of_arguments(weights, biases, slopes), x, monotone, t)


def network_hinge(
    network: Network,
    x: Tensor,
    monotone: Monotone,
    t: Margin,
    feature_names: Sequence[Any] | None = None,
) -> Tensor:
    """Returns the mean hinge of each constraint, over all rows."""
    x, widths = network.penalty_rows(x)
    index, network, widths = read_index(monotone, x, widths, feature_names).narrowed(
        network, widths
    )
    t, parameters, activations = read_margin(t, index), network.parameters, network.activations
    count, load = index.n_features, (x.shape[0], activations)
    if count and backend.select_backend("hinge_forward", x, [t, *parameters], widths, count, load):
        size = 0
        if torch.is_grad_enabled():
            size = backend.tape_bytes("jacobian", x.shape[0], widths, index.n_constraints)
        return Hinge.call(
            backend.encode(activations),
            index,
            size,
            t.requires_grad,
            t,
            x,
            *parameters,
        )
    return _by_reference(network, x, index, t)


def _by_reference(network: Network, x: Tensor, index: ConstraintIndex, t: Tensor) -> Tensor:
    partials, _ = reference.jacobian(network, x, index.features_unless_all(x.shape[1]))
    return reference.mean_over_rows(reference.excess(partials, index, index.signs, t))


def read_margin(t: Margin, index: ConstraintIndex) -> Tensor:
    """Returns the argument `t` as one value per constraint."""
    signs = index.signs
    if isinstance(t, (int, float)):
        if not -math.inf < t < math.inf:
            raise ValueError(f"t must be finite, got {t}")
        # A cached tensor is quicker than a new one, but on a GPU each new `t` would cost a copy.
        if signs.is_cpu and index.n_constraints <= _FEW_MARGINS:
            return backend.constant((t,) * index.n_constraints, signs.dtype, signs.device)
        return torch.full_like(signs, t)
    if not isinstance(t, Tensor):
        t = _listed_margin(t, signs)
    elif t.ndim > 0 and t.device != signs.device:
        raise ValueError(f"x is on device {signs.device}, but t is on {t.device}")
    t = t.to(signs.device, signs.dtype)
    if t.shape != signs.shape and (t.ndim > 1 or t.numel() != 1):
        raise ValueError(
            f"t must be a number or one value for each of the {len(signs)} constraints, "
            f"got shape {[*t.shape]}"
        )
    return t.expand_as(signs).contiguous()


def _listed_margin(t: Any, like: Tensor) -> Tensor:
    if isinstance(t, (list, tuple)) and any(isinstance(value, Tensor) for value in t):
        # One by one, since `as_tensor` would detach a list of tensors.
        return torch.stack([torch.as_tensor(v, dtype=like.dtype, device=like.device) for v in t])
    try:
        values = torch.as_tensor(t, dtype=like.dtype)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"t must be a number or one number per constraint, got {t!r}") from None
    if not backend.is_traced() and not values.isfinite().all():
        raise ValueError(f"t must be finite, got {t}")
    return values


@backend.registered()
def hinge_forward(
    x: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    features: Tensor,
    constraint_of_partial: Tensor,
    signs: Tensor,
    t: Tensor,
    with_rates: bool,
    tape_bytes: int,
) -> list[Tensor]:
    """Returns the mean, the tape and, if asked, the rates. With 0 `tape_bytes` it saves nothing."""
    mean, tape = torch.empty_like(t), x.new_empty(tape_bytes, dtype=torch.uint8)
    rates = t.new_empty(2, *t.shape) if with_rates else None
    arguments = parameters, activations, x, features, constraint_of_partial, signs, t
    backend.launch("hinge_forward", x, *arguments, mean, rates, tape if tape_bytes else None)
    return [mean, tape] if rates is None else [mean, tape, rates]


@backend.registered()
def hinge_backward(
    upstream: Tensor,
    tape: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    rows: int,
    features: Tensor,
    constraint_of_partial: Tensor,
    signs: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    grads = backend.empty_gradients(parameters, wanted)
    arguments = parameters, activations, rows, features, constraint_of_partial, signs
    backend.launch("hinge_backward", tape, *arguments, tape, upstream, grads)
    return backend.present(grads)


class Hinge(backend.Function):
    """Saves one bit per hidden unit and one flag per constraint. Backward skips inactive rows."""

    @staticmethod
    def forward(
        ctx: Any,
        encoded: backend.Encoded,
        index: ConstraintIndex,
        tape_bytes: int,
        learns_t: bool,
        t: Tensor,
        x: Tensor,
        *parameters: Any,
    ) -> Tensor:
        ctx.encoded, ctx.index = encoded, index
        constraints = index.features, index.constraint_of_partial, index.signs
        mean, tape, *rates = hinge_forward(
            x, parameters, encoded.numbers, *constraints, t, learns_t, tape_bytes
        )
        ctx.save_for_backward(rates[0] if rates else None, tape, t, x, *parameters)
        return mean

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rates, tape, *inputs = ctx.saved_tensors
        index, x, parameters = ctx.index, inputs[1], inputs[2:]
        if backend.backward_needs_reference(upstream):

            def mean(t: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
                return _by_reference(Network(parameters, ctx.encoded.activations), x, index, t)

            grads = backend.reference_gradients(mean, inputs, ctx.needs_input_grad[4:], upstream)
            return None, None, None, None, *grads
        wants_t, wants_x, *wanted = ctx.needs_input_grad[4:]
        found = []
        if any(wanted):
            constraints = index.features, index.constraint_of_partial, index.signs
            found = hinge_backward(
                upstream, tape, parameters, ctx.encoded.numbers, x.shape[0], *constraints, wanted
            )
        grad_t = upstream * rates[0] if wants_t else None  # the active fraction
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, None, None, None, grad_t, grad_x, *backend.spread(found, wanted)
