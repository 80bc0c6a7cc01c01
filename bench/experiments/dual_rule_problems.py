"""The data on which the default rule for mu and t is studied: synthetic trends and real tables."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench import datasets
from bench.experiments.training import Split

RAW_TABLES = ("adult", "ames", "bike", "king_county", "wine")
SYNTHETIC_ROWS = 10000


class Problem(NamedTuple):
    name: str
    real: bool
    classification: bool
    signs: list[int]
    train: Split
    held_out: Split


def synthetic() -> Iterator[Problem]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SYNTHETIC_ROWS, 16, generator=generator)
    noise = 0.1 * torch.randn(SYNTHETIC_ROWS, 1, generator=generator)
    opposed = torch.sin(2 * x[:, 1:2]) - x[:, :1] + noise
    # Each trend flattens out at both ends, where noise alone can reverse it.
    twelve = torch.tanh(2 * x[:, :12]).mean(1, keepdim=True) * 3 + torch.sin(x[:, 12:13]) + noise
    for name, signs, y in [
        ("opposed", [1, 0, 0, 0], opposed),
        ("opposed_uncentred", [1, 0, 0, 0], opposed + 5),
        ("twelve", [1] * 12 + [0] * 4, twelve),
    ]:
        yield Problem(name, False, False, signs, *_split(x[:, : len(signs)], y))


def tables(folder: Path) -> Iterator[Problem]:
    """The benchmarks in `folder`, and the tables that `folder/raw/tables.json` describes."""
    for name in datasets.available(folder):
        benchmark = datasets.BENCHMARKS[name]
        splits = (Split(*datasets.load(folder, name, split)) for split in ("train", "test"))
        yield _table(name, benchmark.classification, benchmark.signs, *splits)
    index = folder / "raw" / "tables.json"
    if index.is_file():
        for name, description in json.loads(index.read_text(encoding="utf-8")).items():
            if name in RAW_TABLES:
                yield _raw_table(name, description, index.parent)


def _raw_table(name: str, description: dict[str, Any], folder: Path) -> Problem:
    """Numbers and ordered levels become z-scores with blanks at 0; other columns become one-hot."""
    frame = pd.read_csv(folder / description["file"])
    target = frame.pop(description["target"])
    classification = description["task"] == "binary"
    if classification:
        target = target == description["positive"]
    elif description.get("target_transform") == "log":
        target = np.log(target)
    for column, levels in description.get("levels", {}).items():
        frame[column] = frame[column].map({level: i for i, level in enumerate(levels)})
    frame = frame.astype(dict.fromkeys(description.get("categorical", ()), str))
    numbers = frame.select_dtypes("number").columns
    frame[numbers] = ((frame[numbers] - frame[numbers].mean()) / frame[numbers].std()).fillna(0)
    frame = pd.get_dummies(frame)
    signs = [description["monotone"].get(column, 0) for column in frame]
    x, y = (torch.tensor(part.to_numpy(np.float32)) for part in (frame, target.to_frame()))
    return _table(name, classification, signs, *_split(x, y))


def _table(
    name: str, classification: bool, signs: list[int], train: Split, held_out: Split
) -> Problem:
    if not classification:
        mean, scale = train.y.mean(), train.y.std()
        train, held_out = (Split(x, (y - mean) / scale) for x, y in (train, held_out))
    return Problem(name, True, classification, signs, train, held_out)


def _split(x: Tensor, y: Tensor) -> tuple[Split, Split]:
    """Holds out a random fifth of the rows."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    held_out, kept = order[: len(x) // 5], order[len(x) // 5 :]
    return Split(x[kept], y[kept]), Split(x[held_out], y[held_out])
