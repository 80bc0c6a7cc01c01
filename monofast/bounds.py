"""Reads the `bounds` argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monofast.spec import feature_index

Bounds = tuple[ArrayLike, ArrayLike] | Mapping[Any, tuple[float, float]] | ArrayLike | Tensor
"""`(low, high)`, each a number or one per feature, or a dict from feature to `(low, high)`."""


def read_bounds(bounds: Bounds | None, in_features: int, names: list[Any] | None) -> Tensor:
    """The low and high ends `[2, features]`, in float64; +inf and -inf where `bounds` is silent."""
    box = np.repeat([[np.inf], [-np.inf]], in_features, axis=1)
    ranges: list[tuple[Any, Any]] = [] if bounds is None else [(slice(None), bounds)]
    if isinstance(bounds, Mapping):
        ranges = [
            (feature_index(key, in_features, names, "bounds"), pair) for key, pair in bounds.items()
        ]
    given = np.zeros(in_features, dtype=bool)
    for columns, pair in ranges:
        try:
            low, high = (end.tolist() if isinstance(end, Tensor) else end for end in pair)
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
    return torch.from_numpy(box)
