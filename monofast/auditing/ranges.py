"""Chooses each feature's range and levels, from the rows and from `bounds`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monofast.auditing.column_stats import Survey, one_hot_groups, survey
from monofast.auditing.columns import Column
from monofast.auditing.data import Rows
from monofast.auditing.input_space import Space
from monofast.spec.box import Bounds, read_bounds
from monofast.spec.monotone import columns_by_name, feature_index

FEW_LEVELS, ROWS_PER_LEVEL = 32, 4
"""A constrained feature takes only its values in `x` if they are this few, and recur this often."""
COARSE_LEVELS = 128
"""In a range with no more whole numbers than this, a dip can easily lie between two of them."""
FEW_ROWS = 8
"""Fewer whole values than this do not show that a float column has levels."""


def choose_space(
    rows: Rows,
    constrained: list[int],
    bounds: Bounds | None,
    continuous: Sequence[int],
    dtypes: Sequence[torch.dtype],
    chunk_size: int,
) -> tuple[Space, list[str], list[int]]:
    """Chooses the space for a model that receives each feature in `dtypes`.

    Also returns notes for the report, and the float features that were given levels on the
    evidence of very few rows.
    """
    found = survey(rows, chunk_size)
    given = _read_bounds(bounds, rows)
    bounded = np.isfinite(given[0])
    low, high = np.where(bounded, given, [found.low, found.high])
    whole = _whole_features(rows, found, continuous)
    free = whole & ~bounded
    free[constrained] = False
    tables, notes = {}, []
    for feature in np.flatnonzero(whole & bounded).tolist():
        low[feature], high[feature] = _levels_within(rows, feature, *given[:, feature])
    for feature in np.flatnonzero(free).tolist():
        # A whole number may be a code, such as a postcode, and the model may know no others.
        if _has_gaps(found, feature):
            tables[feature] = found.values[feature]
    for feature in constrained:
        name, column = rows.name(feature), rows.columns[feature]
        _check_can_move(name, column, found.filled[feature])
        if bounded[feature]:
            pass
        elif column.kind == "ordered":
            low[feature], high[feature] = column.limits
        elif low[feature] == high[feature]:
            low[feature], high[feature] = _around(low[feature], whole[feature], column)
            notes.append(
                f"Feature {name!r} has one value in x, so its range is a guess: it was audited "
                f"only from {low[feature]:.4g} to {high[feature]:.4g}. Pass bounds= to set it."
            )
        elif whole[feature] and _has_gaps(found, feature):
            count = len(found.values[feature])
            if count <= min(FEW_LEVELS, found.filled[feature] / ROWS_PER_LEVEL):
                tables[feature] = found.values[feature]
                notes.append(
                    f"Feature {name!r} was audited at its {count} values in x; with bounds=, it "
                    "takes every whole number in a range."
                )

    def tiled(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.tile(values, rows.steps))

    starts = range(0, rows.steps * rows.features, rows.features)
    groups = one_hot_groups(rows, found, free, chunk_size)
    space = Space(
        tiled(low),
        tiled(high),
        tiled(whole),
        list(dtypes) * rows.steps,
        {start + f: torch.from_numpy(table) for start in starts for f, table in tables.items()},
        [([start + f for f in group], always) for start in starts for group, always in groups],
    )
    width = space.width[: rows.features].numpy()
    for feature in np.flatnonzero(~np.isfinite(width) & ~np.isnan(low)).tolist():
        raise ValueError(
            f"the range of feature {rows.name(feature)!r} overflows {dtypes[feature]}; rescale the "
            "feature, or audit the model in a wider dtype"
        )
    for feature in constrained:
        if width[feature] == 0:
            raise ValueError(
                f"feature {rows.name(feature)!r} has a sign, but only one value in its range, so "
                "nothing can be tested; give it wider bounds or more levels, or remove its sign"
            )
    floats = [
        feature
        for feature in np.flatnonzero(whole & (high > low)).tolist()
        if rows.columns[feature].kind == "float" and rows.integer_dtype is None
    ]
    unsure = [
        feature
        for feature in floats
        if high[feature] - low[feature] <= COARSE_LEVELS
        and _levels_are_a_guess(found, feature, bounded[feature])
    ]
    if names := [rows.name(f) for f in floats if f in constrained and f not in unsure]:
        notes.append(
            f"The float features {names} hold only whole numbers in x, so they took no fractions. "
            "List any that can take fractions in continuous=."
        )
    return space, notes, unsure


def _levels_are_a_guess(found: Survey, feature: int, bounded: bool) -> bool:
    """Whether a float column's whole values may be a placeholder, a grid or a box's corners."""
    filled, distinct = found.filled[feature], len(found.values.get(feature, ()))
    return bool(filled < FEW_ROWS or filled == distinct or (bounded and distinct == 1))


def _whole_features(rows: Rows, found: Survey, continuous: Sequence[int]) -> np.ndarray:
    whole = found.whole.copy()
    for feature in continuous:
        if rows.columns[feature].kind != "float":
            raise TypeError(
                f"continuous lists {rows.name(feature)!r}, but a column of "
                f"{rows.columns[feature].description} holds no fractions; convert it to floats"
            )
        whole[feature] = False
    for feature in np.flatnonzero(found.filled == 0).tolist():
        whole[feature] = rows.columns[feature].kind != "float"
    return whole


def _has_gaps(found: Survey, feature: int) -> bool:
    values = found.values.get(feature, ())
    return 0 < len(values) <= found.high[feature] - found.low[feature]


def _check_can_move(name: Any, column: Column, filled: int) -> None:
    if not filled:
        raise ValueError(
            f"feature {name!r} has a sign, but is blank in every row of x, so nothing can be "
            "tested; pass rows that have it, or remove its sign"
        )
    if column.kind == "unordered":
        raise ValueError(
            f"feature {name!r} has a sign, but its values ({column.description}) have no order; "
            "make it an ordered category, a polars Enum or a number, or remove its sign"
        )


def _around(value: float, whole: bool, column: Column) -> tuple[float, float]:
    """Guesses a range for a feature with a single value. A lone 0 or 1 is most likely a flag."""
    if value in (0, 1):
        return 0, 1
    low, high = value - abs(value) / 2, value + max(abs(value), 1)
    if whole:
        low = np.floor(low)
    return max(low, column.limits[0]), min(high, column.limits[1])


def _levels_within(rows: Rows, feature: int, low: float, high: float) -> tuple[float, float]:
    name, column = rows.name(feature), rows.columns[feature]
    first, last = max(np.ceil(low), column.limits[0]), min(np.floor(high), column.limits[1])
    if first > last:
        raise ValueError(
            f"feature {name!r} holds whole numbers, and can take none within its bounds, {low:g} "
            f"to {high:g}; widen them, or list a float column in continuous="
        )
    return first, last


def _read_bounds(bounds: Bounds | None, rows: Rows) -> np.ndarray:
    """Returns the bounds as `[2, features]`, with infinite ends for the features without any.

    Only a dict can bound a column of labels.
    """
    if not isinstance(bounds, Mapping):
        given = read_bounds(bounds, rows.features, rows.names).numpy()
        given[:, [not column.numeric for column in rows.columns]] = np.inf
        return given
    known = columns_by_name(rows.names)
    numbers = {}
    for key, pair in bounds.items():
        column = rows.columns[feature_index(key, rows.features, known, "bounds")]
        numbers[key] = pair if column.numeric else _label_bounds(key, column, pair)
    given = read_bounds(numbers, rows.features, rows.names).numpy()
    for feature in np.flatnonzero(np.isfinite(given[0])).tolist():
        column = rows.columns[feature]
        if given[0, feature] <= column.limits[0] - 1 or given[1, feature] >= column.limits[1] + 1:
            raise ValueError(
                f"the bounds of feature {rows.name(feature)!r} do not fit its dtype, "
                f"{column.description}; narrow them, or convert the column"
            )
    return given


def _label_bounds(name: Any, column: Column, pair: Any) -> Any:
    if column.kind == "unordered":
        raise ValueError(
            f"bounds gives feature {name!r} a range, but its values ({column.description}) have "
            "no order; leave it out of bounds, and filter the rows of x instead"
        )
    labels = list(column.labels)
    if not isinstance(pair, (tuple, list)) or not all(end in labels for end in pair):
        shown = f"{labels}" if len(labels) <= 12 else f"{labels[0]!r} to {labels[-1]!r}"
        raise ValueError(
            f"the bounds of feature {name!r} must be two of its levels ({shown}), got {pair!r}"
        )
    return [labels.index(end) for end in pair]
