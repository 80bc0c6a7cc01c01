"""The hinge on a plain MLP's input partials."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monofast.ops import backend, reference
from monofast.ops.chain import Chain, mask_words, saved_rows
from monofast.ops.table import Table, read_table
from monofast.spec import Monotone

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
    """`monofast.monotone_hinge` on raw weights; `slopes` are the hidden activations' leaks."""
    return chain_hinge(Chain.of(weights, biases, slopes), x, monotone, t)


def chain_hinge(
    chain: Chain,
    x: Tensor,
    monotone: Monotone,
    t: Margin,
    feature_names: Sequence[Any] | None = None,
) -> Tensor:
    """The mean hinge of each constraint, over all rows."""
    rows, widths = chain.penalty_rows(x)
    table, chain, widths = read_table(monotone, rows, widths, feature_names).narrowed(chain, widths)
    return hinges(chain, widths, rows, table, table.signs, read_margin(t, table), False)[0]


def read_margin(t: Margin, table: Table) -> Tensor:
    """The argument `t` as one value per constraint."""
    signs = table.signs
    if isinstance(t, (int, float)):
        if not -math.inf < t < math.inf:
            raise ValueError(f"t must be finite, got {t}")
        # Looking a value up beats filling a few, but a new one would cost a copy to a device.
        if signs.is_cpu and table.n_constraints <= _FEW_MARGINS:
            return backend.constant((t,) * table.n_constraints, signs.dtype, signs.device)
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


def hinges(
    chain: Chain,
    widths: tuple[int, ...],
    x: Tensor,
    table: Table,
    gain: Tensor,
    t: Tensor,
    detailed: bool,
) -> Sequence[Tensor]:
    """`[t − gain·partial]₊` on checked rows: one group of them, or one per row of a matrix `t`.

    Returns its mean and, if `detailed`, two things that have no gradient: the rates, as
    `reference.hinge` gives them, and the model's output.
    """
    parameters, slopes = chain
    n_features, load = table.n_features, (x.shape[0], slopes)
    if n_features and backend.pick("hinge_forward", x, [t, *parameters], widths, n_features, load):
        words = mask_words(widths) if torch.is_grad_enabled() else None
        outputs = widths[-1] if detailed or t.requires_grad else 0
        return Hinge.call((slopes, table, gain, words, outputs), t, x, *chain.arguments())
    partials, y = reference.jacobian(chain, x, table.features if n_features < widths[0] else None)
    if not detailed:
        return [reference.mean_over_rows(reference.excess(partials, table, gain, t))]
    return *reference.hinge(partials, table, gain, t), y.to(t.dtype)


@backend.registered()
def hinge_forward(
    x: Tensor,
    parameters: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    slots: Tensor,
    gain: Tensor,
    t: Tensor,
    outputs: int,
    words: int | None,
) -> list[Tensor]:
    """The tape, the mean and, if `outputs` is not 0, the rates and the output.

    `words` is the size of a row's masks, or None if no backward pass will follow.
    """
    rows = x.shape[0]
    size = 0 if words is None else saved_rows(rows) // 8 * (8 * words + gain.shape[0])
    tape, mean = x.new_empty(size, dtype=torch.int64), torch.empty_like(t)
    details = [t.new_empty(2, *t.shape), t.new_empty(rows, outputs)] if outputs else []
    backend.launch(
        "hinge_forward",
        x,
        parameters,
        slopes,
        x,
        features,
        slots,
        gain,
        t,
        words is not None,
        mean,
        tape,
        *(details or (None, None)),
    )
    return [tape, mean, *details]


@backend.registered()
def hinge_backward(
    upstream: Tensor,
    parameters: Sequence[Tensor | None],
    slopes: Sequence[float],
    rows: int,
    features: Tensor,
    slots: Tensor,
    gain: Tensor,
    tape: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    grads = backend.empty_gradients(parameters, wanted)
    backend.launch(
        "hinge_backward",
        upstream,
        parameters,
        slopes,
        rows,
        features,
        slots,
        gain,
        tape,
        upstream,
        grads,
    )
    return backend.present(grads)


class Hinge(backend.Function):
    """Saves one bit per hidden unit and one flag per constraint; backward skips inactive rows."""

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[Sequence[float], Table, Tensor, int | None, int],
        t: Tensor,
        x: Tensor,
        *parameters: Any,
    ) -> tuple[Tensor, ...]:
        ctx.options = slopes, table, gain, words, outputs = options
        tape, mean, *details = hinge_forward(
            x, parameters, slopes, table.features, table.slots, gain, t, outputs, words
        )
        ctx.save_for_backward(details[0] if details else None, tape, t, x, *parameters)
        if details:
            ctx.mark_non_differentiable(*details)
        return mean, *details

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        rates, tape, t, x, *parameters = ctx.saved_tensors
        wants_t, wants_x, *wanted = ctx.needs_input_grad[1:]
        slopes, table, gain = ctx.options[:3]
        if backend.backward_needs_reference(upstream):

            def mean(t: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
                partials, _ = reference.jacobian(Chain(parameters, slopes), x, table.features)
                return reference.hinge(partials, table, gain, t)[0]

            inputs = [t, x, *parameters]
            return None, *backend.reference_gradients(
                mean, inputs, ctx.needs_input_grad[1:], upstream
            )
        found = []
        if any(wanted):
            found = hinge_backward(
                upstream,
                parameters,
                slopes,
                x.shape[0],
                table.features,
                table.slots,
                gain,
                tape,
                wanted,
            )
        grad_t = upstream * rates[0] if wants_t else None
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, grad_t, grad_x, *backend.spread(found, wanted)
