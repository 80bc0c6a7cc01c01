"""The one description of a network: its layers, their tensors, and the modules they came from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from monofast._native import native
from monofast.network.activations import IDENTITY, Activation, leaky_relu
from monofast.spec.tensors import as_rows, autocast_dtype, check_floating, raise_mismatch


class SignedColumns(NamedTuple):
    """How the first layer of a `SwitchMLP` turns its weight into the matrix that it applies.

    Each weight gets the sign of its column, unless that is 0, and is multiplied by
    `scale * sigmoid(offset + rate * log_scale)`.
    """

    signs: tuple[int, ...]
    rate: float
    offset: float
    constrained_scale: float
    free_scale: float


class Layer(NamedTuple):
    """One layer of a `Network`: `activation(weight @ x + bias)`, or a sign switch."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation
    """For a sign switch, the activation that it is built on."""
    module: nn.Module | None
    """The user's module, of which `weight` and `bias` are the parameters. Raw tensors have none."""
    switch: str | None
    """For a sign switch, the side that is activated: "input" or "output"."""


class Network(NamedTuple):
    """Layers that are applied one after another.

    It holds one list per attribute, which is how the kernels take them and is the quickest to build
    on every call. `layers` gives the same by layer.
    """

    parameters: Sequence[Any]
    """The weights, and then a bias or None for each."""
    activations: Sequence[Activation]
    modules: Sequence[nn.Module | None] = ()
    """Each layer's module, through which its weights can be written back. Empty for raw tensors."""
    switches: Sequence[str | None] = ()
    """Each layer's `Layer.switch`. It may be empty if there is no sign switch."""
    signed: tuple[SignedColumns, Tensor] | None = None
    """If the first layer's weights are signed: how, and the learned log-scale of each column."""
    input_activation: Activation = IDENTITY
    """What precedes the first layer."""
    is_gathered: bool = False
    """Whether the tensors are FSDP's gathered copies, and so not the modules' own parameters."""

    @staticmethod
    def of_arguments(
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None] | None,
        slopes: float | Sequence[float],
    ) -> "Network":
        """Returns the ReLU MLP that the arguments of a public op describe."""
        weights = list(weights)
        depth = len(weights)
        if depth == 0:
            raise ValueError("weights is empty; it needs one [out, in] tensor per layer")
        biases = [None] * depth if biases is None else list(biases)
        if len(biases) != depth:
            raise ValueError(f"biases has {len(biases)} entries for {depth} weights")
        slopes = list(slopes) if isinstance(slopes, Iterable) else [slopes] * (depth - 1)
        if len(slopes) != depth - 1:
            raise ValueError(f"slopes has {len(slopes)} entries for {depth - 1} hidden layers")
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            check_floating(weight, f"the weight of layer {layer}")
            if bias is not None:
                check_floating(bias, f"the bias of layer {layer}")
        hidden = [leaky_relu(float(slope)) for slope in slopes]
        return Network([*weights, *biases], [*hidden, IDENTITY])

    @property
    def weights(self) -> Sequence[Tensor]:
        return self.parameters[: len(self.activations)]

    @property
    def biases(self) -> Sequence[Tensor | None]:
        return self.parameters[len(self.activations) :]

    @property
    def layers(self) -> list[Layer]:
        nothing = [None] * len(self.activations)
        others = self.activations, self.modules or nothing, self.switches or nothing
        return [Layer(*own) for own in zip(self.weights, self.biases, *others, strict=True)]

    def with_parameters(self, parameters: Sequence[Any]) -> "Network":
        return Network(parameters, *self[1:])

    def to(self, dtype: torch.dtype) -> "Network":
        return self.with_parameters([None if p is None else p.to(dtype) for p in self.parameters])

    def only(self, outputs: Tensor) -> "Network":
        """Returns the network that computes just these of the outputs."""
        parameters = [*self.parameters]
        for last in (len(self.activations) - 1, -1):  # the last layer's weight and bias
            if parameters[last] is not None:
                parameters[last] = parameters[last].index_select(0, outputs)
        return self.with_parameters(parameters)

    def penalty_rows(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Returns `x` as checked rows, and the widths from input to output.

        A penalty runs in the precision of the weights, so under mixed precision `x` is cast to it.
        """
        if widths := widths_if_plain(x, self.parameters):
            return x, widths
        check_floating(x, "x")
        dtype = self.parameters[0].dtype
        if x.dtype is not dtype and (self.is_gathered or autocast_dtype(x) is not None):
            x = x.to(dtype)
        return as_rows(x), self.check(x)

    def check(self, x: Tensor) -> tuple[int, ...]:
        """Raises unless the network can take `x`, and returns the widths from input to output."""
        dtype, device = x.dtype, x.device
        widths = [x.shape[-1]]
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            shape = weight.shape
            if len(shape) != 2:
                raise ValueError(f"{self._name('weight', index)} must be [out, in], got {[*shape]}")
            if shape[1] != widths[-1]:
                source = f"layer {index - 1} gives" if index else "x has"
                raise ValueError(
                    f"{self._name('weight', index)} takes {shape[1]} features, "
                    f"but {source} {widths[-1]} features"
                )
            widths.append(shape[0])
            if weight.dtype is not dtype or weight.device != device:
                raise_mismatch(weight, self._name("weight", index), x)
            if bias is None:
                continue
            if bias.shape != (shape[0],):
                raise ValueError(
                    f"{self._name('bias', index)} must have shape [{shape[0]}], got {[*bias.shape]}"
                )
            if bias.dtype is not dtype or bias.device != device:
                raise_mismatch(bias, self._name("bias", index), x)
        return tuple(widths)

    def _name(self, tensor: str, index: int) -> str:
        is_lone_switch = len(self.switches) == 1 and self.switches[0] is not None
        return tensor if is_lone_switch else f"the {tensor} of layer {index}"


def count_outputs(parameters: Sequence[Any]) -> int:
    """Returns the width of the last layer of the network that has these `parameters`."""
    return parameters[len(parameters) // 2 - 1].shape[0]


def widths_if_plain(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[int, ...] | None:
    """Returns what `Network.check` would, far sooner, if all are plain matrices that fit."""
    return (
        None if native is None or is_dynamo_compiling() else native.widths_if_plain(x, parameters)
    )
