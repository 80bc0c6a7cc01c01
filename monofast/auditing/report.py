"""What an audit found."""

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from monofast.spec.monotone import Requirement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIDENCE = 0.95


@dataclass(frozen=True, eq=False)
class Counterexample:
    """Two inputs that differ in one feature, for which the model returned the wrong order."""

    output: int
    feature: int
    sign: int
    x_low: Any
    """The input with the lower value of the feature: a CPU tensor in the model's dtype or, if `x`
    has columns that are not numbers, a frame of one row."""
    x_high: Any
    y_low: float
    """The model's output at `x_low`."""
    y_high: float
    # These have defaults so that a pickle without them still opens.
    pair: Any = None
    """Both inputs, as two rows of the same kind of table as `x`."""
    values: tuple[Any, ...] = ()
    """The feature's lower and higher value, as numbers or as labels."""
    time: int | None = None
    """In a series, the step at which the feature differs."""
    output_time: int | None = None
    """The step of the output that went wrong, if the model has an output for each step."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "values" not in state:
            pair = torch.stack([state["x_low"], state["x_high"]])
            state = {**state, "pair": pair, "values": tuple(pair[:, state["feature"]].tolist())}
        self.__dict__.update(state)

    @property
    def drop(self) -> float:
        """How far the output moved the wrong way; always positive."""
        return self.sign * (self.y_low - self.y_high)


class Curves(NamedTuple):
    """One constraint's output along its feature, through a few rows and its counterexample."""

    positions: Tensor
    values: Tensor
    """`[curves, positions]`; the counterexample's curve, if there is one, comes last."""
    wrong: Tensor
    """`[curves, positions - 1]`: the stretches that go the wrong way."""
    marks: list[float] | None = None
    """The counterexample's two positions."""
    labels: list[str] | None = None
    """The name of each position, for a feature whose levels are not numbers."""


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport:
    """The result of `audit`. Rates, bounds and steps are tensors with one value per constraint."""

    constraints: tuple[Requirement, ...]
    feature_names: list[Any] | None
    rows: int
    samples: int
    data_rate: Tensor
    """The share of the tested rows at which a step in the feature goes the wrong way."""
    box_rate: Tensor
    """The same share, of points drawn uniformly from the box."""
    data_bound: Tensor
    """An upper bound on the rate for new rows like these, at 95% confidence."""
    box_bound: Tensor
    step: Tensor
    """The step behind the rates, in the feature's units."""
    box: tuple[Tensor, Tensor]
    counterexamples: list[Counterexample]
    """The worst one found for each constraint that has any."""
    non_finite: Any
    """An input for which the model returned NaN or infinity, in the form of `x_low`; or None."""
    notes: list[str]
    curves: list[Curves] = field(repr=False)
    tested: Tensor = None  # type: ignore[assignment]
    """The number of rows behind `data_rate`: those in which the feature is not blank."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that was pickled without `tested` had no blanks."""
        everything = torch.full((len(state["constraints"]),), state["rows"], device="cpu")
        self.__dict__.update({"tested": everything, **state})

    @property
    def ok(self) -> bool:
        """Whether some constraint was tested and nothing was found."""
        found = self.counterexamples or self.data_rate.any() or self.box_rate.any()
        return bool(self.constraints) and not found and self.non_finite is None

    def __bool__(self) -> bool:
        """So that `assert audit(...)` cannot pass by accident."""
        return self.ok

    def counterexample(self, constraint: Requirement) -> Counterexample | None:
        """The counterexample to one of `constraints`, if any was found."""
        matches = (c for c in self.counterexamples if (c.output, c.feature) == constraint[:2])
        return next(matches, None)

    def label(self, constraint: Requirement) -> str:
        """The feature's name, and the output where more than the first is constrained."""
        output, feature, _ = constraint
        name = feature if self.feature_names is None else self.feature_names[feature]
        text = f"x[{name}]" if isinstance(name, int) else str(name)
        several = self.constraints[-1].output > 0
        return f"{text} -> y[{output}]" if several else text

    def plot(self, path: str | PathLike[str] | None = None, *, max_panels: int = 24) -> "Figure":
        """Draws each constraint's response curves, violated ones first, and saves to `path`.

        Args:
            path: A file to save the figure to.
            max_panels: The most constraints to draw.

        Returns:
            The matplotlib figure.

        Raises:
            ImportError: If matplotlib is not installed.
            ValueError: If there is nothing to draw.
        """
        from monofast.auditing.plot import draw  # matplotlib is optional

        return draw(self, path, max_panels)

    def __repr__(self) -> str:
        if not self.constraints:
            return "Nothing was audited: monotone constrains no feature."
        table = [["feature", "must", "on rows", "on box", "worst drop"]]
        details = []
        for index, constraint in enumerate(self.constraints):
            example = self.counterexample(constraint)
            table.append(
                [
                    self.label(constraint),
                    "not fall" if constraint.sign > 0 else "not rise",
                    _rate(self.data_rate[index].item(), self.data_bound[index].item()),
                    _rate(self.box_rate[index].item(), self.box_bound[index].item()),
                    "none found" if example is None else f"{example.drop:.3g}",
                ]
            )
            if example is not None:
                details.append(
                    f"{self.label(constraint)}{_at(example.time)} {_from_to(*example.values)} "
                    f"takes the output{_at(example.output_time)} "
                    f"{_from_to(example.y_low, example.y_high)}"
                )
        if self.non_finite is not None:
            details.append("The model returned NaN or infinity; .non_finite is such an input.")
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        verdict = "No violation found" if self.ok else "Violations found"
        legend = f"Shares of violating points, with {CONFIDENCE:.0%} upper bounds in brackets."
        caveat = ["A search can miss a violation: this is evidence only."] if self.ok else []
        head = f"{verdict}: {self.rows:,} rows, {self.samples:,} box points and a search."
        return "\n".join([head, "", *lines, "", legend, *details, *self.notes, *caveat])


def _rate(rate: float, bound: float) -> str:
    return f"{100 * rate:.3g}% ({100 * bound:.3g}%)"


def _at(time: int | None) -> str:
    return "" if time is None else f" at step {time}"


def _from_to(start: Any, end: Any) -> str:
    """Both values, with enough digits to tell them apart."""
    if not isinstance(start, float):
        return f"from {start} to {end}"
    digits = next((n for n in range(4, 17) if f"{start:.{n - 1}g}" != f"{end:.{n - 1}g}"), 17)
    return f"from {start:.{digits}g} to {end:.{digits}g}"
