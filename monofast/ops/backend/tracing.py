"""Tells whether a call is being traced or transformed, where tensors may be stand-ins."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from monofast import _compat


def is_transformed() -> bool:
    """Whether something must see each op: an export, a tracer, `torch.func` or forward-mode AD."""
    if not is_dynamo_compiling():
        return _compat.in_eager_transform()
    return _compat.is_exporting() or _compat.in_func_transform() or not _compat.SEES_TRANSFORMS


def is_traced() -> bool:
    """Whether a new tensor may be a stand-in, which must not outlive the call."""
    return is_dynamo_compiling() or _compat.in_eager_transform()


def specialized(values: Sequence[Any]) -> Any:
    """Returns `values` with each number fixed, which `torch.compile` may have made a symbol.

    Settings need this before they enter an autograd Function, since Dynamo fails on a symbol that
    it first meets inside one Function and then inside another.
    """
    if not is_dynamo_compiling():
        return values
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # it imports SymPy

    return tuple([guard_scalar(v) if isinstance(v, (int, float)) else v for v in values])


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a small read-only tensor. Eager calls share one, which spares a copy to a device."""
    if is_traced():
        return torch.tensor(values, dtype=dtype, device=device)
    return _shared_constant(values, dtype, device)


@functools.lru_cache(maxsize=4096)
def _shared_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may later be saved for a backward pass
        return torch.tensor(values, dtype=dtype, device=device)
