"""Confirms the search's findings on the original model, in the user's own columns and units."""

from typing import Any

import torch
from torch import Tensor

from monofast.auditing.data import Rows
from monofast.auditing.input_space import Space
from monofast.auditing.model_adapter import ModelAdapter, moved
from monofast.auditing.noise import Noise, Pairs, of_output
from monofast.auditing.report import Counterexample, Curves
from monofast.auditing.targets import Target

CURVE_POINTS = 97
FIRST_PAIRS = 16


def confirm(pairs: Pairs, sign: int, native: ModelAdapter) -> tuple[Pairs, list[float]] | None:
    """Returns the worst of `pairs` that still violates in a batch of its own, and its outputs."""
    # One of the first few pairs is nearly always confirmed. The rest are for a jump that lies at
    # a slightly different place in the model's own dtype than in the float64 copy.
    for part in torch.arange(len(pairs.drop), device="cpu").tensor_split([FIRST_PAIRS]):
        if not len(part):
            break
        some = pairs.take(part)
        values = sign * of_output(native.along(some.points, some.column, some.ends), some.output)
        for index in (values[:, 0] > values[:, 1]).nonzero():
            pair = some.take(index)
            low, high = native.along(pair.points, pair.column, pair.ends)[0, :, int(pair.output)]
            if sign * (low - high) > 0:
                return pair, [low.item(), high.item()]
    return None


def as_input(point: Tensor, rows: Rows, space: Space, dtype: torch.dtype) -> Any:
    """Returns `point` as a tensor, or as a one-row frame if `x` has non-numeric columns."""
    values = space.decode(point[None])
    if rows.frame is not None and not rows.numeric:
        return rows.frame.build(values.numpy().copy())
    return values.to(dtype, copy=True).view(rows.row_shape)


def counterexample(
    target: Target, pair: Pairs, outputs: list[float], rows: Rows, space: Space, dtype: torch.dtype
) -> Counterexample:
    output, feature, sign = target.constraint
    points = moved(pair.points, pair.column, pair.ends)
    x_low, x_high = (as_input(point, rows, space, dtype) for point in points)
    values = space.decode(points)
    ends = values[:, int(pair.column)].tolist()
    if not rows.columns[feature].numeric:
        ends = [rows.columns[feature].labels[int(end)] for end in ends]
    elif space.has_levels(feature):
        ends = [int(end) for end in ends]
    both = torch.stack([x_low, x_high]) if rows.frame is None else rows.frame.build(values.numpy())
    series = len(rows.row_shape) > 1
    return Counterexample(
        output,
        feature,
        sign,
        x_low,
        x_high,
        y_low=outputs[0],
        y_high=outputs[1],
        pair=both if rows.is_tensor or rows.frame is not None else _as_array(both),
        values=(ends[0], ends[1]),
        time=int(pair.column) // rows.features if series else None,
        output_time=target.outputs.tolist().index(int(pair.output))
        if len(target.outputs) > 1
        else None,
    )


def _as_array(values: Tensor) -> Any:
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy()


def trace(points: Tensor, target: Target, pair: Pairs | None, rows: Rows, noise: Noise) -> Curves:
    """Evaluates the curves that `plot` draws, so that the report need not keep the model."""
    _, feature, sign = target.constraint
    space, column, output = noise.space, int(target.columns[-1]), int(target.outputs[-1])
    low, high = space.low[feature].item(), space.high[feature].item()
    positions = torch.linspace(low, high, CURVE_POINTS, dtype=torch.float64, device="cpu")
    if space.has_levels(feature):
        positions = space.round_column(positions, feature).unique()
    marks = None
    if pair is not None:
        column, output = int(pair.column), int(pair.output)
        points = torch.cat([points, pair.points])
        positions = torch.cat([positions, pair.ends[0]]).unique()
        marks = space.decode_column(pair.ends[0], feature).tolist()
    values = noise.adapter.along(points, column, positions.expand(len(points), -1))[:, :, output]
    fraction = positions.diff() / (high - low)
    wrong = -sign * values.diff() > noise.tolerance(output, values[:, :-1], values[:, 1:], fraction)
    positions = space.decode_column(positions, feature)
    labels = rows.columns[feature].labels
    names = [str(labels[int(position)]) for position in positions] if labels else None
    return Curves(positions, values.clone(), wrong & (pair is not None), marks, names)
