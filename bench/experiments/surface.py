"""Fits the primal-dual paper's 2-D example at all 27 settings of its coefficients."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import monofast as mf
from bench.experiments import command
from monofast import demo

SETTINGS = list(itertools.product((1.0, 0.6, 0.3), repeat=3))
METHODS = {
    "unconstrained": demo.network,
    "constraint": demo.network,
    "SwitchMLP": lambda width: mf.SwitchMLP(demo.MONOTONE, (width, width)),
}
NOISES = (0.0, demo.NOISE)


def run(
    method: str, width: int, noise: float, setting: int, steps: int
) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(setting)  # the same points for every method
    x, y = demo.observe(SETTINGS[setting], noise)
    model = METHODS[method](width)
    demo.fit(model, x, y, method == "constraint", steps)
    report = mf.audit(model, demo.MONOTONE, x, bounds=(0, 1), samples=4096)
    return model, {
        "method": method,
        "width": width,
        "noise": noise,
        "coefficients": SETTINGS[setting],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "error": demo.fit_error(model, SETTINGS[setting]),
        "box_rate": report.box_rate.max().item(),
    }


def table(runs: command.Runs) -> str:
    rows = []
    for (method, width), own in command.grouped(runs, "method", "width").items():
        cells = [method, str(width), str(own[0]["parameters"])]
        for alike in command.grouped(own, "noise").values():
            cells.append(command.spread([1e4 * run["error"] for run in alike], ".2f"))
            cells.append(f"{command.mean(alike, 'box_rate'):.2%}")
        rows.append(cells)
    scores = [text for noise in NOISES for text in (f"MSE × 10⁴, noise {noise:g}", "violating")]
    return command.markdown(["method", "width", "parameters", *scores], rows)


@torch.no_grad()
def draw(models: dict[str, nn.Module], runs: command.Runs, path: Path) -> None:
    """Contours of `models` over those of the first setting, and the error of all `runs` by size."""
    side = 101
    points = demo.grid(side)
    x, y = points.T.reshape(2, side, side)
    truth = demo.surface(points, *SETTINGS[0]).view(side, side)
    levels = torch.linspace(1, 3.8, 15)
    figure = Figure(figsize=(11.5, 3.2), layout="constrained")
    *panels, errors = figure.subplots(1, len(models) + 1)
    for panel, (method, model) in zip(panels, models.items(), strict=True):
        panel.contour(x, y, truth, levels, colors="0.65", linewidths=0.8, linestyles="dashed")
        panel.contour(x, y, model(points).view(side, side), levels, linewidths=1.2)
        wrong = (mf.input_partials(model, points) < 0).any(-1).view(side, side)
        panel.contourf(x, y, wrong, [0.5, 1], colors="tab:red", alpha=0.2)
        panel.set(xlabel="x", ylabel="y")
        panel.set_title(f"{method}: MSE {demo.fit_error(model, SETTINGS[0]):.1e}", size="medium")
    for (method, noise), own in command.grouped(runs, "method", "noise").items():
        sizes = command.grouped(own, "parameters")
        errors.loglog(
            [size for (size,) in sizes],
            [command.mean(alike, "error") for alike in sizes.values()],
            f"C{list(METHODS).index(method)}o{'-' if noise else ':'}",
            markersize=3,
            label=method if noise else None,
        )
    low, high = map(math.log10, errors.get_ylim())
    errors.set_ylim(10 ** math.floor(low), 10 ** math.ceil(high))
    errors.set(xlabel="parameters", ylabel="mean MSE")
    errors.tick_params(which="minor", labelleft=False, labelbottom=False)
    errors.set_title("dotted: without noise", size="medium")
    errors.legend(loc="lower left", frameon=False, fontsize="small", labelspacing=0.1, borderpad=0)
    command.save_figure(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--widths", nargs="+", type=command.positive, help="default: 8 16 32")
    parser.add_argument("--steps", type=command.positive, help=f"default: {demo.STEPS}")
    options = parser.parse_args(arguments)
    widths = sorted(set(options.widths or ([16] if options.quick else [8, 16, 32])))
    steps = options.steps or (200 if options.quick else demo.STEPS)
    settings = range(2 if options.quick else len(SETTINGS))

    command.start(options.out)
    runs, drawn = [], {}
    cases = list(itertools.product(METHODS, widths, NOISES, settings))
    for method, width, noise, setting in tqdm(cases, unit="fit"):
        model, result = run(method, width, noise, setting, steps)
        runs.append(result)
        command.save(options.out / "surface.json", runs)
        if setting == 0:
            drawn[method] = model  # the last is the widest, fitted to noisy heights
    print(table(runs))
    draw(drawn, runs, options.out / "surface.png")


if __name__ == "__main__":
    main()
