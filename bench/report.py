"""Formats results as Markdown, for the terminal and for docs/benchmarks.md."""

from pathlib import Path

from bench.cases import Target
from bench.harness import OURS
from bench.results import Result

TITLES = {
    "hinge": "`monotone_hinge` and its backward pass",
    "step": "The whole training step",
    "mlp": "`FusedMLP`, forward and backward",
    "switch": "`SwitchLinear`, forward and backward",
    "switchmlp": "`SwitchMLP`, forward and backward",
    "partials": "`input_partials` and its backward pass",
    "constraint": "`constraint(x)` and its backward pass",
    "general": "`monotone_hinge` on the autograd route",
    "scaling": "`monotone_hinge` beside itself: threads, rows and depth",
    "audit": "`audit`",
}
MEASURES = {"seconds": "", "peak": "peak memory, ", "kept": "kept memory, "}
NOTHING = "–"


def markdown(results: list[Result]) -> str:
    """Reports the machine, the number of targets met, and a table for each kind of case."""
    judged = [
        result.misses(target)
        for result in results
        for target in result.targets
        if result.ratio(target.over, target.measure) is not None
    ]
    machines = "; ".join(dict.fromkeys(result.machine for result in results))
    parts = [f"Measured on {machines}. Targets met: {judged.count(False)} of {len(judged)}."]
    if any(result.info["smoke"] for result in results):
        parts.append("This is a smoke run, so its figures mean nothing.")
    if rates := gemm_rates(results):
        parts.append(f"Best matrix product, in GFLOP/s: {rates}.")
    for kind, title in TITLES.items():
        if own := [result for result in results if result.info["kind"] == kind]:
            parts += [f"### {title}", table(own)]
    return "\n\n".join(parts)


def gemm_rates(results: list[Result]) -> str:
    best: dict[str, float] = {}
    for info in (result.info for result in results if result.info["gemm_rate"]):
        setting = f"{info['device']} {info['dtype']}" + " on 1 thread" * info["one_thread"]
        best[setting] = max(best.get(setting, 0), info["gemm_rate"])
    return ", ".join(f"{rate / 1e9:.0f} in {setting}" for setting, rate in best.items())


def table(results: list[Result]) -> str:
    rivals = list(dict.fromkeys(rival for result in results for rival in result.rivals))
    rows = [row(result, rivals) for result in results]
    columns = [name for name in rows[0] if any(cells[name] != NOTHING for cells in rows)]
    lines = [columns, *([cells[name] for name in columns] for cells in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def row(result: Result, rivals: list[str]) -> dict[str, str]:
    info, fraction = result.info, result.fraction_of_gemm()
    words = [info["variant"].replace("_", " "), info["device"], info["dtype"], info["mode"]]
    words = [word for word in words if word not in ("", "cpu", "float32", "eager")]
    peaks = [info["peak"][OURS], info["peak"][result.rivals[0]]]
    return {
        "widths": result.shape,
        "rows": str(info["rows"]),
        "case": ", ".join(words + ["1 thread"] * info["one_thread"]) or NOTHING,
        OURS: duration(result.seconds),
        **{rival: times(result.ratio(rival)) for rival in rivals},
        "of GEMM": NOTHING if fraction is None else f"{fraction:.0%}",
        "peak MB": NOTHING if None in peaks else " / ".join(f"{p / 1e6:.1f}" for p in peaks),
        "target": "; ".join(verdict(result, target) for target in result.targets) or NOTHING,
    }


def verdict(result: Result, target: Target) -> str:
    ratio = result.ratio(target.over, target.measure)
    subject = f"{MEASURES[target.measure]}{target.over}"
    if ratio is None:
        return f"{subject} not measured"
    if result.misses(target):
        return f"**{subject} {times(ratio)} < {target.at_least:.2g}**"
    return f"{subject} {times(ratio)} ≥ {target.at_least:.2g}"


def times(ratio: float | None) -> str:
    return NOTHING if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}×"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def publish(results: list[Result], page: Path) -> None:
    """Replaces the block of `page` that belongs to each device in `results`."""
    text = page.read_text(encoding="utf-8")
    for device in {result.info["device"] for result in results}:
        start, end = f"<!-- {device} results -->", f"<!-- end of {device} results -->"
        if start not in text or end not in text:
            raise ValueError(f"{page} has no block from {start} to {end}")
        block = markdown([result for result in results if result.info["device"] == device])
        text = f"{text[: text.index(start)]}{start}\n\n{block}\n\n{text[text.index(end) :]}"
    page.write_text(text, encoding="utf-8")
