"""What the audit knows about a column from its dtype alone."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

EXACT = 2**53
"""float64 holds every whole number up to this one."""


class Column(NamedTuple):
    """Describes one column of `x`.

    The audit holds each cell as a float64: a number as itself, a label as its position in
    `labels`, and a blank as NaN.
    """

    kind: Literal["float", "integer", "ordered", "unordered"]
    description: str = ""
    """The column's own dtype, for messages."""
    dtype: torch.dtype = torch.float64
    """The float dtype that the column's values are rounded to before the model sees them."""
    limits: tuple[float, float] = (-np.inf, np.inf)
    labels: Sequence[Any] = ()

    @property
    def numeric(self) -> bool:
        return self.kind in ("float", "integer")


def numeric_column(dtype: np.dtype) -> Column:
    if dtype.kind == "f":
        narrow = {2: torch.float16, 4: torch.float32}
        return Column("float", str(dtype), narrow.get(dtype.itemsize, torch.float64))
    if dtype.kind == "b":
        return Column("integer", "bool", limits=(0, 1))
    info = np.iinfo(dtype)
    return Column("integer", str(dtype), limits=(max(info.min, -EXACT), min(info.max, EXACT)))


def label_column(labels: Sequence[Any], ordered: bool, dtype: Any) -> Column:
    kind: Any = "ordered" if ordered else "unordered"
    return Column(kind, str(dtype), limits=(0, len(labels) - 1), labels=labels)
