"""The network inside a `SwitchMLP`: a layer with signed weights, and then sign switches."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monofast.layers.record import decode, encode
from monofast.layers.switch_layer import SwitchLayer, blank_like
from monofast.layers.switch_linear import SwitchLinear
from monofast.network import capture, guards
from monofast.network.activations import IDENTITY, Activation
from monofast.network.graph import Network, SignedColumns
from monofast.ops.mlp.forward import network_output
from monofast.ops.switch import stack
from monofast.ops.switch.reference import signed_weight

# A feature's scale starts at 1, and grows as exp(_SCALE_RATE * log_scale) up to _MOST_SCALE.
_SCALE_RATE, _MOST_SCALE = 5.0, 1000.0
# The weights of n free features are scaled by this over √n.
_FREE_SCALE = 0.4


@capture.layer
class SignedLinear(SwitchLayer):
    """A linear layer whose weights have the sign of their column, or any sign where that is 0.

    Adam moves every parameter at about the same pace, and two factors on each column correct that.
    A learned scale lets a feature whose values are mostly tiny, as skewed ones are once scaled to
    [0, 1], reach the weights it needs. A fixed factor keeps many free features from fitting the
    noise before a few constrained ones have fitted the signal.

    `response` is the initial slope of a unit with respect to a lone constrained feature. The
    state dict records `feature_names`, and does not load into a layer that has other names.
    """

    feature_names: tuple[str, ...] = ()  # also for a layer that was pickled without them

    def __init__(
        self,
        signs: tuple[int, ...],
        out_features: int,
        response: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        feature_names: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        if feature_names is not None:
            self.feature_names = tuple(map(str, feature_names))
        self.in_features, self.out_features = len(signs), out_features
        free_scale = _MOST_SCALE * _FREE_SCALE / max(signs.count(0), 1) ** 0.5
        self._columns = SignedColumns(
            signs, _SCALE_RATE, -math.log(_MOST_SCALE - 1), _MOST_SCALE, free_scale
        )
        self._response = response
        weight = torch.empty((out_features, len(signs)), device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_empty(out_features))
        # Each feature's log-scale. Saved state dicts call it `gain`, so the name stays.
        self.gain = nn.Parameter(weight.new_empty(len(signs)))
        self.reset_parameters()

    def _first_values(self) -> dict[str, Tensor]:
        signs = self._columns.signs
        free = signs.count(0)
        constrained = self.in_features - free
        # Constrained features add up, by their number if correlated and by its root if not.
        size = self._response * max(constrained, 1) ** -0.75
        # Free ones start faint, unless they are all there is. Any fainter, and training would stall
        # on the linear fit.
        faint = (max(0.35, max(free, 1) ** -0.5) if constrained else 3.0) / _FREE_SCALE
        noise = blank_like(self.weight).uniform_(-1, 1)
        centres = noise.new_tensor([sign * size for sign in signs])
        radii = noise.new_tensor([size if sign else faint for sign in signs])
        return {
            "weight": noise * radii + centres,
            "bias": blank_like(self.bias).uniform_(-1, 1) * self.in_features**-0.5,
            "gain": blank_like(self.gain).zero_(),
        }

    def _digest(self) -> str:
        if not self.feature_names:
            return ""
        return hashlib.sha256(json.dumps(self.feature_names).encode()).hexdigest()[:32]

    def _record(self) -> np.ndarray:
        return encode(self._digest())

    def _conflict(self, saved: np.ndarray) -> str | None:
        if not self.feature_names or decode(saved) in ("", self._digest()):
            return None
        return (
            f"was saved with feature_names other than {[*self.feature_names]}, or in another order"
        )

    def signed_weight(self) -> Tensor:
        """The matrix that multiplies the input."""
        return signed_weight(self.weight, self.gain, self._columns)

    def forward(self, input: Tensor) -> Tensor:
        network = Network([self.signed_weight(), self.bias], [IDENTITY])
        return network_output(network, input, at_any_size=True)

    def formula(self) -> tuple[Activation, None, tuple[SignedColumns, Tensor]]:
        return IDENTITY, None, (self._columns, self.gain)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


_STACKABLE = frozenset([SignedLinear, SwitchLinear])


@capture.container
class Tower(nn.Sequential):
    """An `nn.Sequential` that runs a `SignedLinear` and its `SwitchLinear`s as one op."""

    def forward(self, input: Tensor) -> Tensor:
        output = self._as_one_op(input)
        return super().forward(input) if output is None else output

    def _as_one_op(self, input: Tensor) -> Tensor | None:
        """Returns None if the layers must be called: one is hooked or wrapped, or has no kernel."""
        network, _, reason = capture.match_layers([*self], _STACKABLE, False)
        if reason is not None or guards.has_global_hooks():
            return None
        return stack.run_if_supported(network, input)
