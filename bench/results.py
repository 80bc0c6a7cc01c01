"""Loads saved runs, and computes their speed-ups and regressions."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from bench.cases import Target
from bench.harness import OURS

PAGE_BYTES = 4096


class Result:
    """One case, from what `test_speed.py` recorded."""

    def __init__(self, info: dict[str, Any], processor: str) -> None:
        self.info = info
        self.name: str = info["name"]
        self.targets = [Target(*target) for target in info["targets"]]
        self.rivals = [name for name in info["seconds"] if name != OURS]
        self.seconds = median(info["seconds"][OURS])
        self.shape = "-".join(map(str, info["widths"]))
        host = f"{processor}, " if info["device"] == "cpu" else ""
        self.machine = f"{host}{info['hardware']}, torch {info['torch']}"

    def ratio(self, over: str, measure: str = "seconds") -> float | None:
        """Returns the rival's figure divided by monofast's, or None if it was not measured."""
        if over == "fastest":
            return min((self.ratio(name, measure) for name in self.info["baselines"]), default=None)
        ours, theirs = (self.info[measure].get(name) for name in (OURS, over))
        if ours is None or theirs is None:
            return None
        if measure != "seconds":
            return theirs / max(ours, PAGE_BYTES)
        # Divide within each round, so that a slow spell of the machine cancels out.
        return median(b / a for a, b in zip(ours, theirs, strict=True))

    def misses(self, target: Target) -> bool:
        ratio = self.ratio(target.over, target.measure)
        return ratio is not None and ratio < target.at_least

    def fraction_of_gemm(self) -> float | None:
        flops = self.info["flops"]
        return flops and flops / self.seconds / self.info["gemm_rate"]


def load(paths: Iterable[Path]) -> list[Result]:
    """Loads the cases in pytest-benchmark files. A later file replaces the cases it repeats."""
    results = {}
    for path in paths:
        run = json.loads(path.read_text())
        processor = run["machine_info"]["cpu"].get("brand_raw") or run["machine_info"]["machine"]
        for entry in run["benchmarks"]:
            result = Result(entry["extra_info"], processor)
            results[result.name] = result
    return list(results.values())


def regressions(saved: list[Result], results: list[Result], tolerance: float) -> list[str]:
    """Lists each speed-up, or memory ratio with a target, that fell by more than `tolerance`."""
    before = {result.name: result for result in saved}
    shared = [result for result in results if result.name in before]
    if not shared:
        raise ValueError("the saved run has no case in common with this one")
    lines = []
    for result in shared:
        ratios = [(rival, "seconds") for rival in result.rivals]
        ratios += [(t.over, t.measure) for t in result.targets if t.measure != "seconds"]
        for over, measure in ratios:
            old, new = (r.ratio(over, measure) for r in (before[result.name], result))
            if old is not None and new is not None and new < old * (1 - tolerance):
                lines.append(f"{result.name}: {measure} over {over}, {old:.2f}× to {new:.2f}×")
    return lines
