"""The five tabular benchmarks; docs/experiments.md says where to get the files."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor


@dataclass(frozen=True)
class Benchmark:
    monotone: dict[int, int]
    classification: bool


BENCHMARKS = {
    "compas": Benchmark(dict.fromkeys(range(4), +1), classification=True),
    "auto": Benchmark(dict.fromkeys((1, 2, 3), -1), classification=False),
    "heart": Benchmark(dict.fromkeys((3, 4), +1), classification=True),
    "blog": Benchmark(dict.fromkeys(range(8), +1), classification=False),
    "loan_standin": Benchmark({0: -1, 1: +1, 2: -1, 3: -1, 4: +1}, classification=True),
}


def load(folder: Path, name: str, split: str) -> tuple[Tensor, Tensor]:
    """Features `[rows, features]` and target `[rows, 1]` of the split "train" or "test"."""
    (path,) = folder.glob(f"{name}_{split}.csv*")
    table = torch.tensor(pd.read_csv(path).to_numpy("float32")).contiguous()
    return table[:, :-1].contiguous(), table[:, -1:].contiguous()
