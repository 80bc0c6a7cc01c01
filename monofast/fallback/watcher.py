"""Watches one forward pass for the operations that autograd cannot see through."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These operations have a gradient, but it misses their jumps.
_JUMPS = {
    *("round", "floor", "ceil", "trunc", "fix", "frac", "sign", "sgn", "copysign", "heaviside"),
    *("remainder", "fmod", "mod", "imod", "rmod", "floor_divide", "floordiv", "ifloordiv"),
    *("rfloordiv", "hardshrink", "threshold"),
}
_TO_PYTHON = {"item", "tolist", "numpy", "array", "dlpack", "bool", "int", "float", "index"}
# These operations lose no information about a finite value, or do not read the values at all.
_HARMLESS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "contiguous", "resolve_neg"}
_EQUALITIES = {"eq", "ne", "not_equal", "isin", "isclose"}


class Watcher(TorchFunctionMode):
    """Notes each value that is rounded, compared, used as an index or taken off the graph.

    It errs toward noting too much: `torch.where(x > 0, x, 0)` counts, although it is continuous.

    Attributes:
        lost: One scalar on the graph for each value that was noted.
        matched: The same for the values that were tested for equality.
        uses_batch_norm: Whether a layer has normalised by running statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lost: list[Tensor] = []
        self.matched: list[Tensor] = []
        self.uses_batch_norm = False
        # Checkpoints detach what they save, so a detached tensor counts only once it is used.
        self._detached: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if func is F.batch_norm or (func is F.instance_norm and kwargs["running_mean"] is not None):
            self.uses_batch_norm = True
            # Raising before the call leaves the running statistics as they are.
            if kwargs.get("training") or kwargs.get("use_input_stats"):
                raise rows_mix(f"it runs {name.replace('_', ' ')} in training mode")
        if name in _EQUALITIES and len(args) > 1:
            if args[0] is args[1]:  # `x != x` is a way to write `isnan`.
                return func(*args, **kwargs)
            self.matched += _sums(args)
        if name in _HARMLESS or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        operands = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        for leaf in _tensors_in(operands) if name != "get" else ():
            self.lost += self._detached.pop(id(leaf), (leaf, []))[1]
        if name in _JUMPS or "fake_quant" in name or kwargs.get("rounding_mode"):
            self.lost += _sums(operands)  # This comes first, as the operation may work in place.
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        tensors = _tensors_in(result)
        if name == "detach":
            self._detached[id(result)] = result, _sums(operands)
        elif any(not t.requires_grad for t in tensors) or (name in _TO_PYTHON and not tensors):
            self.lost += _sums(operands)
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _sums(operands: Any) -> list[Tensor]:
    """Returns a scalar on the graph for each operand that is on the graph."""
    tensors = _tensors_in(operands)
    with torch.enable_grad():
        return [t.sum() for t in tensors if t.requires_grad and t.is_floating_point()]


class UnfitModel(ValueError):
    """The model is not a function of each sample alone, so it has no slopes to constrain."""


def rows_mix(evidence: str) -> UnfitModel:
    return UnfitModel(
        f"The model mixes the rows of a batch: {evidence}. If a normalisation layer is the cause, "
        "pass the nn.Module itself, not a function around it or a trace of it, so that it can be "
        "put in eval mode. If the model computes statistics of the batch, store fixed ones in "
        "buffers. If the rows are the steps of one series, pass [batch, time, features]."
    )


def not_repeatable() -> UnfitModel:
    return UnfitModel(
        "The model gave two different outputs for the same input. If dropout is the cause, pass "
        "the nn.Module itself, not a function around it, so that it can be put in eval mode. "
        "Otherwise make the model draw no noise and update no state in eval mode."
    )


def sources_of(values: list[Tensor], x: Tensor) -> Tensor:
    """Returns a mask of the elements of `x` from which the `values` derive.

    The gradient sent back is NaN, which unlike a number also passes through a weight of zero.
    """
    values = [value for value in values if value.requires_grad]
    if not values:
        return torch.zeros_like(x, dtype=torch.bool)
    markers = [torch.full_like(value, math.nan) for value in values]
    with torch.autograd.set_detect_anomaly(False):
        (grad,) = torch.autograd.grad(values, x, markers, retain_graph=True, materialize_grads=True)
    return grad.isnan()
