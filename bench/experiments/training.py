"""The one training loop behind every network on the tabular benchmarks."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monofast as mf
from bench.datasets import BENCHMARKS, load

PATIENCE = 20
"""Evaluations without a better validation loss, after which a run stops."""


class Split(NamedTuple):
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Task:
    """A benchmark with a fifth of its training rows held out, and a regression target scaled."""

    name: str
    signs: list[int]
    metric: str
    train: Split
    validation: Split
    test: Split
    target_scale: float

    @staticmethod
    def read(folder: Path, name: str) -> Callable[[int], "Task"]:
        """Reads the files once, and returns the task for each seed."""
        benchmark = BENCHMARKS[name]
        (x, y), (x_test, y_test) = load(folder, name, "train"), load(folder, name, "test")

        def for_seed(seed: int) -> Task:
            order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
            held_out, kept = order[: len(x) // 5], order[len(x) // 5 :]
            mean, scale = 0.0, 1.0
            if not benchmark.classification:
                mean, scale = y[kept].mean().item(), y[kept].std().item()
            splits = [(x[kept], y[kept]), (x[held_out], y[held_out]), (x_test, y_test)]
            scaled = (Split(rows, (target - mean) / scale) for rows, target in splits)
            return Task(name, benchmark.signs, benchmark.metric, *scaled, scale)

        return for_seed

    def loss(self, prediction: Tensor, y: Tensor) -> Tensor:
        if self.metric == "accuracy":
            return F.binary_cross_entropy_with_logits(prediction, y)
        return F.mse_loss(prediction, y)

    def score(self, prediction: Tensor, y: Tensor) -> float:
        """Accuracy in percent, or the error in the target's own units."""
        if self.metric == "accuracy":
            return 100 * ((prediction > 0) == (y > 0.5)).double().mean().item()
        squared_error = F.mse_loss(prediction, y).item() * self.target_scale**2
        return math.sqrt(squared_error) if self.metric == "RMSE" else squared_error


class Fit(NamedTuple):
    model: Callable[[Any], Any]
    """As it was at its lowest validation loss."""
    validation_loss: float
    test_scores: list[float]
    """Along the run. No choice reads them, except in the column that copies the papers."""
    seconds: float
    parameters: int | None


def train_network(
    task: Task,
    model: nn.Module,
    constraint: mf.MonotoneConstraint | None,
    learning_rate: float,
    steps: int,
    batch_size: int = 256,
) -> Fit:
    """Adam with early stopping. The seconds are CPU time, without the scoring of test rows."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    if constraint is not None:
        optimizer = mf.PrimalDual(optimizer, constraint)
    interval = min(max(len(task.train.x) // batch_size, 25), 100, steps)
    best_loss, best_step, best_state = math.inf, 0, copy.deepcopy(model.state_dict())
    test_scores, seconds, resumed = [], 0.0, time.process_time()
    for step, (x, y) in zip(range(1, steps + 1), _batches(task.train, batch_size), strict=False):
        optimizer.zero_grad()
        loss = task.loss(model(x), y)
        (loss if constraint is None else loss + constraint(x)).backward()
        optimizer.step()
        if step % interval:
            continue
        with torch.no_grad():
            validation_loss = task.loss(model(task.validation.x), task.validation.y).item()
            if validation_loss < best_loss:
                best_loss, best_step = validation_loss, step
                best_state = {name: value.clone() for name, value in model.state_dict().items()}
            seconds += time.process_time() - resumed
            test_scores.append(task.score(model(task.test.x), task.test.y))
            resumed = time.process_time()
        if step - best_step >= PATIENCE * interval:
            break
    model.load_state_dict(best_state)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Fit(model, best_loss, test_scores, seconds, parameters)


def _batches(split: Split, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        for index in torch.randperm(len(split.x)).chunk(math.ceil(len(split.x) / size)):
            yield split.x.index_select(0, index), split.y.index_select(0, index)
