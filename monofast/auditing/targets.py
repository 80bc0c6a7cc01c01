"""Says which columns and outputs each constraint covers."""

from typing import NamedTuple

import torch
from torch import Tensor

from monofast.auditing.data import Rows
from monofast.spec.monotone import Monotone, Requirement, declared_sizes, parse_monotone


class Target(NamedTuple):
    """A constraint, with its column and its flattened output at each time step."""

    constraint: Requirement
    columns: Tensor
    outputs: Tensor


def read_targets(monotone: Monotone, rows: Rows, output_shape: tuple[int, ...]) -> list[Target]:
    steps, outputs = (1, 1, *output_shape)[-2:]
    per_step = len(rows.row_shape) > 1 and output_shape == (rows.steps,)
    if per_step and declared_sizes(monotone)[1] != rows.steps:
        steps, outputs = outputs, 1
    first_columns = rows.features * torch.arange(rows.steps, device="cpu")
    first_outputs = outputs * torch.arange(steps, device="cpu")
    return [
        Target(constraint, first_columns + constraint.feature, first_outputs + constraint.output)
        for constraint in parse_monotone(monotone, rows.features, outputs, rows.names)
    ]
