"""A list of constraints in the form that the kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.ops.backend import constant
from monofast.ops.engine import real_dtype
from monofast.spec import Constraint


class Table(NamedTuple):
    """Where each constraint lies in the Jacobian `[outputs, len(features)]`."""

    features: Tensor  # the constrained columns, ascending
    slots: Tensor  # per partial: its constraint, or -1
    positions: Tensor  # per constraint: its partial
    columns: Tensor  # per constraint: its feature
    signs: Tensor  # per constraint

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
            constant(tuple(features), torch.int32, device),
            constant(tuple(slots), torch.int32, device),
            constant(tuple(positions), torch.int32, device),
            constant(tuple(columns), torch.int32, device),
            constant(tuple([sign for _, _, sign in constraints]), real_dtype(dtype), device),
        )
