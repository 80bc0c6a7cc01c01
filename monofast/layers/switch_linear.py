"""The sign switch as a module."""

import numpy as np
import torch
from torch import Tensor, nn

from monofast.layers.record import decode, encode
from monofast.layers.switch_init import paired_
from monofast.layers.switch_layer import SwitchLayer, blank_like
from monofast.network import capture
from monofast.network.activations import Activation
from monofast.ops.switch.arguments import read_activation, read_side
from monofast.ops.switch.linear import switch_linear


@capture.layer
class SwitchLinear(SwitchLayer):
    """A layer that never decreases in any input, with the parameters of an `nn.Linear`.

    It computes `switch_linear`. The activation is part of the layer, so stack these layers with
    nothing between them. The state dict records the activation and the switch, and refuses to load
    into a layer that has others.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether the layer has a bias.
        activation: σ, as a torch module or as one of the names "identity", "relu", "leaky_relu",
            "elu", "celu", "selu", "softplus", "tanh" and "sigmoid".
        switch: Which side is activated, "input" or "output".
        device: Where the parameters are created.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a size is negative, or the activation may decrease, as GELU does.

    Example:
        >>> layer, x = mf.SwitchLinear(4, 8, activation="elu"), torch.randn(100, 4)
        >>> bool((layer(x + 1) >= layer(x)).all())
        True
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
        read_side(switch, self.activation)
        weight = torch.empty((out_features, in_features), device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def _first_values(self) -> dict[str, Tensor]:
        activation = read_activation(self.activation)
        weight, bias = blank_like(self.weight), None if self.bias is None else blank_like(self.bias)
        paired_(weight, bias, activation, read_side(self.switch, activation) == "output")
        return {"weight": weight} if bias is None else {"weight": weight, "bias": bias}

    def _formula_text(self) -> str:
        activation, side, _ = self.formula()
        return f"{_saved_name(activation)} {side}"

    def _record(self) -> np.ndarray:
        return encode(self._formula_text())

    def _conflict(self, saved: np.ndarray) -> str | None:
        found, own = decode(saved), self._formula_text()
        if found in ("", own):
            return None
        found, own = (f"activation={text.replace(' ', ', switch=')}" for text in (found, own))
        return f"was saved with {found}, but this one has {own}"

    def forward(self, input: Tensor) -> Tensor:
        return switch_linear(input, self.weight, self.bias, self.activation, self.switch)

    def formula(self) -> tuple[Activation, str, None]:
        activation = read_activation(self.activation)
        return activation, read_side(self.switch, activation), None

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activation={read_activation(self.activation).label}, "
            f"switch={self.switch}"
        )


def _saved_name(activation: Activation) -> str:
    """Returns one name for each function, however it was spelled. Checkpoints hold these names."""
    if not activation.settings:
        return activation.name
    name, setting = activation.name, activation.settings[0]
    return f"{'elu' if (name, setting) == ('celu', 1) else name}({setting:g})"
