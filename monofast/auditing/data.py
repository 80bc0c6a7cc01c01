"""Reads the audited rows, a chunk at a time."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monofast.auditing.columns import Column
from monofast.auditing.feature_names import choose_names
from monofast.auditing.frames import as_frame


def to_float64(values: Any) -> Tensor:
    """Converts a tensor, array or frame of numbers to a float64 tensor on the CPU."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values.detach().cpu().double()
    if isinstance(values, Tensor) or getattr(getattr(values, "dtype", None), "kind", "") == "c":
        raise TypeError("complex numbers have no order")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    if hasattr(values, "iloc"):
        values = values.to_numpy(dtype=np.float64, na_value=np.nan)
    return torch.from_numpy(np.array(values, dtype=np.float64, order="C"))


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


class Rows:
    """Wraps the tensor, array or frame `x`, without copying all of its numbers at once."""

    def __init__(
        self, x: Any, feature_names: Sequence[Any] | None, fitted: list[Any] | None
    ) -> None:
        self.is_tensor = isinstance(x, Tensor)
        self.frame = None if self.is_tensor else as_frame(x)
        if isinstance(x, np.ma.MaskedArray):
            x = np.ma.filled(x.astype(np.result_type(x, np.float32)), np.nan)
        elif self.frame is None and not self.is_tensor:
            x = np.asarray(x)
        shape = tuple(x.shape) if self.frame is None else (self.frame.count, len(self.frame.names))
        if len(shape) < 2 or 0 in shape:
            raise ValueError(
                f"x must be [rows, features] with at least one of each, got shape {shape}"
            )
        self.shape, self.count, self.features = shape, math.prod(shape[:-1]), shape[-1]
        self.row_shape: tuple[int, ...] = (self.features,)
        """The shape of one of the model's inputs."""
        own = None if self.frame is None else self.frame.names
        self.names = choose_names(feature_names, own, fitted, self.features)
        self.device = x.device if self.is_tensor else torch.device("cpu")
        self.integer_dtype: torch.dtype | None = None
        """The dtype to fall back on if `x` is a tensor or array of integers or booleans."""
        if self.frame is None:
            self._rows = x.reshape(-1, self.features)
            self.dtype = self._float_dtype(x)
            self.columns = [Column("float")] * self.features
        else:
            self.columns = [codec.column for codec in self.frame.codecs]
            single = all(column.dtype == torch.float32 for column in self.columns)
            self.dtype = torch.float32 if single else torch.float64
        self.numeric = all(column.numeric for column in self.columns)

    def _float_dtype(self, x: Any) -> torch.dtype:
        """Returns the dtype in which a callable other than a module gets its inputs."""
        if isinstance(x, Tensor):
            if x.is_complex():
                raise TypeError(f"x must hold real numbers, got {x.dtype}")
            if x.is_floating_point():
                return x.dtype
            self.integer_dtype = x.dtype
            dtype = torch.get_default_dtype()
            largest = max(abs(end.item()) for end in x.aminmax()) if x.dtype.is_signed else 0
            return dtype if largest <= 2 / torch.finfo(dtype).eps else torch.float64
        if x.dtype.kind not in "biuf":
            raise TypeError(
                f"x must hold real numbers, got {x.dtype}; pass other columns in a data frame"
            )
        if x.dtype.kind != "f":
            self.integer_dtype = torch.int64
        return torch.float32 if x.dtype == np.float32 else torch.float64

    @property
    def steps(self) -> int:
        """The number of time steps in one row."""
        return math.prod(self.row_shape[:-1])

    def as_series(self) -> "Rows":
        """Returns the same data with each whole series as one row, flattened step by step."""
        series = copy.copy(self)
        series.count, series.row_shape = self.shape[0], self.shape[1:]
        series._rows = self._rows.reshape(series.count, -1)
        return series

    def name(self, feature: int) -> Any:
        return feature if self.names is None else self.names[feature]

    def chunks(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.count, size):
            yield self._read(slice(start, start + size))

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draws `count` rows with replacement."""
        index = torch.randint(self.count, (count,), generator=generator, device="cpu")
        return self._read(index.numpy())

    def _read(self, index: Any) -> Tensor:
        if self.frame is None:
            return to_float64(self._rows[index])
        return torch.from_numpy(np.stack([codec.read(index) for codec in self.frame.codecs], 1))
