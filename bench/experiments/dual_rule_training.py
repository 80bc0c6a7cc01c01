"""One training run of the study of the default rule, with the checkpoints that it is judged by."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monofast as mf
from bench.experiments.dual_rule_problems import Problem
from bench.experiments.networks import fused_mlp
from bench.experiments.training import Split

INTERVAL = 20
"""Steps between checkpoints."""
MOST_ROWS = 2000
"""Of each split, a checkpoint reads no more."""

LOSSES = ("mean", "sum", "×1e-3", "L1")
"""All but L1 are the squared error for a regression, and cross-entropy for a classification."""
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Adam 1e-3": partial(torch.optim.Adam, lr=1e-3, fused=True),
    "Adam 2e-3": partial(torch.optim.Adam, lr=2e-3, fused=True),
    "Adam 1e-2": partial(torch.optim.Adam, lr=1e-2, fused=True),
    "Adam 3e-2": partial(torch.optim.Adam, lr=3e-2, fused=True),
    "SGD": partial(torch.optim.SGD, lr=1e-2, momentum=0.9, fused=True),
}


class Setting(NamedTuple):
    loss: str
    optimizer: str
    batch: int
    steps: int
    seed: int


class Outcome(NamedTuple):
    """`loss` and `fit` are medians over the last ten checkpoints."""

    rates: list[float]
    """The worst constraint's fraction of violating held-out rows, at each checkpoint."""
    loss: float
    """On held-out rows."""
    fit: float
    """The fraction of the best constant's loss that the model removes, on training rows."""


def train(problem: Problem, setting: Setting, alpha: float | None) -> Outcome | None:
    """Trains under a constraint with this `alpha`, or with none. Returns None if it diverges."""
    torch.manual_seed(setting.seed)
    model = fused_mlp(len(problem.signs), 32, 16, 1)
    plain = nn.Sequential(*model)  # the same weights, so that no kernel judges itself
    optimizer = OPTIMIZERS[setting.optimizer](model.parameters())
    constraint = None if alpha is None else mf.MonotoneConstraint(model, problem.signs, alpha)
    if constraint is not None:
        optimizer = mf.PrimalDual(optimizer, constraint)
    criterion, constant = _criterion(problem, setting.loss)
    scale = {"sum": setting.batch, "×1e-3": 1e-3}.get(setting.loss, 1)
    seen, held_out = _sample(problem.train), _sample(problem.held_out)
    constant_loss = criterion(constant.expand_as(seen.y), seen.y).item()
    signs = torch.tensor(problem.signs)

    rates, losses, fits = [], [], []
    for remaining in reversed(range(setting.steps // INTERVAL)):
        for rows in torch.randint(len(problem.train.x), (INTERVAL, setting.batch)):
            x, y = (part.index_select(0, rows) for part in problem.train)
            optimizer.zero_grad()
            loss = criterion(model(x), y) if scale == 1 else scale * criterion(model(x), y)
            (loss if constraint is None else loss + constraint(x)).backward()
            optimizer.step()
        if not loss.isfinite():
            return None
        if constraint is not None or remaining < 10:
            rates.append(worst_rate(plain, signs, held_out.x))
        if remaining < 10:
            with torch.no_grad():
                losses.append(criterion(plain(held_out.x), held_out.y).item())
                fits.append(1 - criterion(plain(seen.x), seen.y).item() / constant_loss)
    return Outcome(rates, statistics.median(losses), statistics.median(fits))


def worst_rate(model: nn.Module, signs: Tensor, x: Tensor) -> float:
    x = x.detach().requires_grad_()
    (partials,) = torch.autograd.grad(model(x).sum(), x)
    constrained = signs.nonzero().flatten()
    return (partials[:, constrained] * signs[constrained] < 0).sum(0).max().item() / len(x)


def _criterion(problem: Problem, loss: str) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
    """The mean loss, and the constant that minimises it."""
    y = problem.train.y
    if problem.classification:
        return F.binary_cross_entropy_with_logits, y.mean().logit()
    return (F.l1_loss, y.median()) if loss == "L1" else (F.mse_loss, y.mean())


def _sample(split: Split) -> Split:
    order = torch.randperm(len(split.x), generator=torch.Generator().manual_seed(0))
    return Split(*(part[order[:MOST_ROWS]] for part in split))
