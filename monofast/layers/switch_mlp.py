"""A network that is monotone by construction."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monofast.layers.record import Recorded
from monofast.layers.switch_init import correlated_gain
from monofast.layers.switch_linear import SwitchLinear
from monofast.layers.switch_tower import SignedLinear, Tower
from monofast.ops.backend import constant
from monofast.ops.switch.arguments import read_activation, read_side
from monofast.spec.checks import integer
from monofast.spec.monotone import Monotone, declared_sizes, parse_monotone
from monofast.spec.tensors import check_floating

# Smooth, which generalises better than ReLU, yet bent enough to leave the linear fit quickly.
_ACTIVATION = nn.CELU(0.25)


class SwitchMLP(Recorded):
    """A network that follows the signs in `monotone` for every value of its parameters.

    It needs no constraint and no special optimizer. The state dict records the signs, the
    activation, the switch and any feature names, and refuses to load into a model that has others.

    Args:
        monotone: The sign of each feature. A dict needs `in_features` or `feature_names`.
        hidden: The widths of the hidden layers. With none, the model is linear.
        out_features: The size of the output's last dimension.
        in_features: The number of features, if the other arguments do not give it.
        feature_names: The name of each column.
        activation: As for `SwitchLinear`. The default is smooth and close to ReLU. With "relu" the
            model is monotone even under rounding.
        switch: As for `SwitchLinear`. "output" adds a layer, so that every hidden width has an
            activation.
        device: Where the parameters are created.
        dtype: The dtype of the parameters.

    Attributes:
        monotone: The signs, as a matrix `[outputs, features]`.
        feature_names: The names of the columns as strings, or `()` if none were given.
        towers: One stack of layers for each distinct row of signs.

    Raises:
        TypeError: If `hidden` is not a sequence of integers.
        ValueError: If `monotone` does not fit the sizes, or the activation may decrease.

    Example:
        >>> model = mf.SwitchMLP({"debt": +1}, (32, 32), feature_names=["debt", "age"])
        >>> low, high = model(torch.tensor([[0.0, 0.5], [1.0, 0.5]]))
        >>> bool(low <= high)
        True
    """

    def __init__(
        self,
        monotone: Monotone,
        hidden: Sequence[int],
        out_features: int = 1,
        *,
        in_features: int | None = None,
        feature_names: Sequence[Any] | None = None,
        activation: str | nn.Module = _ACTIVATION,
        switch: str = "input",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features is None:
            named = None if feature_names is None else len(feature_names)
            in_features = declared_sizes(monotone)[0] if named is None else named
        if in_features is None:
            raise ValueError("a dict monotone needs in_features= or feature_names=")
        self.in_features = integer(in_features, "in_features", 1)
        self.out_features = integer(out_features, "out_features", 1)
        if not hasattr(hidden, "__iter__"):
            raise TypeError(f"hidden must be a sequence of widths such as (32, 32), got {hidden!r}")
        widths = [*(integer(width, "every width in hidden", 1) for width in hidden)]

        rows = [[0] * self.in_features for _ in range(self.out_features)]
        for output, feature, sign in parse_monotone(
            monotone, self.in_features, self.out_features, feature_names
        ):
            rows[output][feature] = sign
        self._monotone = tuple(tuple(row) for row in rows)
        # Outputs with the same signs share a tower.
        outputs: dict[tuple[int, ...], list[int]] = {}
        for output, signs in enumerate(self._monotone):
            outputs.setdefault(signs, []).append(output)
        self.towers = nn.ModuleList(
            _tower(signs, [*widths, len(own)], activation, switch, device, dtype, feature_names)
            for signs, own in outputs.items()
        )
        joined = [*itertools.chain(*outputs.values())]
        self._order = tuple(sorted(range(self.out_features), key=joined.__getitem__))

    @property
    def monotone(self) -> tuple[tuple[int, ...], ...]:
        """The signs, `[outputs, features]`."""
        return self._monotone

    @property
    def feature_names(self) -> tuple[str, ...]:
        first: Any = next(self.towers[0].children())
        return first.feature_names

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, (SignedLinear, SwitchLinear)):
                layer.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        check_floating(input, "input")
        if input.shape[-1] != self.in_features:
            raise ValueError(
                f"input has {input.shape[-1]} features, but the model takes {self.in_features}"
            )
        outputs = [tower(input) for tower in self.towers]
        if len(outputs) == 1:
            return outputs[0]
        order = constant(self._order, torch.int64, input.device)
        return torch.cat(outputs, -1).index_select(-1, order)

    def _record(self) -> np.ndarray:
        return np.array(self._monotone)

    def _conflict(self, saved: np.ndarray) -> str | None:
        found, own = saved.tolist(), self._record().tolist()
        if found == own:
            return None
        return f"was saved with monotone={found}, but this one has monotone={own}"


def _tower(
    signs: tuple[int, ...],
    widths: list[int],
    activation: str | nn.Module,
    switch: str,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    feature_names: Sequence[Any] | None,
) -> Tower:
    """The network of the outputs that share one row of signs. `widths` ends with their number."""
    activations = [activation] * (len(widths) - 1)
    if read_side(switch, read_activation(activation)) == "output" and activations:
        # Such a switch activates its own outputs, so the first hidden layer needs one to itself.
        # It has no additive bias, so a plain sum comes last.
        widths, activations = [widths[0], *widths], [*activations, "identity"]
    first = SignedLinear(
        signs, widths[0], 1 / correlated_gain(widths), device, dtype, feature_names
    )
    switches = (
        SwitchLinear(n_in, n_out, True, own, switch, device, dtype)
        for (n_in, n_out), own in zip(itertools.pairwise(widths), activations, strict=True)
    )
    return Tower(first, *switches)
