"""Checks tensor arguments, and says in which dtype they are computed."""

from typing import Any

import torch
from torch import Tensor

FLOATING_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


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


def raise_mismatch(tensor: Tensor, name: str, x: Tensor) -> None:
    """Raises the error for a `tensor` whose device or dtype is not that of `x`."""
    if tensor.device != x.device:
        raise ValueError(f"x is on device {x.device}, but {name} is on {tensor.device}")
    raise TypeError(f"x has dtype {x.dtype}, but {name} has dtype {tensor.dtype}")


def as_rows(x: Tensor) -> Tensor:
    """Returns `x` with its leading dimensions flattened into rows."""
    return x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)


def device_type(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type  # `device.type` is the slower call


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the accumulation dtype, in which sums over `dtype` are kept."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype in which autocast would run `nn.Linear` on `x`, or None if it is off."""
    device = device_type(x)
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
        return torch.get_autocast_dtype(device)
    return None
