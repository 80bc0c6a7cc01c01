"""The sign switch in pure PyTorch, differentiable to any order.

It runs wherever no kernel does: on other devices, and under export, `torch.func` and
`create_graph=True`.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops.backend import constant
from monofast.ops.engine import real_dtype
from monofast.ops.switch_activation import Activation


def switch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, on_output: bool
) -> Tensor:
    # Unlike `abs` or a pair of clamps, this gives a weight of zero exactly the gradient of W⁺.
    minus = F.hardtanh(weight, -math.inf, 0.0)
    plus = weight - minus
    if activation.is_identity():
        return F.linear(x, plus - minus, bias)
    if on_output:
        return activation.of(F.linear(x, plus, bias)) - activation.of(F.linear(x, minus, bias))
    return F.linear(activation.of(x), plus, bias) + F.linear(activation.of(-x), minus)


class Columns(NamedTuple):
    """What `signed_weight` does to each column of a matrix."""

    signs: tuple[int, ...]
    rate: float
    offset: float
    constrained_scale: float
    free_scale: float  # for a sign of 0


def signed_weight(weight: Tensor, gain: Tensor, columns: Columns) -> Tensor:
    """`weight` with its column's sign, if any, times `scale * sigmoid(offset + rate * gain)`."""
    signs = constant(columns.signs, weight.dtype, weight.device)
    share = (gain.to(real_dtype(gain.dtype)) * columns.rate + columns.offset).sigmoid()
    factor = torch.where(signs == 0, share * columns.free_scale, share * columns.constrained_scale)
    # Reflecting a weight, unlike `abs`, leaves it a gradient at zero.
    return (weight * torch.where(weight.detach() * signs < 0, -factor, factor)).to(weight.dtype)
