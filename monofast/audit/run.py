"""The audit from start to finish: rates, search, confirmation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.audit.noise import Noise, agree, product_eps
from monofast.audit.rates import choose_step, scan, step_ends, steps_for_rows, upper_bound
from monofast.audit.report import CONFIDENCE, AuditReport, Counterexample, Curves
from monofast.audit.response import Response, float64_response, response_of
from monofast.audit.rows import Box, Rows, read_box
from monofast.audit.search import Pairs, Search
from monofast.bounds import Bounds
from monofast.fallback.eval_mode import eval_mode
from monofast.spec import Constraint, Monotone, parse_monotone

PILOT_POINTS = 512
CURVES, CURVE_POINTS = 16, 97


def audit(
    model: Callable[[Any], Any],
    monotone: Monotone,
    x: Any,
    *,
    feature_names: Sequence[Any] | None = None,
    bounds: Bounds | None = None,
    samples: int = 16384,
    step: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> AuditReport:
    """Measures how often `model` breaks `monotone`, and searches for the worst case.

    Args:
        model: A module, evaluated as deployed and left unchanged, or any callable that maps
            `[rows, features]` to `[rows]` or `[rows, outputs]`. It need not be differentiable.
        monotone: A sign per feature, a dict from feature to sign, or a matrix of signs.
        x: Rows, as a tensor, array or DataFrame.
        feature_names: Names for `monotone`, `bounds` and the report; by default, `x`'s columns.
        bounds: The box, as `(low, high)` or a dict from feature to `(low, high)`; by default,
            the range of `x`.
        samples: The number of box points. The search grows with it, to about six times as many
            evaluations per constraint.
        step: The step behind the rates, as a share of each feature's range; by default, one that
            suits the model's precision.
        batch_size: The most rows in one call of the model.
        seed: Seeds the audit's own random numbers.
    """
    if not callable(model):
        hint = "; pass its predict method" if hasattr(model, "predict") else ""
        raise TypeError(f"model must be callable, got {type(model).__name__}{hint}")
    rows = Rows(x, feature_names)
    if batch_size is None:
        batch_size = max(64, min(8192, 2**20 // rows.features))
    for name, value, least in (("samples", samples, 1), ("batch_size", batch_size, 2)):
        if not hasattr(value, "__index__") or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    if step is not None and not 0 < step <= 1:
        raise ValueError(f"step is a share of the range, above 0 and at most 1; got {step!r}")
    box = read_box(rows, bounds, batch_size)
    generator = torch.Generator().manual_seed(seed)

    with torch.no_grad(), eval_mode(model):
        trial = rows.sample(min(batch_size, 7), generator)
        native = response_of(model, rows, trial, batch_size)
        constraints = parse_monotone(monotone, rows.features, native(trial).shape[1], rows.names)
        features = sorted({constraint.feature for constraint in constraints})
        box, notes = _usable_box(box, native, features, rows)

        def draw(count: int) -> Tensor:
            """Given rows, then as many box points."""
            halves = [rows.sample(count // 2, generator), box.sample(count // 2, generator)]
            return native.representable(torch.cat(halves))

        pilot = draw(PILOT_POINTS)
        pilot_rows = pilot[: PILOT_POINTS // 2]
        noise = _least_noise(model, native, box, pilot, generator)
        if noise.eps > torch.finfo(torch.float32).eps:
            notes.append(
                f"The outputs have half precision, so a drop below about {3 * noise.eps:.1%} of "
                "them passes as rounding."
            )
        steps = {
            feature: choose_step(noise, feature, pilot, pilot_rows[:, feature])
            if step is None
            else step * box.width[feature].item()
            for feature in features
        }
        box_steps = {feature: [own] for feature, own in steps.items()}
        row_steps = box_steps
        if step is None:
            row_steps = {f: steps_for_rows(noise, f, pilot_rows[:, f], steps[f]) for f in features}
        sizes = (min(batch_size, samples - done) for done in range(0, samples, batch_size))
        box_points = (box.sample(n, generator) for n in sizes)
        on_box = scan(box_points, constraints, box_steps, native, noise)
        on_data = scan(rows.chunks(batch_size), constraints, row_steps, native, noise)

        counterexamples, curves = [], []
        for index, constraint in enumerate(constraints):
            suspects = torch.cat([on_data.suspects[index], on_box.suspects[index]])
            ends = step_ends(noise, constraint.feature, suspects, steps[constraint.feature])
            starts = draw(max(16, samples // 32)).clamp(*box)
            pairs = Search(constraint, native, noise, generator).run(starts, suspects, ends)
            example = _confirm(pairs, constraint, native)
            counterexamples += [] if example is None else [example]
            curves.append(_trace(pilot_rows[:CURVES], constraint, example, noise))

    def per_constraint(values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float64, device="cpu")

    non_finite = noise.response.non_finite if native.non_finite is None else native.non_finite
    return AuditReport(
        constraints=constraints,
        feature_names=rows.names,
        rows=rows.count,
        samples=samples,
        data_rate=per_constraint(on_data.violations) / rows.count,
        box_rate=per_constraint(on_box.violations) / samples,
        data_bound=per_constraint(
            upper_bound(count, rows.count, CONFIDENCE) for count in on_data.violations
        ),
        box_bound=per_constraint(
            upper_bound(count, samples, CONFIDENCE) for count in on_box.violations
        ),
        step=per_constraint(steps[constraint.feature] for constraint in constraints),
        box=(box.low, box.high),
        counterexamples=counterexamples,
        non_finite=None if non_finite is None else non_finite.to(native.dtype),
        notes=notes,
        curves=curves,
    )


def _usable_box(
    box: Box, native: Response, features: list[int], rows: Rows
) -> tuple[Box, list[str]]:
    """`box` in the model's dtype, with room to move in every constrained feature."""
    low, high = (native.representable(end).clone() for end in box)
    for feature in (~(high - low).isfinite()).nonzero().flatten().tolist():
        raise ValueError(f"the range of feature {rows.name(feature)!r} overflows {native.dtype}")
    notes = []
    for feature in features:
        if low[feature] == high[feature]:
            high[feature] += low[feature].abs().clamp(min=1)
            notes.append(
                f"Feature {rows.name(feature)!r} has one value, so it was audited from "
                f"{low[feature]:.4g} to {high[feature]:.4g}; bounds= sets its range."
            )
    return Box(low, native.representable(high)), notes


def _least_noise(
    model: Any, native: Response, box: Box, pilot: Tensor, generator: torch.Generator
) -> Noise:
    """The noise of the model, or of its float64 copy where that computes the same function."""
    noise = Noise(native, box, pilot, generator)
    outputs = native(pilot)
    again = torch.cat([native(half) for half in pilot.chunk(2)])
    eps = max(noise.eps, product_eps(native.dtype))
    if not agree(outputs, again, max(eps, torch.finfo(torch.float32).eps)):
        raise ValueError(
            "model returned different outputs for the same rows; it must be deterministic and "
            "treat each row alone (is dropout or batch norm in training mode?)"
        )
    twin = float64_response(model, native, pilot[:8])
    if twin is None or not agree(outputs, twin(pilot), eps):
        return noise
    return Noise(twin, box, pilot, generator)


def _confirm(pairs: Pairs, constraint: Constraint, native: Response) -> Counterexample | None:
    """The worst of `pairs` that the model itself puts in the wrong order, called on it alone."""
    output, feature, sign = constraint
    if not len(pairs.drop):
        return None
    values = sign * native.along(pairs.points, feature, pairs.ends)[:, :, output]
    for index in (values[:, 0] > values[:, 1]).nonzero().flatten().tolist():
        inputs = pairs.points[index].repeat(2, 1)
        inputs[:, feature] = pairs.ends[index]
        y_low, y_high = native(inputs)[:, output].tolist()
        if sign * (y_low - y_high) > 0:
            x_low, x_high = inputs.to(native.dtype)
            return Counterexample(output, feature, sign, x_low, x_high, y_low, y_high)
    return None


def _trace(
    points: Tensor, constraint: Constraint, example: Counterexample | None, noise: Noise
) -> Curves:
    """What `plot` draws, so that the report need not hold on to the model."""
    output, feature, sign = constraint
    low, high = (end[feature].item() for end in noise.box)
    positions = torch.linspace(low, high, CURVE_POINTS, dtype=torch.float64, device="cpu")
    if example is not None:
        pair = torch.stack([example.x_low, example.x_high]).double()
        points = torch.cat([points, pair[:1]])
        positions = torch.cat([positions, pair[:, feature]]).unique()
    values = noise.response.along(points, feature, positions.expand(len(points), -1))[:, :, output]
    share = positions.diff() / (high - low)
    wrong = -sign * values.diff() > noise.tolerance(output, values[:, :-1], values[:, 1:], share)
    return Curves(positions, values, wrong & (example is not None))
