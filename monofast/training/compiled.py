"""Inspects a constraint's model at trace time, because an inspection cannot be compiled."""

import operator
import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

from monofast.fallback.eval_mode import eval_mode
from monofast.fallback.scope import twice_differentiable
from monofast.fallback.traits import Traits, inspect
from monofast.fallback.watcher import UnfitModel
from monofast.network.capture import unwrap

_TRIAL_SAMPLES = 5
# The compiler passes only constants to a function that it runs while tracing, so each constraint
# is looked up by a string.
_CONSTRAINTS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_SHAPES: weakref.WeakKeyDictionary[Any, dict[int, tuple[int, ...]]] = weakref.WeakKeyDictionary()


def register(constraint: Any) -> str:
    """Returns the key by which `traced_traits` finds `constraint`."""
    key = uuid.uuid4().hex
    _CONSTRAINTS[key], _SHAPES[constraint] = constraint, {}
    return key


def traced_traits(key: str, x: Tensor) -> Traits:
    """Returns the traits of a constraint's model on input like `x`, as constants of the graph."""
    # Reading the sizes fixes them in the graph, so only the first trace does.
    shape = () if _has_shape(key, x.ndim) else tuple([operator.index(n) for n in x.shape[1:]])
    return Traits(*_inspect_now(key, x.ndim, shape, x.dtype, str(x.device)))


@torch.compiler.assume_constant_result
def _has_shape(key: str, rank: int) -> bool:
    return rank in _SHAPES[_CONSTRAINTS[key]]


@torch.compiler.assume_constant_result
def _inspect_now(
    key: str, rank: int, shape: tuple[int, ...], dtype: torch.dtype, device: str
) -> tuple[Any, ...]:
    constraint = _CONSTRAINTS[key]
    shape = _SHAPES[constraint].setdefault(rank, shape)
    # The batch has no values yet. The ends of the box are valid values, and 0 and 1 usually are.
    box = constraint.box.cpu()
    ends = box.where(box.isfinite(), torch.tensor([[0.0], [1.0]], device="cpu"))
    generator = torch.Generator().manual_seed(0)
    picks = torch.rand(_TRIAL_SAMPLES, *shape, generator=generator, device="cpu") < 0.5
    x, model = torch.where(picks, ends[0], ends[1]).to(device, dtype), unwrap(constraint.model)
    deployed = eval_mode(model)
    try:
        with deployed, twice_differentiable(deployed.modules):
            return tuple(inspect(model, x))
    except UnfitModel:
        raise
    except Exception:  # The model refuses these values. Differences are right for any column.
        return tuple(Traits((0, 0) if rank > 2 else (), tuple(range(shape[-1])), (), True))
