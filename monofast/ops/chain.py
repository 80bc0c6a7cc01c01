"""The raw weights of a plain MLP, and the checks that precede every op on them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from monofast.ops import backend

FLOATING_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Chain(NamedTuple):
    """Linear layers with `z if z > 0 else slope * z` between them: 0 is ReLU, 1 no activation."""

    parameters: Sequence[Any]  # the weights, and then a bias or None for each
    slopes: Sequence[float]

    @property
    def weights(self) -> Sequence[Tensor]:
        return self.parameters[: len(self.slopes) + 1]

    @property
    def biases(self) -> Sequence[Tensor | None]:
        return self.parameters[len(self.slopes) + 1 :]

    @staticmethod
    def of(
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None] | None = None,
        slopes: float | Sequence[float] = 0.0,
    ) -> "Chain":
        """A chain from the arguments of a public op."""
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
        return Chain([*weights, *biases], [float(slope) for slope in slopes])

    def arguments(self) -> Sequence[Any]:
        """The parameters for an autograd Function, which Dynamo refuses to give a tensor twice."""
        if is_compiling():
            return [
                None if tensor is None else tensor.view_as(tensor) for tensor in self.parameters
            ]
        return self.parameters

    def to(self, dtype: torch.dtype) -> "Chain":
        return Chain([None if p is None else p.to(dtype) for p in self.parameters], self.slopes)

    def detach(self) -> "Chain":
        return Chain([None if p is None else p.detach() for p in self.parameters], self.slopes)

    def only(self, outputs: Tensor) -> "Chain":
        """The chain that computes just these of its outputs."""
        parameters = [*self.parameters]
        for last in (len(self.slopes), -1):  # the last layer's weight and bias
            if parameters[last] is not None:
                parameters[last] = parameters[last].index_select(0, outputs)
        return Chain(parameters, self.slopes)

    def penalty_rows(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """`x` as checked rows, which under autocast get the weights' dtype, and the widths."""
        if widths := backend.ordinary_widths(x, self.parameters):
            return x, widths
        check_floating(x, "x")
        dtype = self.parameters[0].dtype
        if x.dtype is not dtype and autocast_dtype(x) is not None:
            x = x.to(dtype)
        return as_rows(x), self.check(x)

    def check(self, x: Tensor) -> tuple[int, ...]:
        """Raises unless the chain can take `x`; returns the widths from input to output."""
        dtype, device = x.dtype, x.device
        widths = [x.shape[-1]]
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            shape = weight.shape
            if len(shape) != 2:
                raise ValueError(f"the weight of layer {layer} must be [out, in], got {[*shape]}")
            if shape[1] != widths[-1]:
                source = f"layer {layer - 1} gives" if layer else "x has"
                raise ValueError(
                    f"the weight of layer {layer} takes {shape[1]} features, "
                    f"but {source} {widths[-1]} features"
                )
            widths.append(shape[0])
            if weight.dtype is not dtype or weight.device != device:
                raise_mismatch(weight, f"the weight of layer {layer}", x)
            if bias is None:
                continue
            if bias.shape != (shape[0],):
                raise ValueError(
                    f"the bias of layer {layer} must have shape [{shape[0]}], got {[*bias.shape]}"
                )
            if bias.dtype is not dtype or bias.device != device:
                raise_mismatch(bias, f"the bias of layer {layer}", x)
        return tuple(widths)


def mask_words(widths: Sequence[int]) -> int:
    """The 64-bit words that a kernel needs for one row's activation masks."""
    words = 0
    for width in widths[1:-1]:
        words += (width + 63) // 64
    return words


def saved_rows(rows: int) -> int:
    """The rows that saved masks and flags have room for: `saved_rows` in csrc/jobs/network.h."""
    return (rows + 63) // 64 * 64


def raise_mismatch(tensor: Tensor, name: str, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"x is on device {x.device}, but {name} is on {tensor.device}")
    raise TypeError(f"x has dtype {x.dtype}, but {name} has dtype {tensor.dtype}")


def check_floating(tensor: Any, name: str) -> None:
    """Raises unless `tensor` is a dense floating-point tensor with a feature dimension."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOATING_DTYPES:
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def as_rows(x: Tensor) -> Tensor:
    """`x` with its leading dimensions flattened into rows."""
    return x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would run `nn.Linear` on `x`, or None if it would not act."""
    if x.is_cpu and not torch._C._is_any_autocast_enabled():  # which overlooks MPS
        return None
    device = backend.device_type(x)
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
        return torch.get_autocast_dtype(device)
    return None
