"""The README's speed chart."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.results import Result

USUAL = {"cooper": "Cooper", "autograd": "autograd", "published": "the published form"}
"""The baselines in common use. A case is compared with the first of these that it measured."""


def draw(results: list[Result], path: Path) -> None:
    """Draws two bars for each of `results`, grouped by their headlines."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.info["headline"], []).append(result)
    figure = Figure(
        figsize=(8, 1.3 + 0.36 * len(results) + 0.3 * len(groups)), layout="constrained"
    )
    heights = [len(group) for group in groups.values()]
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (headline, group) in zip(panels, groups.items(), strict=True):
        usual = next(name for name in USUAL if name in group[0].rivals)
        for offset, over, label, colour in (
            (-0.2, usual, "over the usual way", "#9ec5e8"),
            (0.2, "fastest", "over the fastest baseline", "#1b5e9e"),
        ):
            places = [place + offset for place in range(len(group))]
            bars = axes.barh(places, [r.ratio(over) for r in group], 0.4, color=colour, label=label)
            axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
        labels = [f"{result.shape}, {result.info['rows']} rows" for result in group]
        axes.set_yticks(range(len(group)), labels, fontsize=9)
        axes.set_ylim(len(group) - 0.5, -0.5)
        title = f"{headline} (usual way: {USUAL[usual]})"
        axes.set_title(title, loc="left", fontsize=10, weight="bold")
        axes.axvline(1, color="0.3", linewidth=0.8, linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.08)
    panels[-1].set_xlabel(f"monofast's speed-up, backward pass included\n{results[0].machine}")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
