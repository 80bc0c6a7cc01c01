"""Reads the rows once, to learn which values each feature takes."""

from typing import NamedTuple

import numpy as np
import torch

from monofast.auditing.data import Rows

MAX_LEVELS = 65536
"""At most this many distinct whole numbers are kept per feature, so that memory is bounded."""
ONE_HOT_EVIDENCE = 10
"""Flags that are never set together are one-hot if independent ones would be in this many rows."""


class Survey(NamedTuple):
    """Statistics of each feature. One that is blank in every row has NaN for `low` and `high`."""

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    filled: np.ndarray
    """The number of cells that are not blank."""
    values: dict[int, np.ndarray]
    """The distinct values, ascending, of the features that hold whole numbers or labels."""


def survey(rows: Rows, chunk_size: int) -> Survey:
    low, high = np.full((2, rows.features), np.nan)
    whole, filled = np.ones(rows.features, dtype=bool), np.zeros(rows.features, dtype=np.int64)
    values = {feature: np.empty(0) for feature in range(rows.features)}
    for number, chunk in enumerate(rows.chunks(chunk_size)):
        cells = chunk.reshape(-1, rows.features)
        least, most, count = cells.amin(0).numpy(), cells.amax(0).numpy(), len(cells)
        array = cells.numpy()
        if np.isnan(least).any():
            least, most = np.fmin.reduce(array), np.fmax.reduce(array)
            count = (~np.isnan(array)).sum(0)
        low, high, filled = np.fmin(low, least), np.fmax(high, most), filled + count
        if np.isinf(low).any() or np.isinf(high).any():
            cell, feature = np.argwhere(np.isinf(array))[0].tolist()
            raise ValueError(
                f"x holds {array[cell, feature]} in row {number * chunk_size + cell // rows.steps}"
                f", feature {rows.name(feature)!r}; drop such rows, or make the value blank"
            )
        whole[whole] = ~(np.abs(np.modf(array[:, whole])[0]) > 0).any(0)
        for feature in list(values):
            if whole[feature]:
                values[feature] = np.union1d(values[feature], array[:, feature])
            too_many = len(values[feature]) > MAX_LEVELS and rows.columns[feature].numeric
            if too_many or not whole[feature]:
                del values[feature]
    values = {feature: seen[~np.isnan(seen)] for feature, seen in values.items()}
    return Survey(low, high, whole, filled, values)


def one_hot_groups(
    rows: Rows, found: Survey, free: np.ndarray, chunk_size: int
) -> list[tuple[list[int], bool]]:
    """Finds the one-hot groups: runs of adjacent `free` flags of which no row sets two.

    Returns each group's columns, and whether every row sets one of them.
    """
    total = rows.count * rows.steps
    is_flag = found.whole & (found.low == 0) & (found.high == 1) & (found.filled == total)
    flags = [f for f in np.flatnonzero(is_flag & free).tolist() if rows.columns[f].numeric]
    if 1 not in np.diff(flags):
        return []
    together = torch.zeros(len(flags), len(flags), dtype=torch.float64, device="cpu")
    for chunk in rows.chunks(chunk_size):
        cells = chunk.reshape(-1, rows.features)[:, flags]
        together += cells.T @ cells
    met, counts = together.numpy(), together.diagonal().numpy()
    runs = [[0]]
    for index in range(1, len(flags)):
        if flags[index] == flags[index - 1] + 1 and not met[index, runs[-1]].any():
            runs[-1].append(index)
        else:
            runs.append([index])
    return [
        ([flags[index] for index in run], bool(counts[run].sum() == total))
        for run in runs
        if counts[run].sum() ** 2 - (counts[run] ** 2).sum() >= 2 * ONE_HOT_EVIDENCE * total
    ]
