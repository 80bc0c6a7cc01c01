"""Reads the `bounds` argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monofast.spec.monotone import columns_by_name, feature_index, in_column_order

Bounds = tuple[ArrayLike, ArrayLike] | Mapping[Any, tuple[float, float]] | ArrayLike | Tensor
"""`(low, high)`, each a number or one per feature, or a dict from feature to `(low, high)`."""


def read_bounds(
    bounds: Bounds | None,
    in_features: int,
    names: list[Any] | None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """Returns the low and high ends as a float64 tensor `[2, features]`.

    A feature without bounds gets the empty range from +inf to -inf. The given ends, and the widths
    between them, must be finite in `dtype`.
    """
    box = np.repeat([[np.inf], [-np.inf]], in_features, axis=1)
    ranges: list[tuple[Any, Any]] = [] if bounds is None else [(slice(None), bounds)]
    if isinstance(bounds, Mapping):
        known = columns_by_name(names)
        ranges = [
            (feature_index(key, in_features, known, "bounds"), pair) for key, pair in bounds.items()
        ]
    elif in_features == 2 and _may_be_a_pair_per_feature(bounds):
        raise ValueError(
            f"bounds is (low, high), but {bounds} looks like one range per feature; give a dict "
            "from feature to (low, high)"
        )
    given = np.zeros(in_features, dtype=bool)
    for columns, pair in ranges:
        try:
            low, high = (_read_end(end, names) for end in pair)
            box[0, columns], box[1, columns] = low, high
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"bounds must be (low, high), each a number or {in_features} numbers, or a dict "
                f"from feature to (low, high): {error}"
            ) from None
        given[columns] = True
    wrong = np.flatnonzero(given & ~(np.isfinite(box).all(0) & (box[0] <= box[1])))
    if len(wrong):
        feature = int(wrong[0])
        name = names[feature] if names else feature
        raise ValueError(
            f"bounds must be finite, with low <= high; feature {name!r} "
            f"has low {box[0, feature]} and high {box[1, feature]}"
        )
    if (np.abs(box[:, given]) > torch.finfo(dtype).max / 2).any():
        raise ValueError(
            f"bounds must be finite in {dtype}, and so must high - low; narrow them, or rescale "
            "the features"
        )
    return torch.from_numpy(box)


def _may_be_a_pair_per_feature(bounds: Any) -> bool:
    """Detects SciPy's form `[(low, high), (low, high)]`, which is ambiguous for two features."""
    match bounds:
        case list([tuple(), tuple()]):
            return True
        case [list() | tuple() as low, list() | tuple() as high]:
            return list(low) == list(high)  # as (low, high), this would be a single point
    return False


def _read_end(end: Any, names: list[Any] | None) -> Any:
    return end.tolist() if isinstance(end, Tensor) else in_column_order(end, names or ())
