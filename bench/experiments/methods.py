"""The methods compared on the tabular benchmarks. Each gets two tries, or one twice as long."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

import monofast as mf
from bench.experiments import networks
from bench.experiments.training import Fit, Split, Task, train_network

HIDDEN = (32, 32, 32)
LEARNING_RATES = (1e-3, 1e-2)
LEAVES = (7, 31)


class PaperSettings(NamedTuple):
    """A row of the primal-dual paper's Table 4."""

    first: tuple[int, int]
    hidden: tuple[int, ...]
    batch_size: int
    learning_rate: float


PAPER = {
    "compas": PaperSettings((4, 32), (32, 16), 256, 5e-4),
    "blog": PaperSettings((1, 3), (3,), 256, 5e-4),
    "loan": PaperSettings((8, 16), (8, 4), 512, 5e-4),
    "auto": PaperSettings((16, 16), (8,), 128, 5e-3),
    "heart": PaperSettings((8, 32), (16, 16), 128, 2e-4),
}
PAPER["loan_standin"] = PAPER["loan"]

Method = Callable[[Task, int], Iterator[Fit]]
"""A task and a limit on the steps of a run, to the runs that validation then chooses from."""


def network_method(build: Callable[[list[int]], nn.Module], constrained: bool = False) -> Method:
    def method(task: Task, steps: int) -> Iterator[Fit]:
        for learning_rate in LEARNING_RATES:
            model = build(task.signs)
            constraint = mf.MonotoneConstraint(model, task.signs) if constrained else None
            yield train_network(task, model, constraint, learning_rate, steps)

    return method


def on_ranks(method: Method) -> Method:
    """`method` on each feature's rank among the training rows, which keeps its direction."""

    def ranked_method(task: Task, steps: int) -> Iterator[Fit]:
        started = time.process_time()
        columns = task.train.x.T.contiguous().sort().values

        def ranks(x: torch.Tensor) -> torch.Tensor:
            below, up_to = (
                torch.searchsorted(columns, x.T.contiguous(), side=side)
                for side in ("left", "right")
            )
            return ((below + up_to) / (2 * columns.shape[1])).T.contiguous()

        splits = {"train": task.train, "validation": task.validation, "test": task.test}
        ranked = replace(task, **{name: Split(ranks(x), y) for name, (x, y) in splits.items()})
        seconds = time.process_time() - started
        for fit in method(ranked, steps):
            yield fit._replace(
                model=lambda x, network=fit.model: network(ranks(x)), seconds=seconds + fit.seconds
            )
            seconds = 0

    return ranked_method


class ToUnitBox(nn.Module):
    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.low, self.width = x.amin(0), x.amax(0) - x.amin(0)
        self.width[self.width == 0] = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.low) / self.width


def paper_method(task: Task, steps: int) -> Iterator[Fit]:
    first, hidden, batch_size, learning_rate = PAPER[task.name]
    x = task.train.x
    model = nn.Sequential(ToUnitBox(x), networks.paper_network(task.signs, first, hidden))
    constraint = mf.MonotoneConstraint(
        model, task.signs, 0.1, bounds=x.aminmax(dim=0), sources="box", t=1e-4, dual_lr=10
    )
    yield train_network(task, model, constraint, learning_rate, 2 * steps, batch_size)


def lightgbm_method(task: Task, steps: int) -> Iterator[Fit]:
    import lightgbm

    for leaves in LEAVES:
        started = time.process_time()
        train, validation = (
            lightgbm.Dataset(x.numpy(), y.numpy().ravel()) for x, y in (task.train, task.validation)
        )
        settings = {
            "objective": "binary" if task.metric == "accuracy" else "regression",
            "monotone_constraints": task.signs,
            "num_leaves": leaves,
            "learning_rate": 0.05,
            "num_threads": 1,
            "verbose": -1,
        }
        stop = lightgbm.early_stopping(30, verbose=False)
        booster = lightgbm.train(
            settings, train, steps // 4, valid_sets=[validation], callbacks=[stop]
        )
        seconds = time.process_time() - started

        def predict(x: torch.Tensor, booster: Any = booster, **options: int) -> torch.Tensor:
            scores = booster.predict(x.numpy(), raw_score=True, num_threads=1, **options)
            return torch.from_numpy(scores)[:, None]

        so_far, test_scores = torch.zeros_like(task.test.y), []
        for tree in range(0, booster.best_iteration, 10):
            so_far += predict(task.test.x, start_iteration=tree, num_iteration=10)
            test_scores.append(task.score(so_far, task.test.y))
        loss = task.loss(predict(task.validation.x).float(), task.validation.y).item()
        yield Fit(predict, loss, test_scores, seconds, None)


def plain_mlp(signs: list[int]) -> nn.Module:
    return networks.fused_mlp(len(signs), *HIDDEN, 1)


METHODS: dict[str, Method] = {
    "constraint": network_method(plain_mlp, constrained=True),
    "SwitchMLP": network_method(lambda signs: mf.SwitchMLP(signs, HIDDEN)),
    "constraint-ranks": on_ranks(network_method(plain_mlp, constrained=True)),
    "paper": paper_method,
    "slides": network_method(lambda signs: networks.published_switch_network(signs, HIDDEN)),
    "mononet": network_method(networks.mononet_network),
    "lightgbm": lightgbm_method,
    "unconstrained": network_method(plain_mlp),
}
