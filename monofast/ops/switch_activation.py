"""The activations that a sign switch may use: those known never to decrease."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# `Family` in csrc/jobs/switch_activation.h, which gives each one's formula.
RELU, LEAKY, ELU, SOFTPLUS, TANH, SIGMOID = range(6)

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# PyTorch's softplus steps down by about exp(-threshold) where it turns linear. Its default counts
# as the smooth function, and at 40 the step is too small for float64.
_LEAST_THRESHOLD, _SMOOTH_THRESHOLD = 20.0, 40.0


class Activation(NamedTuple):
    """A checked activation, in the form that the kernels read."""

    name: str
    family: int
    shape: tuple[float, float, float] = (1.0, 0.0, 1.0)  # scale, leak, rate

    def is_identity(self) -> bool:
        return self.family == LEAKY and self.shape[1] == 1

    def of(self, z: Tensor) -> Tensor:
        scale, leak, rate = self.shape
        if self.family == RELU:
            return F.relu(z)
        if self.family == LEAKY:
            return F.leaky_relu(z, leak)
        if self.family == ELU:
            if scale != 1:
                return F.selu(z)
            return F.elu(z, leak) if rate == 1 else F.celu(z, leak)
        if self.family == SOFTPLUS:
            return F.softplus(z, rate, _SMOOTH_THRESHOLD)
        return torch.tanh(z) if self.family == TANH else torch.sigmoid(z)


def read_activation(activation: Any) -> Activation:
    """The activation that a name or a torch module stands for; raises unless it is monotone."""
    if isinstance(activation, str):
        found = _BY_NAME.get(activation) or _BY_NAME.get(activation.lower())
        if found is not None:
            return found
        name = activation
    elif isinstance(activation, Activation):
        name, _, (scale, leak, rate) = activation
        if scale > 0 and leak >= 0 and rate > 0:
            return activation
    elif isinstance(activation, nn.Module):
        read = _BY_TYPE.get(type(activation))  # a subclass may compute anything
        if read is not None:
            return read(activation)
        name = type(activation).__name__
    else:
        raise TypeError(
            f"activation must be a name such as 'relu' or a module such as nn.ReLU(), "
            f"got {activation!r}"
        )
    reason = _REASONS.get(name.lower(), "is not known to be non-decreasing")
    raise ValueError(
        f"activation {name!r} {reason}, so the layer would not be guaranteed monotone; "
        f"use one of {', '.join(_BY_NAME)}"
    )


def _number(module: nn.Module, name: str, *, may_be_zero: bool = False) -> float:
    value = float(getattr(module, name))
    if not (0 < value < math.inf or (may_be_zero and value == 0)):
        needed = "at least 0" if may_be_zero else "positive"
        raise ValueError(
            f"activation {type(module).__name__} has {name}={value}; it must be finite and "
            f"{needed} for the layer to be guaranteed monotone"
        )
    return value


def _leaky_relu(module: nn.LeakyReLU) -> Activation:
    leak = _number(module, "negative_slope", may_be_zero=True)
    return Activation(f"leaky_relu({leak})", LEAKY if leak else RELU, (1.0, leak, 1.0))


def _elu(module: nn.ELU) -> Activation:
    alpha = _number(module, "alpha", may_be_zero=True)
    return Activation(f"elu({alpha})", ELU, (1.0, alpha, 1.0))


def _celu(module: nn.CELU) -> Activation:
    alpha = _number(module, "alpha")
    return Activation(f"celu({alpha})", ELU, (1.0, alpha, 1 / alpha))


def _softplus(module: nn.Softplus) -> Activation:
    beta = _number(module, "beta")
    if not module.threshold >= _LEAST_THRESHOLD:
        raise ValueError(
            f"activation Softplus has threshold={module.threshold}, where it steps down and so is "
            f"not monotone; use a threshold of at least {_LEAST_THRESHOLD:g}"
        )
    return Activation(f"softplus({beta})", SOFTPLUS, (1.0, 0.0, beta))


_BY_NAME = {
    activation.name: activation
    for activation in [
        Activation("identity", LEAKY, (1.0, 1.0, 1.0)),
        Activation("relu", RELU),
        Activation("leaky_relu", LEAKY, (1.0, 0.01, 1.0)),
        Activation("elu", ELU, (1.0, 1.0, 1.0)),
        Activation("celu", ELU, (1.0, 1.0, 1.0)),
        Activation("selu", ELU, (_SELU_SCALE, _SELU_SCALE * _SELU_ALPHA, 1.0)),
        Activation("softplus", SOFTPLUS),
        Activation("tanh", TANH),
        Activation("sigmoid", SIGMOID),
    ]
}
_BY_TYPE: dict[type, Callable[[Any], Activation]] = {
    nn.Identity: lambda _: _BY_NAME["identity"],
    nn.ReLU: lambda _: _BY_NAME["relu"],
    nn.LeakyReLU: _leaky_relu,
    nn.ELU: _elu,
    nn.CELU: _celu,
    nn.SELU: lambda _: _BY_NAME["selu"],
    nn.Softplus: _softplus,
    nn.Tanh: lambda _: _BY_NAME["tanh"],
    nn.Sigmoid: lambda _: _BY_NAME["sigmoid"],
}
_REASONS = {
    **dict.fromkeys(
        ["silu", "swish", "gelu", "mish", "hardswish"], "decreases over part of the negative axis"
    ),
    "prelu": "can learn a negative slope",
}
