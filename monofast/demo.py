"""Fits the primal-dual paper's 2-D example from noisy points: `python -m monofast.demo`."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import monofast as mf

MONOTONE = [+1, +1]
POINTS, NOISE = 128, 0.2
STEPS, LEARNING_RATE = 2000, 5e-3
Step = Callable[[], None]


def surface(points: Tensor, a: float = 1, b: float = 1, c: float = 1) -> Tensor:
    """The test function of Liu et al. (2020), which rises in x and in y on the unit square."""
    x, y = points.split(1, dim=-1)
    return a * (torch.pi * x / 25).sin() + b * (x - 0.5) ** 3 + c * y.exp() + y**2


def grid(side: int = 101) -> Tensor:
    axis = torch.linspace(0, 1, side)
    return torch.cartesian_prod(axis, axis)


def observe(coefficients: Sequence[float] = (), noise: float = NOISE) -> tuple[Tensor, Tensor]:
    """Draws random points, and the surface's noisy heights there."""
    x = torch.rand(POINTS, 2)
    return x, surface(x, *coefficients) + noise * torch.randn(POINTS, 1)


@torch.no_grad()
def fit_error(model: nn.Module, coefficients: Sequence[float] = ()) -> float:
    """Returns the mean squared distance from the true surface."""
    return F.mse_loss(model(grid()), surface(grid(), *coefficients)).item()


def network(width: int = 32) -> nn.Sequential:
    return mf.FusedMLP(
        nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )


def training_step(
    model: nn.Module, x: Tensor, y: Tensor, constrained: bool
) -> tuple[Step, torch.optim.Optimizer]:
    constraint = mf.MonotoneConstraint(model, MONOTONE if constrained else [0, 0], bounds=(0, 1))
    adam = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    optimizer = mf.PrimalDual(adam, constraint)

    def step() -> None:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y) + constraint(x)
        loss.backward()
        optimizer.step()

    return step, optimizer


def fit(
    model: nn.Module, x: Tensor, y: Tensor, constrained: bool, steps: int, label: str | None = None
) -> None:
    """Trains `model`, with a progress bar if there is a `label` for it."""
    step, optimizer = training_step(model, x, y, constrained)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=label, disable=label is None):
        step()
        schedule.step()


def autograd_step(model: nn.Module, x: Tensor, y: Tensor, probes: int = 3 * 128) -> Step:
    """Returns the paper's step in plain PyTorch, with as many probes as `MonotoneConstraint`."""
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    mu, t, alpha, dual_lr = torch.zeros(2), 1e-4, 0.1, 10

    def step() -> None:
        optimizer.zero_grad()
        z = torch.rand(probes, 2, requires_grad=True)
        (slopes,) = torch.autograd.grad(model(z).sum(), z, create_graph=True)
        excess = F.relu(t - slopes).mean(0) - alpha * t
        (F.mse_loss(model(x), y) + mu @ excess).backward()
        optimizer.step()
        mu.add_(excess.detach(), alpha=dual_lr).clamp_(min=0)

    return step


def seconds_per_step(steps: Sequence[Step], rounds: int = 15, repeats: int = 20) -> list[float]:
    """Returns each step's median time. They take turns, so a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            started = time.perf_counter()
            for _ in range(repeats):
                step()
            own.append((time.perf_counter() - started) / repeats)
    return [statistics.median(own) for own in times]


def main(arguments: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser("python -m monofast.demo", description=__doc__).parse_args(arguments)
    torch.manual_seed(0)
    x, y = observe()
    print(f"Fitting a surface that rises in x and in y, from {POINTS} noisy points.", flush=True)
    model = network()
    models = {"unconstrained": copy.deepcopy(model), "monofast": model}
    for label, each in models.items():
        fit(each, x, y, each is model, STEPS, label)

    print(f"\n{'':15}{'fit error (MSE)':18}violation rate")
    for label, each in models.items():
        rate = mf.audit(each, MONOTONE, x, bounds=(0, 1)).box_rate.max()
        print(f"{label:15}{fit_error(each):<18.2e}{rate:.2%}")

    fused, _ = training_step(copy.deepcopy(model), x, y, constrained=True)
    plain = autograd_step(nn.Sequential(*copy.deepcopy(model)), x, y)
    ours, theirs = seconds_per_step([fused, plain])
    print(f"\nbackend: {mf.which_path(model, x).backend}, threads: {torch.get_num_threads()}")
    print(
        f"time per training step: {1e6 * ours:.0f} us, against {1e6 * theirs:.0f} us "
        f"with autograd ({theirs / ours:.1f}x)"
    )


if __name__ == "__main__":
    main()
