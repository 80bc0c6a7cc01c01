"""Trains ten monotone frequency controllers through a rollout of the IEEE 39-bus system."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm import trange

import monofast as mf
from bench.experiments import command
from bench.experiments.controllers import (
    OMEGA_LIMIT,
    OMEGA_SCALE,
    Controllers,
    LinearDroop,
    Networks,
    StackedReLU,
)
from bench.experiments.networks import fused_mlp
from bench.experiments.power_grid import PowerGrid

TRAINED = {
    "stacked ReLU": (StackedReLU, 5e-2),
    "constraint": (lambda grid: Networks(grid, lambda: fused_mlp(1, 32, 32, 1)), 5e-3),
    "SwitchMLP": (lambda grid: Networks(grid, lambda: mf.SwitchMLP([1], (32, 32))), 5e-3),
}
"""Each method's controllers, and the learning rate that its paper gives."""
HELD_OUT_SEED = 2**31


class Settings(NamedTuple):
    action_weight: float
    iterations: int
    batch_size: int


def train(grid: PowerGrid, method: str, seed: int, settings: Settings) -> Controllers:
    action_weight, iterations, batch_size = settings
    torch.manual_seed(seed)
    disturbances = torch.Generator().manual_seed(seed)  # the same for every method
    build, learning_rate = TRAINED[method]
    controllers = build(grid)
    optimizer = torch.optim.Adam(controllers.parameters(), learning_rate, fused=True)
    constraints = []
    if method == "constraint":
        limit = OMEGA_LIMIT / OMEGA_SCALE
        constraints = [
            mf.MonotoneConstraint(network, [1], bounds=(-limit, limit))
            for network in controllers.networks
        ]
        optimizer = mf.PrimalDual(optimizer, *constraints)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, max(1, iterations // 10), gamma=0.7)
    progress = trange(iterations, desc=f"{method}, seed {seed}")
    for _ in progress:
        optimizer.zero_grad()
        disturbance = grid.random_disturbance(batch_size, disturbances)
        trajectory = grid.simulate(controllers.tabulated(), disturbance)
        cost = trajectory.cost(action_weight)
        visited = trajectory.omega.detach()[::50].flatten(0, 1) / OMEGA_SCALE
        terms = (constraint(visited[:, [bus]]) for bus, constraint in enumerate(constraints))
        sum(terms, cost).backward()
        optimizer.step()
        schedule.step()
        controllers.project()
        progress.set_postfix(cost=cost.item(), refresh=False)
    return controllers


@torch.no_grad()
def evaluate(
    grid: PowerGrid, controllers: Controllers, action_weight: float, scenarios: int
) -> dict[str, Any]:
    """Scores the controllers themselves, not their tables."""
    disturbance = grid.random_disturbance(scenarios, torch.Generator().manual_seed(HELD_OUT_SEED))
    held_out = grid.simulate(controllers, disturbance)
    test = grid.simulate(controllers, grid.test_disturbance())
    report = mf.audit(
        controllers,
        torch.eye(grid.buses),
        held_out.omega[::10],
        bounds=(-OMEGA_LIMIT, OMEGA_LIMIT),
        samples=512,
    )
    return {
        "held_out_cost": held_out.cost(action_weight).item(),
        "test_cost": test.cost(action_weight).item(),
        "test_omega_squared": test.omega.square().sum().item(),
        "data_rate": report.data_rate.max().item(),
        "worst_drop": max((example.drop for example in report.counterexamples), default=0.0),
    }


def table(runs: command.Runs) -> str:
    rows = []
    reference = command.mean([r for r in runs if r["method"] == "stacked ReLU"], "held_out_cost")
    for (method,), own in command.grouped(runs, "method").items():
        held_out, *test = (
            command.spread([run[key] for run in own], ".4f")
            for key in ("held_out_cost", "test_cost", "test_omega_squared")
        )
        change = f"{command.mean(own, 'held_out_cost') / reference - 1:+.1%}"
        rate, seconds = command.mean(own, "data_rate"), command.mean(own, "seconds")
        drop = max(run["worst_drop"] for run in own)
        rows.append(
            [method, held_out, change, *test, f"{rate:.1%}", f"{drop:.2g}", f"{seconds:.0f}"]
        )
    header = ["controller", "held-out cost", "against stacked ReLU", "test cost", "test Σω²"]
    return command.markdown([*header, "violating states", "worst drop", "CPU s"], rows)


@torch.no_grad()
def draw_trajectories(grid: PowerGrid, controllers: dict[str, Controllers], path: Path) -> None:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axes = figure.subplots(3, len(controllers), sharex=True, sharey="row")
    for column, (method, policy) in zip(axes.T, controllers.items(), strict=True):
        trajectory = grid.simulate(policy, grid.test_disturbance())
        column[0].set_title(method, fontsize="medium")
        column[-1].set_xlabel("time (s)")
        for panel, values in zip(column, trajectory, strict=True):
            panel.plot(grid.dt * torch.arange(len(values)), values[:, 0], linewidth=0.7)
    for panel, label in zip(axes[:, 0], ("ω (Hz)", "action (p.u.)", "angle (rad)"), strict=True):
        panel.set_ylabel(label)
    command.save_figure(figure, path)


@torch.no_grad()
def draw_controllers(grid: PowerGrid, controllers: dict[str, Controllers], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    omega = torch.linspace(-0.025, 0.025, 601)[:, None]
    axes = figure.subplots(2, grid.buses // 2, sharex=True).flatten()
    for method, policy in controllers.items():
        for bus, action in enumerate(policy(omega.expand(-1, grid.buses)).T):
            axes[bus].plot(omega, action, linewidth=1.2, label=method)
            axes[bus].set_title(f"bus {bus + 1}", fontsize="medium")
    figure.supxlabel("ω (Hz)", fontsize="medium")
    figure.supylabel("action (p.u.)", fontsize="medium")
    figure.legend(handles=axes[0].lines, loc="outside upper center", ncols=4, frameon=False)
    command.save_figure(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds ieee39_kron.json")
    parser.add_argument("--seeds", type=command.positive, help="default: 3")
    parser.add_argument("--iterations", type=command.positive, help="default: 600")
    parser.add_argument("--batch-size", type=command.positive, help="default: 128; paper: 600")
    parser.add_argument(
        "--action-weight",
        type=float,
        default=4e-4,
        help="of Σ|u| in the cost; default: the paper's 4e-4; Cui et al.'s code has 4e-3",
    )
    options = parser.parse_args(arguments)
    if not 0 <= (action_weight := options.action_weight) < math.inf:
        parser.error(f"--action-weight must be finite and not negative, got {action_weight}")
    seeds = options.seeds or (1 if options.quick else 3)
    iterations = options.iterations or (10 if options.quick else 600)
    batch_size = options.batch_size or (8 if options.quick else 128)
    settings = Settings(action_weight, iterations, batch_size)
    scenarios = 8 if options.quick else 600
    try:
        grid = PowerGrid.read(options.folder / "ieee39_kron.json")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read ieee39_kron.json: {error}")

    command.start(options.out)
    drawn: dict[str, Controllers] = {"linear droop": LinearDroop(grid)}
    droop = evaluate(grid, drawn["linear droop"], action_weight, scenarios)
    runs = [{"method": "linear droop", "seconds": 0, **droop}]
    for seed in range(seeds):
        for method in TRAINED:
            started = time.process_time()
            controllers = train(grid, method, seed, settings)
            run = {"method": method, "seed": seed, "seconds": time.process_time() - started}
            runs.append(run | evaluate(grid, controllers, action_weight, scenarios))
            drawn.setdefault(method, controllers)
            command.save(options.out / "frequency.json", runs)
    print(table(runs))
    draw_trajectories(grid, drawn, options.out / "frequency_trajectories.png")
    draw_controllers(grid, drawn, options.out / "frequency_controllers.png")


if __name__ == "__main__":
    main()
