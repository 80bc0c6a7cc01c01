"""What the experiments' command lines and tables share."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

Runs = Sequence[dict[str, Any]]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="a run of seconds, to check the code")
    result.add_argument(
        "--out",
        type=Path,
        default=Path("build/experiments"),
        help="the folder for results and figures (default: %(default)s)",
    )
    return result


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def start(out: Path) -> None:
    """One thread, so that CPU time means the same for every method."""
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)


def save(path: Path, runs: Runs) -> None:
    path.write_text(json.dumps(runs, indent=1), encoding="utf-8")


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=90)


def grouped(runs: Runs, *keys: str) -> dict[tuple[Any, ...], Runs]:
    """The runs that share each combination of values of `keys`, in order of appearance."""
    groups: dict[tuple[Any, ...], Any] = {}
    for run in runs:
        groups.setdefault(tuple(run[key] for key in keys), []).append(run)
    return groups


def spread(values: Sequence[float], form: str) -> str:
    """The mean and, of several values, the standard deviation."""
    numbers = torch.tensor(values, dtype=torch.float64)  # `statistics.stdev` fails on a NaN
    text = format(numbers.mean().item(), form)
    return text if len(values) < 2 else f"{text} ± {numbers.std().item():{form}}"


def mean(runs: Runs, key: str) -> float:
    return statistics.fmean(run[key] for run in runs)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
