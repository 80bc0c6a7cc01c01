"""A list of constraints in the form that the kernels read."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monofast.ops import backend
from monofast.ops.engine import real_dtype
from monofast.spec import Constraint, Monotone, parse_monotone


class Table(NamedTuple):
    """Where each constraint lies in the Jacobian `[outputs, len(features)]`."""

    features: Tensor  # the constrained columns, ascending
    slots: Tensor  # per partial: its constraint, or -1
    positions: Tensor  # per constraint: its partial
    columns: Tensor  # per constraint: its feature
    signs: Tensor  # per constraint
    n_features: int
    n_constraints: int

    @staticmethod
    def of(
        constraints: Sequence[Constraint], outputs: int, dtype: torch.dtype, device: torch.device
    ) -> "Table":
        columns = [constraint.feature for constraint in constraints]
        features = sorted(set(columns))
        place = {feature: i for i, feature in enumerate(features)}
        positions = [output * len(features) + place[feature] for output, feature, _ in constraints]
        slots = [-1] * (outputs * len(features))
        for slot, position in enumerate(positions):
            slots[position] = slot
        return Table(
            backend.constant(tuple(features), torch.int32, device),
            backend.constant(tuple(slots), torch.int32, device),
            backend.constant(tuple(positions), torch.int32, device),
            backend.constant(tuple(columns), torch.int32, device),
            backend.constant(
                tuple([sign for _, _, sign in constraints]), real_dtype(dtype), device
            ),
            len(features),
            len(constraints),
        )


def read_table(
    monotone: Monotone, x: Tensor, widths: Sequence[int], feature_names: Sequence[Any] | None = None
) -> Table:
    """The table for the argument `monotone` on the rows `x` and a network of these widths."""
    inputs, outputs = widths[0], widths[-1]
    if feature_names is None and not backend.is_traced():
        try:  # parsing costs as much as a small kernel, so the usual forms are remembered
            if type(monotone) is dict:
                return _remembered(dict, (*monotone.items(),), inputs, outputs, x.dtype, x.device)
            if type(monotone) is list or type(monotone) is tuple:
                return _remembered(list, (*monotone,), inputs, outputs, x.dtype, x.device)
        except TypeError:  # unhashable, as a matrix is, or wrong, which the parser will say again
            pass
    constraints = parse_monotone(monotone, inputs, outputs, feature_names)
    return Table.of(constraints, outputs, x.dtype, x.device)


@functools.lru_cache(maxsize=256)
def _remembered(
    form: type,
    items: tuple[Any, ...],
    features: int,
    outputs: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Table:
    return Table.of(parse_monotone(form(items), features, outputs), outputs, dtype, device)
