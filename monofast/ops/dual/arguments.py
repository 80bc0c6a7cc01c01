"""The groups of tensors and settings that the dual ops take. The binding reads them by name."""

from typing import NamedTuple

from torch import Tensor

from monofast.ops.dual.accumulator import AccumulatorLayout
from monofast.ops.index import ConstraintIndex

SOURCES = ("rows", "moved", "box")
"""The kinds of probe. A saved constraint records each by its position here."""


class ProbeSpace(NamedTuple):
    """Where the probes are drawn, and which of their columns are constrained."""

    box: Tensor  # [2, inputs]: low and high; +inf and -inf before any data
    pinned: Tensor  # [inputs]: the user gave this column's range, so the data leaves it alone
    counter: Tensor  # the seed and the number of steps
    features: Tensor  # this and the next two are copied from the `ConstraintIndex`
    columns: Tensor
    signs: Tensor


class Multipliers(NamedTuple):
    """What turns the hinges into the term. Each is `[sources, constraints]`."""

    mu: Tensor
    first_mu: Tensor
    t: Tensor


class LagrangianArgs(NamedTuple):
    """A constraint's state and settings, as one call of it sees them."""

    space: ProbeSpace
    multipliers: Multipliers
    output_scale: Tensor  # [2, outputs]: each output's centre and spread
    accumulator: Tensor
    layout: AccumulatorLayout
    constraints: ConstraintIndex
    sources: tuple[str, ...]
    n_probes: int
    alpha: float
    box_decay: float


class StepState(NamedTuple):
    """The tensors of a dual step. It updates all but the last three in place."""

    mu: Tensor
    first_mu: Tensor
    t: Tensor
    violation_rate: Tensor
    output_scale: Tensor
    box: Tensor
    counter: Tensor
    pinned: Tensor
    free: Tensor  # [inputs]: no constraint is on this column
    outputs: Tensor  # [constraints]: each one's column in `output_scale`


class StepSettings(NamedTuple):
    """The constraint's arguments that govern the dual step, with 0 for one that was not given."""

    alpha: float
    dual_lr: float
    t_given: float
    t_lr: float
