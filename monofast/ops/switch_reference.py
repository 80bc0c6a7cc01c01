"""The sign switch in pure PyTorch, differentiable to any order.

It runs wherever no kernel does: on other devices, and under export, `torch.func` and
`create_graph=True`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops.switch_activation import Activation


def switch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, on_output: bool
) -> Tensor:
    # Unlike `abs` or a pair of clamps, this gives a weight of zero exactly the gradient of W⁺.
    negative = weight < 0
    if activation.is_identity():
        return F.linear(x, torch.where(negative, -weight, weight), bias)
    plus, minus = weight.masked_fill(negative, 0), weight.masked_fill(~negative, 0)
    if on_output:
        return activation.of(F.linear(x, plus, bias)) - activation.of(F.linear(x, minus, bias))
    return F.linear(activation.of(x), plus, bias) + F.linear(activation.of(-x), minus)
