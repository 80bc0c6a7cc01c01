"""Turns the rows of a data frame into numbers, and numbers back into frames just like it."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from monofast.auditing.columns import EXACT, Column, label_column, numeric_column

# The kinds of object column, as pandas infers them, whose values have an order of their own.
_SORTABLE = {"boolean", "integer", "floating", "mixed-integer-float", "decimal", "date", "datetime"}


class Codec(NamedTuple):
    """Converts one column of a frame to float64 and back."""

    column: Column
    read: Callable[[Any], np.ndarray]
    """Returns the float64 values at a slice or an array of row numbers."""
    write: Callable[[np.ndarray], Any]
    """Builds a column of the original dtype from float64 values."""


class Frame(Protocol):
    """What the audit needs from a data frame of any library."""

    names: list[Any]
    codecs: list[Codec]
    count: int

    def build(self, values: np.ndarray) -> Any:
        """Converts `[rows, columns]` to a frame with the original library, columns and dtypes."""

    def build_floats(self, values: np.ndarray) -> Any:
        """Builds the same frame, but with every column in the dtype of `values`."""


def as_frame(x: Any) -> Frame | None:
    """Wraps `x` as a `Frame`, or returns None if it is not a data frame."""
    if hasattr(x, "iloc") and x.ndim == 2:
        return PandasFrame(x)
    return NarwhalsFrame(x) if hasattr(x, "collect") or hasattr(x, "columns") else None


class PandasFrame:
    """Uses pandas directly, since narwhals has no object, sparse or period dtype."""

    def __init__(self, frame: Any) -> None:
        self._type, self._header = type(frame), frame.columns
        self.names, self.count = list(frame.columns), len(frame)
        self.codecs = [_pandas_codec(series) for _, series in frame.items()]
        # Columns of one NumPy dtype are written as a block, since each write has a fixed cost.
        self._blocks: dict[Any, list[int]] = {}
        self._others: list[int] = []
        for index, dtype in enumerate(frame.dtypes):
            plain = isinstance(dtype, np.dtype) and self.codecs[index].column.numeric
            (self._blocks.setdefault(dtype, []) if plain else self._others).append(index)
        self._order = np.argsort([*chain(*self._blocks.values()), *self._others])

    def build(self, values: np.ndarray) -> Any:
        import pandas as pd  # type: ignore[import-untyped, import-not-found, unused-ignore]

        if len(self._blocks) == 1 and not self._others:
            return self.build_floats(values.astype(next(iter(self._blocks))))
        parts = [pd.DataFrame(values[:, at].astype(dtype)) for dtype, at in self._blocks.items()]
        if self._others:
            parts.append(
                pd.DataFrame({i: self.codecs[i].write(values[:, i]) for i in self._others})
            )
        frame = self._type(pd.concat(parts, axis=1, ignore_index=True).take(self._order, axis=1))
        frame.columns = self._header
        return frame

    def build_floats(self, values: np.ndarray) -> Any:
        return self._type(values, columns=self._header, copy=False)


def _pandas_codec(series: Any) -> Codec:
    import pandas as pd  # type: ignore[import-untyped, import-not-found, unused-ignore]

    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        return Codec(
            label_column(list(dtype.categories), bool(dtype.ordered), dtype),
            lambda index: np.where(codes[index] < 0, np.nan, codes[index]),
            lambda values: pd.Categorical.from_codes(_codes(values, -1), dtype=dtype),
        )
    if dtype.kind in "bf" or (dtype.kind in "iu" and _exact(series.dropna().to_numpy())):
        plain = np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))

        def write(values: np.ndarray) -> Any:
            if isinstance(dtype, pd.SparseDtype):
                return pd.array(values.astype(plain), dtype=dtype)
            array = pd.array(np.nan_to_num(values).astype(plain), dtype=dtype)
            array[np.isnan(values)] = None
            return array

        cells = series.to_numpy() if isinstance(dtype, np.dtype) else None
        return Codec(
            numeric_column(plain),
            lambda index: (
                series.iloc[index].to_numpy(dtype=np.float64, na_value=np.nan)
                if cells is None
                else cells[index].astype(np.float64)
            ),
            write,
        )
    ordered = dtype.kind in "iumM" or pd.api.types.infer_dtype(series) in {*_SORTABLE, "period"}
    try:
        codes = pd.factorize(series, sort=ordered)[0]
    except (TypeError, NotImplementedError):  # lists and the like: each cell is its own label
        codes, ordered = np.arange(len(series)), False
    return _label_codec(
        codes, ordered, dtype, series, lambda cells, rows: cells.iloc[rows].reset_index(drop=True)
    )


class NarwhalsFrame:
    """A polars frame, a pyarrow table, or another eager frame that narwhals supports."""

    def __init__(self, native: Any) -> None:
        import narwhals as nw

        frame = nw.from_native(native)
        if not isinstance(frame, nw.DataFrame):
            raise TypeError("x is a lazy frame, which has no rows yet; pass x.collect()")
        self._from_dict, self._backend = nw.from_dict, frame.implementation
        self.names, self.count = list(frame.columns), len(frame)
        self.codecs = [_narwhals_codec(frame[name]) for name in self.names]

    def build(self, values: np.ndarray) -> Any:
        written = (codec.write(v) for codec, v in zip(self.codecs, values.T, strict=True))
        # Wrapped columns would reach polars by way of Arrow, where an Enum loses its type.
        return self._join([c if isinstance(c, np.ndarray) else c.to_native() for c in written])

    def build_floats(self, values: np.ndarray) -> Any:
        return self._join(list(values.T.copy()))

    def _join(self, columns: list[Any]) -> Any:
        named = dict(zip(self.names, columns, strict=True))
        return self._from_dict(named, backend=self._backend).to_native()


def _narwhals_codec(series: Any) -> Codec:
    import narwhals as nw

    dtype, backend = series.dtype, series.implementation
    numeric = dtype.is_float() or dtype.is_integer() or dtype == nw.Boolean
    if numeric and (dtype.is_float() or _exact((filled := series.drop_nulls()).to_numpy())):
        plain = (series if dtype.is_float() else filled)[:0].to_numpy().dtype
        nullable = series.null_count() > 0
        keeps_nan = dtype.is_float() and bool(series.drop_nulls().is_nan().any())

        def read(index: Any) -> np.ndarray:
            """Reads null as NaN and NaN as -NaN, since these libraries tell the two apart."""
            cells = series[index]
            values = cells.cast(nw.Float64).to_numpy()
            if nullable and keeps_nan:
                blanks = np.where(cells.is_null().to_numpy(), np.nan, -np.nan)
                return np.where(np.isnan(values), blanks, values)
            return values

        def write(values: np.ndarray) -> Any:
            if not nullable:
                return values.astype(plain)
            blank = np.isnan(values) & ~(np.signbit(values) & keeps_nan)
            cells = np.where(blank, 0, values).astype(plain)
            written = nw.new_series(series.name, cells, backend=backend).cast(dtype)
            return written.scatter(np.flatnonzero(blank).tolist(), None) if blank.any() else written

        return Codec(numeric_column(plain), read, write)
    if dtype == nw.Enum:
        labels = list(dtype.categories)
        levels = nw.new_series(series.name, [*labels, None], dtype, backend=backend)
        codes = _positions(series.to_list(), labels)
        return Codec(
            label_column(labels, True, dtype),
            lambda index: np.where(codes[index] < 0, np.nan, codes[index]),
            lambda values: levels[_codes(values, len(labels))],
        )
    cells = series.to_list()
    ordered = dtype.is_numeric() or dtype.is_temporal()
    arrow_type = getattr(series.to_native(), "type", None)
    if dtype.is_nested() or dtype in (nw.Object, nw.Unknown):
        codes = np.arange(len(cells))
    elif getattr(arrow_type, "ordered", False):  # an ordered pyarrow dictionary
        dictionary = series.to_native().combine_chunks().dictionary.to_pylist()
        codes, ordered = _positions(cells, dictionary), True
    else:
        present = [cell for cell in dict.fromkeys(cells) if cell is not None]
        codes = _positions(cells, sorted(present) if ordered else present)
    return _label_codec(codes, ordered, dtype, series, lambda cells, rows: cells[rows])


def _label_codec(
    codes: np.ndarray, ordered: bool, dtype: Any, series: Any, take: Callable[[Any, Any], Any]
) -> Codec:
    """Writes a label by copying a cell that holds it, which keeps any dtype and any kind of blank.

    `codes` rise with the labels' order, and are -1 at blanks.
    """
    distinct, first, ranks = np.unique(codes, return_index=True, return_inverse=True)
    blanks = int((distinct < 0).sum())
    cells, count = take(series, np.roll(first, -blanks)), len(distinct) - blanks
    return Codec(
        label_column(cells.to_list()[:count], ordered, dtype),
        lambda index: np.where(ranks[index] < blanks, np.nan, ranks[index] - blanks),
        lambda values: take(cells, _codes(values, count)),
    )


def _positions(cells: list[Any], labels: list[Any]) -> np.ndarray:
    position = {label: index for index, label in enumerate(labels)}
    return np.array([position.get(cell, -1) for cell in cells], dtype=np.int64)


def _codes(values: np.ndarray, blank: int) -> np.ndarray:
    return np.nan_to_num(values, nan=blank).astype(np.int64)


def _exact(integers: np.ndarray) -> bool:
    return not len(integers) or max(int(integers.max()), -int(integers.min())) <= EXACT
