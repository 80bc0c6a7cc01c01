"""A constraint's Lagrangian term for a model that the kernels cannot take."""

from collections.abc import Callable

import torch
from torch import Tensor

from monofast.fallback import scope
from monofast.fallback.batch_norm import refuse_scripted, renormalised
from monofast.fallback.hinges import Hinges, Prober, check_outputs
from monofast.fallback.layout import Layout
from monofast.fallback.levels import Ranges, whole_columns
from monofast.fallback.partials import at_every_step, of_layers
from monofast.fallback.sweeps import Model, Wanted
from monofast.fallback.traits import Traits, traits_of
from monofast.network.capture import row_wise_modules
from monofast.ops import backend
from monofast.ops.dual.arguments import LagrangianArgs
from monofast.ops.dual.lagrangian import Lagrangian, refuse_transforms, unfused_lagrangian
from monofast.ops.dual.probes import draw, read_probes
from monofast.ops.dual.probes_reference import probed_range
from monofast.ops.mlp import reference
from monofast.spec.monotone import Requirement
from monofast.spec.tensors import as_rows


def fallback_lagrangian(
    model: Model,
    args: LagrangianArgs,
    requirements: tuple[Requirement, ...],
    wanted: Wanted,
    out_features: int,
    x: Tensor,
    probes: Tensor | None,
    compiled_traits: Callable[[Tensor], Traits],
) -> Tensor:
    """Returns the term on the batch `x`, which has the shape that the model takes.

    The model has `out_features` outputs, and `args` describes only the `wanted` ones.
    """

    def kept(y: Tensor) -> Tensor:
        if wanted.outputs is not None:
            y = y.index_select(1, backend.constant(wanted.outputs, torch.int64, y.device))
        return y.to(args.multipliers.t.dtype)

    if (layers := row_wise_modules(model)) is not None:

        def evaluate(points: Tensor, signed_width: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            partials, y = of_layers(model, layers, points, wanted)
            check_outputs(y.shape[1], out_features)
            return *reference.hinge(
                partials, args.constraints, signed_width, args.multipliers.t
            ), kept(y)

        return unfused_lagrangian(args, evaluate, as_rows(x), probes)

    def probe(x: Tensor, running: list[Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        traits = compiled_traits(x) if torch.compiler.is_compiling() else traits_of(model, x)
        layout = traits.layout(x)
        batch = layout.samples(x)
        points, extent, signed_width = _draw(args, layout, batch, probes)
        called = model
        if running and torch.is_grad_enabled():
            if traits.discrete:  # Every column of a scripted model is discrete.
                refuse_scripted(model, running)
            if traits.uses_batch_norm:
                called = renormalised(model, running, lambda own: layout.call(own, batch.clone()))
        prober = Prober(
            called,
            layout,
            requirements,
            args.constraints,
            wanted,
            out_features,
            signed_width,
            args.multipliers.t,
            args.space.counter[1],
            traits.is_random,
        )
        if traits.discrete:
            ranges = _ranges(args, extent, batch.flatten(0, 1), traits)
            points = ranges.on_levels(points) if probes is None else points
            (mean, rates), y = _with_jumps(prober, points, traits.discrete, ranges)
        else:
            (mean, rates), y = prober.by_gradients(points)
        if not reference.surely_finite(batch):
            mean = mean + _nan_unless_missing_is_handled(prober, batch)
        return mean, (rates, kept(y), extent)

    refuse_transforms()
    mean, (rates, y, extent) = scope.run(model, x, probe)
    return Lagrangian.call(mean, args, (rates, y, extent))


def _draw(
    args: LagrangianArgs, layout: Layout, batch: Tensor, given: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the probes `[probes, steps, features]`, the batch's extent and the signed widths."""
    rows = batch.flatten(0, 1)
    if given is None and not layout.step_shape:
        points, extent, signed_width = draw(args, rows, args.n_probes, allow_missing=True)
        return points.unsqueeze(1), extent, signed_width
    _, extent, signed_width = draw(args, rows, 0, allow_missing=True)
    if given is not None:
        points = read_probes(given, len(args.sources), rows, layout.step_shape)
    else:
        # Each series is drawn as one long row. Series are costly, so the batch's size caps them.
        box = torch.stack(probed_range(args.space, extent)).repeat(1, layout.steps)
        long_rows = args.space._replace(
            box=box,
            pinned=torch.ones_like(box[0], dtype=torch.uint8),
            features=at_every_step(args.space.features, batch),
        )
        count = min(args.n_probes, batch.shape[0])
        points, _, _ = draw(
            args._replace(space=long_rows), batch.flatten(1), count, allow_missing=True
        )
    return points.view(-1, *batch.shape[1:]), extent, signed_width


def _ranges(args: LagrangianArgs, extent: Tensor, rows: Tensor, traits: Traits) -> Ranges:
    def mask(columns: tuple[int, ...]) -> Tensor:
        flags = tuple([column in columns for column in range(args.space.box.shape[1])])
        return backend.constant(flags, torch.bool, rows.device)

    low, high = probed_range(args.space, extent)
    whole = whole_columns(rows) & mask(traits.discrete) & (low.ceil() <= high)
    if not traits.looked_up:
        return Ranges(low, high, whole)
    seen = rows.where(rows.isfinite(), torch.inf).T.sort().values.contiguous()
    return Ranges(low, high, whole, mask(traits.looked_up), seen)


def _with_jumps(
    prober: Prober, points: Tensor, discrete: tuple[int, ...], ranges: Ranges
) -> tuple[Hinges, Tensor]:
    """Takes the hinges of discrete features from differences, and the others from gradients."""
    paired = [i for i, (_, feature, _) in enumerate(prober.requirements) if feature in discrete]
    if not paired:
        return prober.by_gradients(points)
    differences = prober.by_differences(points, paired, ranges)
    if len(paired) == len(prober.requirements):
        return differences, prober.outputs(points)
    gradients, y = prober.by_gradients(points)
    places = backend.constant(tuple(paired), torch.int64, points.device)
    merged = (a.index_copy(-1, places, b) for a, b in zip(gradients, differences, strict=True))
    return Hinges(*merged), y


def _nan_unless_missing_is_handled(prober: Prober, batch: Tensor) -> Tensor:
    """Returns zero, or NaN if the model fails on the sample that has the most missing values."""
    missing = (~batch.isfinite()).sum((1, 2))
    with torch.no_grad():
        y = prober.call(batch[missing.argmax().expand(2)])
    return torch.where(missing.any() & ~y.isfinite().all(), torch.nan, 0.0)
