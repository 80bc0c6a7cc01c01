"""The input partials of a plain MLP."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.ops import backend, reference
from monofast.ops.chain import Chain, check_floating, mask_words, saved_rows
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
    rows, widths = chain.penalty_rows(x)
    if backend.is_traced():
        index, repeats, is_all = _columns(features, widths[0], x.device)
    else:  # a long list takes longer to go through than a small kernel runs
        features = features if type(features) is range else tuple(features)
        index, repeats, is_all = _remembered_columns(features, widths[0], x.device)
    count, load = index.shape[0], (rows.shape[0], chain.slopes)
    if count and backend.pick("partials_forward", rows, chain.parameters, widths, count, load):
        words = mask_words(widths) if torch.is_grad_enabled() else 0
        partials = Partials.call(chain.slopes, index, words, rows, *chain.arguments())
    else:
        partials = reference.jacobian(chain, rows, None if is_all else index)[0].to(rows.dtype)
    if repeats is not None:
        partials = partials.index_select(2, repeats)
    return partials if x.ndim == 2 else partials.reshape(*x.shape[:-1], *partials.shape[1:])


def _columns(
    features: Sequence[int], inputs: int, device: torch.device
) -> tuple[Tensor, Tensor | None, bool]:
    """The distinct columns; each feature's place in them, if any repeats; whether they are all."""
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
    slopes: Sequence[float],
    features: Tensor,
    words: int,
) -> tuple[Tensor, Tensor]:
    rows, outputs = x.shape[0], Chain(parameters, slopes).weights[-1].shape[0]
    partials = x.new_empty((rows, outputs, features.shape[0]))
    masks = x.new_empty(saved_rows(rows) * words, dtype=torch.int64)
    backend.launch("partials_forward", x, parameters, slopes, x, features, partials, masks)
    return partials, masks


@backend.registered()
def partials_backward(
    upstream: Tensor,
    parameters: Sequence[Tensor | None],
    slopes: Sequence[float],
    features: Tensor,
    masks: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    grads = backend.empty_gradients(parameters, wanted)
    backend.launch(
        "partials_backward", upstream, parameters, slopes, features, masks, upstream, grads
    )
    return backend.present(grads)


class Partials(backend.Function):
    """Saves one bit per hidden unit. The gradients of `x` and of the biases are zero."""

    @staticmethod
    def forward(
        ctx: Any, slopes: Sequence[float], features: Tensor, words: int, x: Tensor, *parameters: Any
    ) -> Tensor:
        partials, masks = partials_forward(x, parameters, slopes, features, words)
        ctx.slopes, ctx.features = slopes, features
        ctx.save_for_backward(masks, x, *parameters)
        return partials

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        masks, x, *parameters = ctx.saved_tensors
        wants_x, *wanted = ctx.needs_input_grad[3:]
        if backend.backward_needs_reference(upstream):

            def partials(x: Tensor, *parameters: Tensor) -> Tensor:
                return reference.jacobian(Chain(parameters, ctx.slopes), x, ctx.features)[0]

            grads = backend.reference_gradients(
                partials, [x, *parameters], [wants_x, *wanted], upstream
            )
            return None, None, None, *grads
        found = []
        if any(wanted):
            found = partials_backward(upstream, parameters, ctx.slopes, ctx.features, masks, wanted)
        grad_x = torch.zeros_like(x) if wants_x else None
        return None, None, None, grad_x, *backend.spread(found, wanted)
