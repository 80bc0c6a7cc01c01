"""Runs an audit: measures the rates, searches for counterexamples, and confirms them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monofast.auditing.counterexamples import as_input, confirm, counterexample, trace
from monofast.auditing.data import Rows
from monofast.auditing.feature_names import fitted_names
from monofast.auditing.input_formats import find_feed
from monofast.auditing.input_space import Space
from monofast.auditing.layout import choose_layout
from monofast.auditing.measurements import Measurements
from monofast.auditing.model_adapter import ModelAdapter
from monofast.auditing.precision import SINGLE
from monofast.auditing.ranges import choose_space
from monofast.auditing.rates import upper_bound
from monofast.auditing.report import CONFIDENCE, AuditReport
from monofast.auditing.targets import read_targets
from monofast.fallback.eval_mode import eval_mode
from monofast.spec import checks
from monofast.spec.box import Bounds
from monofast.spec.monotone import Monotone, select_features

CURVES, BRIEF_CURVES = 16, 4


class _Settings(NamedTuple):
    """The arguments of `audit` that are the same for every reading of `x`."""

    bounds: Bounds | None
    samples: int | None
    step: float | None
    batch_size: int | None
    seed: int


def audit(
    model: Callable[[Any], Any],
    monotone: Monotone,
    x: Any,
    *,
    feature_names: Sequence[Any] | None = None,
    bounds: Bounds | None = None,
    continuous: Sequence[Any] | None = None,
    sequence: bool | None = None,
    samples: int | None = None,
    step: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> AuditReport:
    """Measures how often `model` violates `monotone`, and searches for the worst case.

    The audit only calls the model, so the model need not be differentiable. It steps each
    constrained feature at the given rows and at random points of a box, and counts the steps that
    move the output the wrong way. A flat region is no violation, and nor is rounding noise.

    Args:
        model: A module or any other callable that maps `[rows, features]` to `[rows]` or
            `[rows, outputs]`, deterministically and each row on its own. It may instead read
            series, `[batch, time, features]`. A module runs in eval mode on tensors of its own
            dtype and device, and is left unchanged. Another callable gets the same kind of table
            as `x`, or else an array or a tensor.
        monotone: One sign per feature, a dict from feature to sign, or a matrix of signs
            `[outputs, features]`.
        x: The rows, as a tensor, an array, or a pandas, polars or pyarrow frame. It may have blanks
            (missing values) but no infinities, and a frame may have columns of any dtype.
        feature_names: The names that `monotone`, `bounds` and the report use. The default is the
            columns of `x`, or those that the model was fitted on.
        bounds: The box, as `(low, high)` with a number or one value per feature at each end, or as
            a dict from feature to `(low, high)`. The ends for an ordered category are two of its
            labels. The default is the range of `x`.
        continuous: The float features that can take fractions although `x` has only whole numbers
            in them. Other such features move between whole numbers.
        sequence: Whether the model reads a 3-D `x` as series, and not row by row. By default, the
            audit calls the model both ways to find out.
        samples: The number of box points. The search makes about six times as many evaluations per
            constraint, so lower it for a slow model. The default is 16384, or fewer for series and
            for more than 16 constrained features.
        step: The step that the rates are measured with, as a fraction of each feature's range, and
            at least one level. The default suits the feature and the model's precision.
        batch_size: The most rows in one call of the model. The default is at most 8192.
        seed: The seed of the audit's own random numbers. The global generator is not used.

    Returns:
        An `AuditReport` with the violation rates and counterexamples. Its truth value is its `ok`.

    Raises:
        ValueError: If a constrained feature cannot be tested, because it has no order or is always
            blank; if the names in `x`, `feature_names` and the model disagree; if the model is
            random, mixes rows, or reads series in another layout than `[batch, time, features]`;
            or if a pass would depend on `sequence`, and that is not given.
        TypeError: If the model cannot take the columns of `x`, or does not return real numbers.
        Exception: Whatever the model itself raises.

    Example:
        >>> def score(x):
        ...     return x[:, 0] - (x[:, 1] - 0.5) ** 2
        >>> x = torch.cartesian_prod(*[torch.linspace(0, 1, 10)] * 2)
        >>> report = mf.audit(score, [+1, +1], x, samples=256)
        >>> report.ok, report.data_rate.tolist()
        (False, [0.0, 0.5])
    """
    if not callable(model):
        hint = "; pass its predict method" if hasattr(model, "predict") else ""
        raise TypeError(f"model must be callable, got {type(model).__name__}{hint}")
    rows = Rows(x, feature_names, fitted_names(model))
    settings = _Settings(
        bounds,
        None if samples is None else checks.integer(samples, "samples", 1),
        step,
        None if batch_size is None else checks.integer(batch_size, "batch_size", 2),
        seed,
    )
    if step is not None and not 0 < step <= 1:
        raise ValueError(
            f"step is a fraction of the range, so it must be above 0 and at most 1; got {step!r}"
        )
    listed = [] if continuous is None else select_features(continuous, rows.features, rows.names)

    with torch.no_grad(), eval_mode(model):
        layout = choose_layout(model, rows, sequence, settings.batch_size or _batch_size(rows))
        run = functools.partial(_run, model, monotone, settings)
        report, unsure = run(layout.rows, listed, layout.notes)
        # A pass must not rest on a guess about x, so each other reading of x is audited too.
        if report.ok and unsure:
            note = (
                f"x has too few values to show whether the features {[*map(rows.name, unsure)]} "
                "take only whole numbers, so they also took fractions. If they do, give them an "
                "integer dtype."
            )
            notes = [*layout.notes, note]
            other = _if_violated(lambda: run(layout.rows, [*listed, *unsure], notes)[0])
            if other is not None:
                return other
        if report.ok and layout.may_be_series:
            series = _if_violated(lambda: run(rows.as_series(), listed, [])[0])
            if series is not None:
                raise ValueError(
                    "model accepts x both as single rows and as series, and it violates monotone "
                    "only as series; pass sequence=True if it reads [batch, time, features], or "
                    "sequence=False if it reads single rows"
                )
        return report


def _run(
    model: Any,
    monotone: Monotone,
    settings: _Settings,
    rows: Rows,
    continuous: Sequence[int],
    notes: list[str],
) -> tuple[AuditReport, list[int]]:
    """Audits one reading of `x`. Also returns the features whose levels were only a guess."""
    generator = torch.Generator().manual_seed(settings.seed)
    size, series = settings.batch_size or _batch_size(rows), len(rows.row_shape) > 1
    trial = rows.sample(min(size, 7), generator)
    feed = find_feed(model, rows, trial)
    probe = ModelAdapter(feed, size, series)
    probe(trial)
    targets = read_targets(monotone, rows, probe.output_shape)
    features = sorted({target.constraint.feature for target in targets})
    space, more, unsure = choose_space(
        rows, features, settings.bounds, continuous, feed.dtypes, size
    )
    native = ModelAdapter(feed, size, series, space)
    native.constrained = [column for target in targets for column in target.columns.tolist()]
    measurements = Measurements(model, native, rows, space, targets, settings.samples, generator)
    return _report(measurements, settings.step, notes + more), unsure


def _if_violated(run: Callable[[], AuditReport]) -> AuditReport | None:
    """Returns the report on another reading of `x` if it has a counterexample, and else None."""
    try:
        report = run()
    except Exception:  # the model or `monotone` rejects this reading, which rules it out
        return None
    return report if report.counterexamples else None


def _batch_size(rows: Rows) -> int:
    """Returns a batch size that limits the memory of the inputs and of a series model's states."""
    return max(64, min(8192, 65536 // rows.steps, 2**20 // (rows.steps * rows.features)))


def _report(measurements: Measurements, step: float | None, notes: list[str]) -> AuditReport:
    """Takes the measurements, and collects them in a report."""
    rows, space, targets, native, noise = (
        measurements.rows,
        measurements.space,
        measurements.targets,
        measurements.native,
        measurements.noise,
    )
    steps = measurements.steps(step)
    tallies = measurements.rates(targets, steps)
    found = measurements.search(tallies)
    if step is None and (better := measurements.steps_over_jumps(found, steps)):
        steps |= better
        again = [i for i, target in enumerate(targets) if target.constraint.feature in better]
        for index, both in zip(
            again, measurements.rates([targets[i] for i in again], steps), strict=True
        ):
            tallies[index] = both

    examples, curves = [], []
    through = measurements.pilot_rows[: BRIEF_CURVES if measurements.brief else CURVES]
    for target, pairs in zip(targets, found, strict=True):
        worst = confirm(pairs, target.constraint.sign, native)
        if worst is not None:
            examples.append(counterexample(target, *worst, rows, space, native.feed.dtype))
        curves.append(trace(through, target, None if worst is None else worst[0], rows, noise))

    on_rows, on_box = ([both[side] for both in tallies] for side in (0, 1))
    tested = {t.constraint.feature: tally.tested for t, tally in zip(targets, on_rows, strict=True)}
    notes += [
        f"Feature {rows.name(feature)!r} is blank in {rows.count - count:,} rows, which its rate "
        "leaves out."
        for feature, count in tested.items()
        if count < rows.count
    ]
    if noise.eps > SINGLE:
        notes.append(
            f"The outputs have half precision, so a drop below about {3 * noise.eps:.1%} of them "
            "passes as rounding."
        )
    failed = noise.adapter.non_finite if native.non_finite is None else native.non_finite
    low, high = space.decode(torch.stack([space.low, space.high]))[:, : rows.features]
    return AuditReport(
        constraints=tuple(target.constraint for target in targets),
        feature_names=rows.names,
        rows=rows.count,
        samples=measurements.samples,
        data_rate=_floats(t.violations / t.tested for t in on_rows),
        box_rate=_floats(t.violations / t.tested for t in on_box),
        data_bound=_floats(upper_bound(t.violations, t.tested, CONFIDENCE) for t in on_rows),
        box_bound=_floats(upper_bound(t.violations, t.tested, CONFIDENCE) for t in on_box),
        step=_floats(
            _in_units(steps[t.constraint.feature].on_box[0], t.constraint.feature, space)
            for t in targets
        ),
        box=(low, high),
        counterexamples=examples,
        non_finite=None if failed is None else as_input(failed, rows, space, native.feed.dtype),
        notes=notes,
        curves=curves,
        tested=_floats(t.tested for t in on_rows).long(),
    )


def _floats(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float64, device="cpu")


def _in_units(step: float, feature: int, space: Space) -> float:
    """Converts a step to the feature's units, using the smallest gap between uneven levels."""
    return step * space.tables[feature].diff().min().item() if feature in space.tables else step
