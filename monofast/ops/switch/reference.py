"""The sign switch in pure PyTorch, differentiable to any order.

It runs wherever no kernel does: on other devices, and under export, `torch.func` and
`create_graph=True`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.network.graph import Layer, Network, SignedColumns
from monofast.ops.backend import constant
from monofast.spec.tensors import acc_dtype


def output(network: Network, x: Tensor) -> Tensor:
    """Applies a network of sign switches, the first of which may be a signed layer."""
    layers = network.layers
    if network.signed is not None:
        (columns, log_scale), first = network.signed, layers.pop(0)
        x = F.linear(x, signed_weight(first.weight, log_scale, columns), first.bias)
    for layer in layers:
        x = _switch(layer, x)
    return x


def _switch(layer: Layer, x: Tensor) -> Tensor:
    weight, bias, activation = layer.weight, layer.bias, layer.activation
    # Unlike `abs` or a pair of clamps, this gives a weight of zero exactly the gradient of W⁺.
    minus = F.hardtanh(weight, -math.inf, 0.0)
    plus = weight - minus
    if activation.is_identity():
        return F.linear(x, plus - minus, bias)
    if layer.switch == "output":
        return activation.of(F.linear(x, plus, bias)) - activation.of(F.linear(x, minus, bias))
    return F.linear(activation.of(x), plus, bias) + F.linear(activation.of(-x), minus)


def signed_weight(weight: Tensor, log_scale: Tensor, columns: SignedColumns) -> Tensor:
    """Returns the matrix that a signed layer applies, as `SignedColumns` defines it."""
    signs = constant(columns.signs, weight.dtype, weight.device)
    gate = (log_scale.to(acc_dtype(log_scale.dtype)) * columns.rate + columns.offset).sigmoid()
    factor = torch.where(signs == 0, gate * columns.free_scale, gate * columns.constrained_scale)
    # Reflecting a weight, unlike `abs`, leaves it a gradient at zero.
    return (weight * torch.where(weight.detach() * signs < 0, -factor, factor)).to(weight.dtype)


def bias_for_gradient(weight: Tensor, bias: Tensor | None, wanted: bool) -> Tensor | None:
    """Stands in for a bias that was not saved, because no gradient depends on its value."""
    if wanted and bias is None:
        return weight.new_zeros(weight.shape[0], requires_grad=True)
    return bias
