"""Recovers a constraint's exact values from buffers that have been averaged or cast.

A value is restored only if it is within rounding error of the exact one. Any other value was set on
purpose, and stays.
"""

import torch
from torch import Tensor

# The relative drift of a constant under a moving average in float32, at a decay of 0.9999.
_DRIFT = 1e-3


def restore_box(box: Tensor, pinned: Tensor, bounds: Tensor) -> None:
    """Restores the given bounds, and the infinite ends of a column that has no range yet."""
    bounds = bounds.to(box.dtype)
    near = torch.isclose(box, bounds, rtol=_DRIFT, atol=0) & bounds.isfinite()
    box.copy_(torch.where(near | ~box.isfinite(), bounds, box))
    pinned.masked_fill_(near.all(0), 1)


def restore_seed(seed: Tensor, exact: Tensor) -> None:
    # Compare magnitudes, because averaging makes the largest seeds overflow to negative ones.
    near = torch.isclose(seed.float().abs(), exact.float().abs(), rtol=_DRIFT, atol=1)
    seed.copy_(torch.where(near, exact, seed))


def pinned_bounds(box: Tensor, pinned: Tensor) -> Tensor:
    """Returns the columns of `box` that the user fixed, in the form that `read_bounds` gives."""
    box = box.cpu().double()
    empty = box.new_tensor([[torch.inf], [-torch.inf]])
    return torch.where(pinned.cpu().bool() & box.isfinite().all(0), box, empty)


def stands_for(saved: Tensor, exact: Tensor) -> bool:
    """Whether `saved` holds the integers `exact`, as nearly as its dtype can."""
    return saved.shape == exact.shape and bool(_is_near(saved.cpu(), exact.cpu()).all())


def as_integers(saved: Tensor, likely: Tensor) -> Tensor:
    """Converts `saved` back to integers, taking `likely` wherever a cast of it would match."""
    if not saved.is_floating_point():
        return saved
    saved, likely = saved.cpu(), likely.cpu()
    rounded = saved.nan_to_num().double().round().to(likely.dtype)
    return torch.where(_is_near(saved, likely), likely, rounded)


def _is_near(saved: Tensor, exact: Tensor) -> Tensor:
    if not saved.is_floating_point():
        return saved == exact
    rounded, eps = exact.to(saved.dtype), torch.finfo(saved.dtype).eps
    return torch.isclose(saved.double(), rounded.double(), rtol=eps, atol=0.25)
