"""What the experiments' command lines and tables share."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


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


def save(path: Path, runs: Sequence[dict[str, Any]]) -> None:
    path.write_text(json.dumps(runs, indent=1), encoding="utf-8")


def spread(values: Sequence[float], form: str) -> str:
    """The mean and, of several values, the standard deviation."""
    text = format(torch.tensor(values, dtype=torch.float64).mean().item(), form)
    return text if len(values) < 2 else f"{text} ± {torch.tensor(values).std().item():{form}}"


def mean(runs: Sequence[dict[str, Any]], key: str) -> float:
    return statistics.fmean(run[key] for run in runs)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
