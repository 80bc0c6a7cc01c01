"""The sign switch on the vendor's matrix product, with the element-wise work around it fused.

W⁺ and W⁻ are laid side by side, so each pass is one product of twice the size. The two functions
take and give what the fused kernels in `switch.py` do.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops import backend
from monofast.ops.reference import full_precision

# `Stage` in csrc/jobs/switch.h. The first three give a pair, a matrix of twice the width.
SPLIT_WEIGHT, ACTIVATE_INPUT, OUTPUT_GRADIENT = range(3)
WEIGHT_GRADIENT, INPUT_GRADIENT, ACTIVATE_OUTPUT = range(3, 6)


@backend.registered()
def switch_stage(
    stage: int, family: int, shape: Sequence[float], single: Tensor | None, pair: Tensor | None
) -> Tensor:
    like = pair if single is None else single
    assert like is not None
    cols = like.shape[1] // 2 if single is None else like.shape[1]
    result = like.new_empty((like.shape[0], 2 * cols if stage <= OUTPUT_GRADIENT else cols))
    backend.launch("switch_stage", like, stage, family, shape, single, pair, result)
    return result


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    family: int,
    shape: Sequence[float],
    on_output: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and what backward needs besides the arguments."""
    halves = _split(weight, family, shape, on_output)
    if not on_output:
        return F.linear(switch_stage(ACTIVATE_INPUT, family, shape, x, None), halves, bias), None
    z = F.linear(x, halves, None if bias is None else bias.repeat(2))
    return switch_stage(ACTIVATE_OUTPUT, family, shape, None, z), z


def backward(
    upstream: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    family: int,
    shape: Sequence[float],
    on_output: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted ones among the gradients of `x`, `weight` and `bias`."""

    def run(stage: int, single: Tensor, pair: Tensor | None = None) -> Tensor:
        return switch_stage(stage, family, shape, single, pair)

    if on_output:
        upstream = run(OUTPUT_GRADIENT, upstream, saved)
    grads = []
    with full_precision(x):  # the caller of `backward()` may have autocast on
        if wanted[0]:
            below = torch.mm(upstream, _split(weight, family, shape, on_output))
            grads.append(below if on_output else run(INPUT_GRADIENT, x, below))
        if wanted[1]:
            halves = torch.mm(upstream.T, x if on_output else run(ACTIVATE_INPUT, x))
            signs = weight.reshape(1, -1) if on_output else weight
            grads.append(run(WEIGHT_GRADIENT, signs, halves).view(weight.shape))
    if wanted[2]:
        grads.append(upstream.reshape(-1, weight.shape[0]).sum(0))
    return grads


def _split(weight: Tensor, family: int, shape: Sequence[float], on_output: bool) -> Tensor:
    """W⁺ above W⁻ for a switch on the output, and beside it for one on the input."""
    if not on_output:
        return switch_stage(SPLIT_WEIGHT, family, shape, weight, None)
    halves = switch_stage(SPLIT_WEIGHT, family, shape, weight.reshape(1, -1), None)
    return halves.view(-1, weight.shape[1])
