"""The five tabular benchmarks; docs/experiments.md says where to get the files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

TARGET = "ground_truth"


@dataclass(frozen=True)
class Benchmark:
    features: int
    monotone: dict[int, int]
    metric: str
    constrained_names: tuple[str, ...] = ()
    """The headers of the constrained columns, where every copy of the set agrees on them."""

    @property
    def classification(self) -> bool:
        return self.metric == "accuracy"

    @property
    def signs(self) -> list[int]:
        return [self.monotone.get(feature, 0) for feature in range(self.features)]


_LOAN_SIGNS = {0: -1, 1: +1, 2: -1, 3: -1, 4: +1}
BENCHMARKS = {
    "compas": Benchmark(
        13,
        dict.fromkeys(range(4), +1),
        "accuracy",
        ("priors_count", "juv_fel_count", "juv_misd_count", "juv_other_count"),
    ),
    "auto": Benchmark(
        7, dict.fromkeys((1, 2, 3), -1), "MSE", ("Displacement", "Horsepower", "Weight")
    ),
    "heart": Benchmark(13, dict.fromkeys((3, 4), +1), "accuracy", ("trestbps", "chol")),
    "blog": Benchmark(276, dict.fromkeys(range(8), +1), "RMSE"),
    "loan": Benchmark(28, _LOAN_SIGNS, "accuracy"),
    # Other LendingClub loans in the same columns; its scores do not compare with those of "loan".
    "loan_standin": Benchmark(28, _LOAN_SIGNS, "accuracy"),
}


def available(folder: Path) -> list[str]:
    """Returns the benchmarks that have a file in `folder`."""
    return [
        name for name in BENCHMARKS if _files(folder, name, "train") + _files(folder, name, "test")
    ]


def load(folder: Path, name: str, split: str) -> tuple[Tensor, Tensor]:
    """Loads features `[rows, features]` and target `[rows, 1]` of the split "train" or "test"."""
    path = _file(folder, name, split)
    try:
        frame = pd.read_csv(path)
        _check_columns(frame, BENCHMARKS[name])
        if split == "test":
            training_header = pd.read_csv(_file(folder, name, "train"), nrows=0).columns
            if not frame.columns.equals(training_header):
                raise ValueError("its header differs from that of the training file")
        table = torch.from_numpy(_numbers(frame, BENCHMARKS[name]))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return table[:, :-1].contiguous(), table[:, -1:].contiguous()


def _files(folder: Path, name: str, split: str) -> list[Path]:
    stems = (f"{split}_{name}", f"{name}_{split}")
    paths = [folder / f"{stem}{suffix}" for stem in stems for suffix in (".csv", ".csv.gz")]
    return [path for path in paths if path.is_file()]


def _file(folder: Path, name: str, split: str) -> Path:
    paths = _files(folder, name, split)
    if not paths:
        raise FileNotFoundError(f"{folder} has no {split}_{name}.csv or {name}_{split}.csv")
    if len(paths) > 1:
        raise ValueError(f"{folder} has both {paths[0].name} and {paths[1].name}; keep one")
    return paths[0]


def _check_columns(frame: pd.DataFrame, benchmark: Benchmark) -> None:
    """Checks the header. Signs are assigned by position, so a shifted column is an error."""
    header = list(frame.columns)
    if len(header) != benchmark.features + 1 or header[-1] != TARGET:
        raise ValueError(
            f"expected a header of {benchmark.features + 1} comma-separated columns that ends "
            f"with {TARGET!r}, found {len(header)} ending with {header[-1]!r}"
        )
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.start or frame.index.step != 1:
        raise ValueError("its rows have more fields than its header")
    for column, expected in zip(benchmark.monotone, benchmark.constrained_names, strict=False):
        if header[column] != expected:
            raise ValueError(f"column {column + 1} must be {expected!r}, found {header[column]!r}")
    if frame.empty:
        raise ValueError("it has no rows")


def _numbers(frame: pd.DataFrame, benchmark: Benchmark) -> np.ndarray:
    values = frame.apply(pd.to_numeric, errors="coerce").to_numpy(np.float32, copy=True)
    bad = ~np.isfinite(values)
    if benchmark.classification:
        bad[:, -1] = ~np.isin(values[:, -1], (0, 1))
    for row, column in np.argwhere(bad)[:1]:
        expected = "0 or 1" if np.isfinite(values[row, column]) else "a finite number"
        raise ValueError(
            f"row {row + 1}, column {frame.columns[column]!r} must be {expected}, "
            f"found {str(frame.iat[row, column])!r}"
        )
    return values
