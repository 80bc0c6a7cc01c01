"""Compares both routes with the papers' methods and other libraries on five tabular benchmarks."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import monofast as mf
from bench.datasets import BENCHMARKS, available
from bench.experiments import command
from bench.experiments.methods import METHODS
from bench.experiments.training import Fit, Task

PUBLISHED = {
    "paper": {
        "compas": "69.4 ± 0.1",
        "auto": "5.82 ± 0.26",
        "heart": "92 ± 14",
        "blog": "0.151 ± 0.001",
        "loan": "65.4 ± 0.0",
    },
    "slides": {
        "compas": "69.5 ± 0.1",
        "auto": "7.34 ± 0.46",
        "heart": "94 ± 1",
        "blog": "0.149 ± 0.001",
        "loan": "65.4 ± 0.1",
    },
}
PACKAGES = {"lightgbm", "mononet"}
"""The methods that need the package of the same name."""
FORMATS = {"accuracy": ".1f", "MSE": ".2f", "RMSE": ".4f"}


def choose(task: Task, method: str, steps: int) -> tuple[Fit, list[Fit]]:
    """The fit with the lowest validation loss, and all that were tried."""
    fits = list(METHODS[method](task, steps))
    return min(fits, key=lambda fit: fit.validation_loss), fits


def run(task: Task, method: str, seed: int, steps: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    chosen, fits = choose(task, method, steps)
    with torch.no_grad():
        score = task.score(chosen.model(task.test.x).float(), task.test.y)
    report = mf.audit(chosen.model, task.signs, task.test.x, samples=512)
    test_scores = [s for fit in fits for s in fit.test_scores if not math.isnan(s)]
    return {
        "method": method,
        "seed": seed,
        "validation_loss": chosen.validation_loss,
        "score": score,
        "best_test_score": (max if task.metric == "accuracy" else min)([score, *test_scores]),
        "data_rate": report.data_rate.max().item(),
        "box_rate": report.box_rate.max().item(),
        "seconds": sum(fit.seconds for fit in fits),
        "parameters": chosen.parameters,
    }


def table(name: str, runs: command.Runs) -> str:
    metric = BENCHMARKS[name].metric
    rows = []
    for (method,), own in command.grouped(runs, "method").items():
        best = sorted((run["best_test_score"] for run in own), reverse=metric == "accuracy")
        rows.append(
            [
                method,
                command.spread([run["score"] for run in own], FORMATS[metric]),
                f"{command.mean(own, 'data_rate'):.1%}",
                f"{command.mean(own, 'box_rate'):.1%}",
                f"{command.mean(own, 'seconds'):.2f}",
                str(own[0]["parameters"] or ""),
                command.spread(best[: (len(best) + 1) // 2], FORMATS[metric]),
                PUBLISHED.get(method, {}).get(name, ""),
            ]
        )
    header = [name, f"test {metric}", "violating rows", "violating box", "CPU s", "parameters"]
    return command.markdown([*header, "picked on test", "published"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds the benchmarks' CSV files")
    parser.add_argument("--sets", nargs="+", choices=BENCHMARKS, help="default: all in the folder")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=command.positive, help="default: 10")
    parser.add_argument("--steps", type=command.positive, help="the most per run; default: 4000")
    options = parser.parse_args(arguments)
    seeds = options.seeds or (1 if options.quick else 10)
    steps = options.steps or (50 if options.quick else 4000)
    for package in PACKAGES.intersection(options.methods):
        if importlib.util.find_spec(package) is None:
            parser.error(f"{package} is not installed; install it, or leave it out of --methods")
    names = options.sets or available(options.folder)
    if not names:
        parser.error(f"{options.folder} holds no benchmark files, such as train_compas.csv")
    try:
        tasks = {name: Task.read(options.folder, name) for name in names}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    command.start(options.out)
    for name, task_for in tasks.items():
        runs = []
        with tqdm(desc=name, total=seeds * len(options.methods), unit="fit") as progress:
            for seed in range(seeds):
                task = task_for(seed)
                for method in options.methods:
                    runs.append(run(task, method, seed, steps))
                    command.save(options.out / f"tabular_{name}.json", runs)
                    progress.update()
        print(table(name, runs), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
