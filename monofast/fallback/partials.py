"""The input partials of any module or callable, by autograd."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monofast.fallback import scope
from monofast.fallback.layout import Layout
from monofast.fallback.sweeps import Model, Wanted, sweep
from monofast.fallback.traits import Traits, traits_of
from monofast.network.capture import row_wise_modules, unwrap
from monofast.ops.index import ConstraintIndex
from monofast.ops.mlp import reference
from monofast.spec.tensors import as_rows


class Jacobian(NamedTuple):
    """The partials of a deployed model. They are NaN in a sample whose output is not finite."""

    partials: Tensor
    """`[rows, outputs * features]`, or `[samples, positions, outputs, steps, features]`
    for a model of series."""
    outputs: int
    """The number of the model's outputs, including those that are not wanted."""
    traits: Traits


def jacobian(model: Model, x: Tensor, wanted: Wanted, out_features: int | None = None) -> Jacobian:
    """Returns the `wanted` partials of `model` at `x`."""
    if not callable(model):
        raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
    model = unwrap(model)
    if (layers := row_wise_modules(model)) is not None:
        partials, y = of_layers(model, layers, as_rows(x), wanted)
        return Jacobian(partials, y.shape[1], Traits())
    if x.ndim > 2 and torch.compiler.is_compiling():  # An inspection needs real values.
        return torch.compiler.disable(jacobian)(model, x, wanted, out_features)

    def probe(x: Tensor, _: list[Tensor]) -> tuple[Tensor, tuple[int, Traits]]:
        traits = traits_of(model, x)
        if traits.axes:
            partials, outputs = _of_series(model, traits.layout(x), x, wanted, out_features)
            return partials, (outputs, traits)
        partials, y = sweep([model], as_rows(x), wanted)
        return partials, (y.shape[1], traits)

    partials, (outputs, traits) = scope.run(model, x, probe)
    return Jacobian(partials, outputs, traits)


def of_layers(
    model: Model, layers: list[Model], x: Tensor, wanted: Wanted
) -> tuple[Tensor, Tensor]:
    """Runs `sweep` on a model's `row_wise_modules`, none of which handles a missing value."""
    layers = [_hardsigmoid if type(layer) is nn.Hardsigmoid else layer for layer in layers]
    try:
        return sweep(layers, x, wanted, finite_input=True)
    except RuntimeError:
        scope.explain_failure(model, x)
        raise


def _hardsigmoid(x: Tensor) -> Tensor:
    """Torch's own `hardsigmoid` has no second derivative."""
    return F.relu6(x + 3) / 6


def by_step(partials: Tensor, layout: Layout) -> Tensor:
    """Returns the partials of series as `[..., outputs, features]`, with the input's leading shape.

    If the model has an output at each step, each step gets the partials of its own output.
    Otherwise every position counts as a separate output.
    """
    if partials.shape[1] == layout.steps:
        partials = partials.diagonal(dim1=1, dim2=3).movedim(-1, 1)
    else:
        partials = partials.flatten(1, 2).transpose(1, 2)
    return partials.unflatten(1, layout.step_shape).movedim(0, layout.axis)


def worst_excess(partials: Tensor, index: ConstraintIndex, t: Tensor) -> Tensor:
    """Returns `reference.excess` for each step of each series, at the position where it is largest.

    A position that the step does not affect, such as an earlier one, is left out, unless the step
    affects no position at all.
    """
    partials = partials.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(2)
    values = reference.excess(partials.flatten(0, 1), index, index.signs, t)
    unreached = partials.index_select(2, index.positions) == 0
    ignored = unreached & ~unreached.all(1, keepdim=True)
    return values.view(ignored.shape).masked_fill(ignored, 0).amax(1)


def at_every_step(features: Tensor, samples: Tensor) -> Tensor:
    """Returns the indices of `features` in `samples.flatten(1)`, step by step."""
    starts = torch.arange(samples.shape[1], device=features.device) * samples.shape[2]
    return (starts[:, None] + features).flatten().to(features.dtype)


def _of_series(
    model: Model, layout: Layout, x: Tensor, wanted: Wanted, out_features: int | None
) -> tuple[Tensor, int]:
    samples = layout.samples(x)
    sizes: list[int] = []

    def flat_model(flat: Tensor) -> Tensor:
        y = layout.call(model, flat.view(samples.shape), out_features)
        sizes.extend(y.shape)
        return y.flatten(1)

    every = Wanted(at_every_step(wanted.features, samples))
    partials, _ = sweep([flat_model], samples.flatten(1), every)
    partials = partials.view(*sizes, layout.steps, len(wanted.features))
    kept = [k for k in wanted.outputs or range(sizes[2]) if k < sizes[2]]
    return partials[:, :, kept], sizes[2]
