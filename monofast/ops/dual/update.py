"""The dual step, which moves `mu`, `t` and the box by what the accumulator has gathered."""

import torch
from torch import Tensor

from monofast.ops import backend
from monofast.ops.dual import reference
from monofast.ops.dual.accumulator import DualAccumulator
from monofast.ops.dual.arguments import StepSettings, StepState
from monofast.ops.dual.rule import default_rule


def dual_step(
    accumulator: DualAccumulator, state: StepState, settings: StepSettings, found_inf: Tensor | None
) -> None:
    """Commits the accumulator's final values to `state`, unless `found_inf` is set."""
    values = accumulator.values
    if found_inf is not None:
        found_inf = found_inf.to(values.device, torch.float32)
    arguments = values, accumulator.layout, state, settings, default_rule(settings.alpha), found_inf
    if backend.has_kernel("dual_step", values):
        backend.launch("dual_step", values, *arguments)
    else:
        reference.dual_step(*arguments)
