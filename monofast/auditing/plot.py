"""Draws an audit's response curves."""

import math
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from monofast.auditing.report import AuditReport

try:
    from matplotlib import pyplot
except ModuleNotFoundError as error:
    raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

ROW, WRONG, WORST = "#8fa8bf", "#d62728", "black"


def draw(report: "AuditReport", path: str | PathLike[str] | None, max_panels: int) -> Figure:
    if not report.constraints:
        raise ValueError("there is nothing to plot: monotone constrains no feature")
    if max_panels < 1:
        raise ValueError(f"max_panels must be at least 1, got {max_panels}")
    total = len(report.constraints)
    clean = [report.counterexample(constraint) is None for constraint in report.constraints]
    shown = sorted(range(total), key=clean.__getitem__)[:max_panels]
    rows = math.ceil(len(shown) / 4)
    columns = math.ceil(len(shown) / rows)
    size = (max(3.1 * columns, 5.5), 2.6 * rows + 0.5)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for panel, index in enumerate(shown, start=1):
        _draw_constraint(figure.add_subplot(rows, columns, panel), report, index)
    figure.supylabel("output", fontsize="medium")
    if len(shown) < total:
        figure.suptitle(f"{len(shown)} of {total} constraints")
    key = [
        Line2D([], [], color=ROW, label="through a row"),
        Line2D([], [], color=WRONG, label="wrong way"),
        Line2D([], [], color=WORST, marker="o", markerfacecolor=WRONG, label="worst pair"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
    if path is not None:
        figure.savefig(path)
    return figure


def _draw_constraint(axes: Axes, report: "AuditReport", index: int) -> None:
    constraint = report.constraints[index]
    curves = report.curves[index]
    positions, values, wrong = (t.numpy() for t in (curves.positions, curves.values, curves.wrong))
    lines = axes.plot(positions, values.T, color=ROW, linewidth=0.7)
    vertices = np.stack(np.broadcast_arrays(positions, values), axis=-1)
    stretches = np.stack([vertices[:, :-1], vertices[:, 1:]], axis=2)[wrong]
    axes.add_collection(LineCollection(list(stretches), colors=WRONG, linewidths=1.3, zorder=3))
    example = report.counterexample(constraint)
    if example is not None:
        lines[-1].set(color=WORST, linewidth=1.3)
        ends = curves.marks or example.values
        axes.scatter(ends, [example.y_low, example.y_high], c=WRONG, edgecolors=WORST, zorder=4)
    if curves.labels is not None:
        stride = math.ceil(len(positions) / 6)
        axes.set_xticks(positions[::stride], curves.labels[::stride], parse_math=False)
    must = "must not fall" if constraint.sign > 0 else "must not rise"
    axes.set_xlabel(report.label(constraint), parse_math=False)
    axes.set_title(f"{must}: {report.data_rate[index]:.1%} of rows violate", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
