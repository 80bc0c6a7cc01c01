"""The sign switch as published, and a plain layer, which bounds how fast a switch can be."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


def input_switch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Algorithm 1 of Sartor, Sinigaglia and Susto, with the bias folded into a product."""
    plus, minus = weight.clamp(min=0), weight.clamp(max=0)
    return F.linear(activation(x), plus, bias) + F.linear(activation(-x), minus)


def output_switch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    plus, minus = weight.clamp(min=0), weight.clamp(max=0)
    return activation(F.linear(x, plus, bias)) - activation(F.linear(x, minus, bias))


def plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Applies one dense product and one activation, which is not monotone."""
    return activation(F.linear(x, weight, bias))


PUBLISHED = {"input": input_switch, "output": output_switch}
