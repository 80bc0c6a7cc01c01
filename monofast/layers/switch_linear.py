"""The sign switch as a module."""

import torch
from torch import Tensor, nn

from monofast.layers.switch_init import paired_
from monofast.ops.switch import is_on_output, switch_linear
from monofast.ops.switch_activation import read_activation


class SwitchLinear(nn.Module):
    """A layer that never decreases in any input, with the parameters of an `nn.Linear`.

    `switch="input"` computes `W⁺σ(x) + W⁻σ(−x) + b` and `"output"` `σ(W⁺x + b) − σ(W⁻x + b)`;
    see `switch_linear`. The activation is part of the layer, so stack these with none between.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: str | nn.Module = "relu",
        switch: str = "input",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if size < 0:
                raise ValueError(f"{name} must not be negative, got {size}")
        if isinstance(bias, (str, nn.Module)):  # it would count as True, and leave ReLU in place
            raise TypeError(f"bias must be True or False, got {bias!r}; pass that as activation=")
        self.in_features, self.out_features = in_features, out_features
        self.activation, self.switch = read_activation(activation), switch
        is_on_output(switch, self.activation)
        weight = torch.empty((out_features, in_features), device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        activation = read_activation(self.activation)
        paired_(self.weight, self.bias, activation, is_on_output(self.switch, activation))

    def forward(self, input: Tensor) -> Tensor:
        return switch_linear(input, self.weight, self.bias, self.activation, self.switch)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activation={read_activation(self.activation).name}, "
            f"switch={self.switch}"
        )
