"""The audited rows, read a chunk at a time, and the box that holds them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monofast.bounds import Bounds, read_bounds
from monofast.spec import read_feature_names


def to_float64(values: Any) -> Tensor:
    """A tensor, array or DataFrame as the audit holds all numbers: float64, on the CPU."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, dtype=np.float64, order="C"))


class Rows:
    """A tensor, array or DataFrame of inputs, which is never copied whole."""

    def __init__(self, x: Any, feature_names: Sequence[Any] | None) -> None:
        self.frame = x.iloc[:0] if hasattr(x, "iloc") and x.ndim == 2 else None
        if self.frame is None and not isinstance(x, Tensor):
            x = np.asarray(x)
        if x.ndim < 2 or 0 in x.shape:
            raise ValueError(
                f"x must be [rows, features] with at least one of each, got shape {tuple(x.shape)}"
            )
        self.count, self.features = int(np.prod(x.shape[:-1])), x.shape[-1]
        if self.frame is not None and feature_names is None:
            feature_names = list(x.columns)
        self.names = read_feature_names(feature_names, self.features)
        self._rows = x.reshape(-1, self.features) if self.frame is None else x.iloc
        self.is_tensor = isinstance(x, Tensor)
        self.device = x.device if self.is_tensor else torch.device("cpu")
        self.dtype = self._float_dtype(x)

    def _float_dtype(self, x: Any) -> torch.dtype:
        """The type in which a plain callable gets its inputs."""
        if isinstance(x, Tensor):
            if x.is_complex():
                raise TypeError(f"x must hold real numbers, got {x.dtype}")
            return x.dtype if x.is_floating_point() else torch.get_default_dtype()
        dtypes = [x.dtype] if self.frame is None else list(x.dtypes)
        for column, dtype in enumerate(dtypes):
            if dtype.kind not in "biuf":
                place = "x" if self.frame is None else f"column {self.name(column)!r} of x"
                raise TypeError(f"{place} must hold real numbers, got {dtype}")
        return torch.float32 if all(dtype == np.float32 for dtype in dtypes) else torch.float64

    def name(self, feature: int) -> Any:
        return feature if self.names is None else self.names[feature]

    def chunks(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.count, size):
            yield self._read(slice(start, start + size))

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` rows, drawn with replacement."""
        index = torch.randint(self.count, (count,), generator=generator, device="cpu")
        return self._read(index.numpy())

    def _read(self, index: Any) -> Tensor:
        rows = self._rows[index]
        if self.frame is not None:
            rows = rows.to_numpy(dtype=np.float64, na_value=np.nan)
        return to_float64(rows)

    def extent(self, chunk_size: int) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of each feature."""
        low = torch.full((self.features,), torch.inf, dtype=torch.float64, device="cpu")
        high = -low
        for number, chunk in enumerate(self.chunks(chunk_size)):
            low, high = low.minimum(chunk.amin(0)), high.maximum(chunk.amax(0))
            if not (high - low).isfinite().all():
                row, feature = divmod(int(chunk.isfinite().byte().argmin()), self.features)
                raise ValueError(
                    f"x holds {chunk[row, feature].item()} in row {number * chunk_size + row}, "
                    f"feature {self.name(feature)!r}; drop such rows or fill them in"
                )
        return low, high


class Box(NamedTuple):
    """The range of each feature."""

    low: Tensor
    high: Tensor

    @property
    def width(self) -> Tensor:
        return self.high - self.low

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.low + self.width * uniform(generator, count, len(self.low))


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def read_box(rows: Rows, bounds: Bounds | None, chunk_size: int) -> Box:
    """The range of `rows`, overridden by `bounds` where that speaks."""
    given = read_bounds(bounds, rows.features, rows.names)
    return Box(*given.where(given.isfinite(), torch.stack(rows.extent(chunk_size))))
