"""Measures the default rule for mu and t over losses, optimizers, batch sizes and data."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.experiments import command
from bench.experiments.dual_rule_problems import Problem, synthetic, tables
from bench.experiments.dual_rule_training import INTERVAL, LOSSES, Outcome, Setting, train

ALPHA = 0.01
DIAL = (0.001, 0.01, 0.1, 0.4)
OPTIMIZERS = ("Adam 1e-3", "Adam 1e-2", "Adam 3e-2", "SGD")
PARTS = ("batch 256", "batch 8", "long", "dial")
EARLY = slice(40 // INTERVAL - 1, 300 // INTERVAL)
"""The checkpoints from step 40 to step 300."""
LEAST_FIT = 0.01
"""A model that removes less of a constant's loss is no better than a constant."""
COLUMNS = [
    "runs",
    "NaN",
    "collapsed",
    "long-run rate",
    "highest",
    "above α",
    "worst burst",
    "early above α",
    "loss ratio",
]


def plan(problem: Problem, part: str, steps: int, seed: int) -> Iterator[tuple[Setting, float]]:
    """The settings and the `alpha` of each run. Each setting has its own initial weights."""
    seeds = itertools.count(1000 * (seed + 1))
    if part == "batch 256":
        losses = [loss for loss in LOSSES if loss != "L1" or not problem.classification]
        for loss, optimizer in itertools.product(losses, OPTIMIZERS):
            yield Setting(loss, optimizer, 256, steps, next(seeds)), ALPHA
    elif part == "batch 8":
        for optimizer in OPTIMIZERS:
            yield Setting("mean", optimizer, 8, steps, next(seeds)), ALPHA
    elif part == "long":
        yield Setting("mean", "Adam 2e-3", 256, 5 * steps, next(seeds)), ALPHA
    else:
        yield from itertools.product([Setting("mean", "Adam 2e-3", 256, steps, next(seeds))], DIAL)


def study(problem: Problem, parts: Sequence[str], steps: int, seed: int) -> list[dict[str, Any]]:
    """A record per run whose unconstrained twin is stable: finite, and better than a constant."""

    @cache
    def unconstrained(setting: Setting) -> Outcome | None:
        return train(problem, setting, None)

    runs = []
    for part in parts:
        for setting, alpha in plan(problem, part, steps, seed):
            free = unconstrained(setting)
            if free is None or not free.fit >= LEAST_FIT:
                continue
            held = train(problem, setting, alpha)
            run = {"part": part, "problem": problem.name, "real": problem.real, "alpha": alpha}
            run |= setting._asdict() | {"free_rate": free.rates[-1], "free_fit": free.fit}
            if held is not None:
                run |= {"rates": held.rates, "fit": held.fit, "loss_ratio": held.loss / free.loss}
            if problem.classification:
                run["loss"] = f"cross-entropy, {setting.loss}"
            runs.append(run)
    return runs


def late_rates(run: dict[str, Any]) -> list[float]:
    return run["rates"][EARLY.stop :]


def summary(runs: command.Runs) -> list[str]:
    """The cells under `COLUMNS`."""
    finite = [run for run in runs if "rates" in run]
    counts = [len(runs), len(runs) - len(finite), sum(run["fit"] < LEAST_FIT for run in finite)]
    if not finite:
        return [*map(str, counts), *[""] * (len(COLUMNS) - len(counts))]
    long_run = [statistics.fmean(late_rates(run)) for run in finite]
    late = [rate for run in finite for rate in late_rates(run)]
    early = [rate for run in finite for rate in run["rates"][EARLY]]
    ratios = [run["loss_ratio"] for run in finite if run["real"]]
    return [
        *map(str, counts),
        f"{statistics.fmean(long_run):.2%}",
        f"{max(long_run):.2%}",
        f"{statistics.fmean(rate > ALPHA for rate in late):.1%}",
        f"{max(late):.1%}",
        f"{statistics.fmean(rate > ALPHA for rate in early):.0%}",
        f"{statistics.median(ratios):.3f}" if ratios else "",
    ]


def breakdown(runs: command.Runs, key: str) -> str:
    rows = [[name, *summary(own)] for (name,), own in command.grouped(runs, key).items()]
    return command.markdown([key, *COLUMNS], rows)


def dial(runs: command.Runs) -> str:
    rows = []
    for (name,), own in command.grouped(runs, "problem").items():
        cells = [
            f"{statistics.fmean(rate for run in same for rate in late_rates(run)):.2%}"
            if all("rates" in run for run in same)
            else "NaN"
            for same in command.grouped(own, "alpha").values()
        ]
        rows.append([name, *cells, f"{command.mean(own, 'free_rate'):.0%}"])
    return command.markdown(["problem", *(f"α = {alpha}" for alpha in DIAL), "unconstrained"], rows)


def report(runs: command.Runs) -> Iterator[str]:
    parts = {part: [run for run in runs if run["part"] == part] for part in PARTS}
    yield breakdown([run for run in runs if run["part"] != "dial"], "part")
    if parts["batch 256"]:
        yield from (breakdown(parts["batch 256"], key) for key in ("problem", "loss", "optimizer"))
    if parts["dial"]:
        yield dial(parts["dial"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds the tables; default: use none")
    parser.add_argument("--problems", nargs="+", help="default: the synthetic ones and all tables")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=command.positive, default=1, help="default: 1")
    options = parser.parse_args(arguments)
    try:
        real = list(tables(options.folder)) if options.folder else []
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.folder and not real:
        parser.error(f"{options.folder} holds no benchmark files, such as train_compas.csv")
    problems = {problem.name: problem for problem in [*synthetic(), *real]}
    names = options.problems or (["opposed"] if options.quick else list(problems))
    if unknown := set(names) - problems.keys():
        parser.error(f"unknown problems {sorted(unknown)}; choose from {list(problems)}")

    command.start(options.out)
    runs = []
    for seed, name in tqdm(list(itertools.product(range(options.seeds), names)), unit="problem"):
        runs += study(problems[name], options.parts, 400 if options.quick else 3000, seed)
        command.save(options.out / "dual_rule.json", runs)
    print(*report(runs), sep="\n\n")


if __name__ == "__main__":
    main()
