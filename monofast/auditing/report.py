"""The results of an audit. Pickles name this module, so it must keep its path."""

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
    """Two inputs that differ in one feature, and whose outputs are in the wrong order.

    The outputs come from the audited model itself, so anyone can reproduce them.

    Attributes:
        output: The index of the output that violates the constraint.
        feature: The index of the feature in which the inputs differ.
        sign: The constraint's sign: +1 if the output must not fall, and -1 if it must not rise.
        x_low: The input with the lower value of the feature. It is a CPU tensor in the model's
            dtype, or a frame of one row if `x` has columns that are not numbers.
        x_high: The input with the higher value, in the same form.
        y_low: The model's output at `x_low`.
        y_high: The model's output at `x_high`.
        drop: How far the output moved the wrong way. It is always positive.
        pair: Both inputs, as two rows of the same kind of table as `x`.
        values: The feature's lower and higher value, as numbers or as labels.
        time: The time step at which two series differ, or None for single rows.
        output_time: The time step of the violating output, or None unless the model has an output
            for each step.

    Example:
        >>> def price(x):
        ...     return 10 * x[:, 0] - 15 * (x[:, 0] == 3)
        >>> bedrooms = torch.tensor([[1], [2], [3], [4]])
        >>> (worst,) = mf.audit(price, [+1], bedrooms, samples=256).counterexamples
        >>> worst.values, worst.drop
        ((2, 3), 5.0)
        >>> price(worst.pair).tolist()
        [20.0, 15.0]
    """

    output: int
    feature: int
    sign: int
    x_low: Any
    x_high: Any
    y_low: float
    y_high: float
    # These have defaults so that a pickle without them still opens.
    pair: Any = None
    values: tuple[Any, ...] = ()
    time: int | None = None
    output_time: int | None = None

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
    """The result of `audit`. Print it for a summary.

    Rates, bounds, steps and counts are tensors with one value for each of `constraints`.

    Attributes:
        ok: Whether the audit tested at least one constraint, and found no violating point, no
            counterexample and no NaN. This is evidence and not a proof. It is also the report's
            truth value, so `assert audit(...)` works.
        constraints: The audited constraints, each as `(output, feature, sign)`.
        feature_names: The name of each feature, or None if they have no names.
        rows: The number of rows in `x`, or of series.
        tested: The number of rows behind `data_rate`: those in which the feature is not blank.
        samples: The number of box points.
        data_rate: The fraction of the tested rows at which a step up the feature moves the output
            the wrong way. At the top of the feature's range, the step goes down.
        box_rate: The same fraction, of points drawn uniformly from the box.
        data_bound: An exact (Clopper-Pearson) 95% upper bound on the rate for new rows like these,
            for each constraint taken alone. It assumes independent rows that the model was not
            trained on.
        box_bound: The same bound, on the rate in the box.
        step: The main step that the rates were measured with, in the feature's units.
        box: The low and the high end of each feature's audited range.
        counterexamples: The worst `Counterexample` found for each constraint that has one.
        non_finite: An input for which the model returned NaN or infinity, in the form of a
            counterexample's `x_low`, or None. Such points count as violating.
        notes: What the audit assumed or left out, in sentences. Printing the report shows them.

    Example:
        >>> x = torch.linspace(0, 1, 100)[:, None]
        >>> print(mf.audit(torch.exp, [+1], x, feature_names=["dose"], samples=256))
        No violation found: 100 rows, 256 box points and a search.
        <BLANKLINE>
        feature   must       on rows      on box       worst drop
        dose      not fall   0% (2.95%)   0% (1.16%)   none found
        <BLANKLINE>
        Fractions of violating points, with 95% upper bounds in brackets.
        A search can miss a violation: this is evidence only.
    """

    constraints: tuple[Requirement, ...]
    feature_names: list[Any] | None
    rows: int
    samples: int
    data_rate: Tensor
    box_rate: Tensor
    data_bound: Tensor
    box_bound: Tensor
    step: Tensor
    box: tuple[Tensor, Tensor]
    counterexamples: list[Counterexample]
    non_finite: Any
    notes: list[str]
    curves: list[Curves] = field(repr=False)
    tested: Tensor = None  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in `tested` for older pickles, which come from audits that allowed no blanks."""
        everything = torch.full((len(state["constraints"]),), state["rows"], device="cpu")
        self.__dict__.update({"tested": everything, **state})

    @property
    def ok(self) -> bool:
        """Whether some constraint was tested and nothing was found."""
        found = self.counterexamples or self.data_rate.any() or self.box_rate.any()
        return bool(self.constraints) and not found and self.non_finite is None

    def __bool__(self) -> bool:
        """Returns `ok`, so that `assert audit(...)` cannot pass by accident."""
        return self.ok

    def counterexample(self, constraint: Requirement) -> Counterexample | None:
        """Returns the counterexample to one of `constraints`, if any was found."""
        matches = (c for c in self.counterexamples if (c.output, c.feature) == constraint[:2])
        return next(matches, None)

    def label(self, constraint: Requirement) -> str:
        """Returns the feature's name, with the output unless only the first one is constrained."""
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
            return "Nothing was audited: monotone constrains no feature. Give one a sign, +1 or -1."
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
        legend = f"Fractions of violating points, with {CONFIDENCE:.0%} upper bounds in brackets."
        caveat = ["A search can miss a violation: this is evidence only."] if self.ok else []
        head = f"{verdict}: {self.rows:,} rows, {self.samples:,} box points and a search."
        return "\n".join([head, "", *lines, "", legend, *details, *self.notes, *caveat])


def _rate(rate: float, bound: float) -> str:
    return f"{100 * rate:.3g}% ({100 * bound:.3g}%)"


def _at(time: int | None) -> str:
    return "" if time is None else f" at step {time}"


def _from_to(start: Any, end: Any) -> str:
    """Formats both values with enough digits to tell them apart."""
    if not isinstance(start, float):
        return f"from {start} to {end}"
    digits = next((n for n in range(4, 17) if f"{start:.{n - 1}g}" != f"{end:.{n - 1}g}"), 17)
    return f"from {start:.{digits}g} to {end:.{digits}g}"
