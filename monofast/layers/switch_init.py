"""Initial weights under which a deep stack of sign switches keeps the scale of its signal.

A monotone layer's Jacobian has no negative entry, so nothing cancels in it: dense weights small
enough not to amplify correlated inputs all but erase independent ones. Only sparse weights pass
both. So units start in equal pairs that compute `σ(x) − σ(−x)`, which for ReLU is `x`, and
faint dense noise tells them apart.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from monofast.ops.switch_activation import Activation

# The sum of the sizes of a unit's noise weights, where its two main weights have size 1.
_NOISE = 0.2
# The input size that a pair passes unchanged. Where σ bends, larger ones shrink towards it and
# smaller ones grow, so it is far enough from 0 to keep the signal and near enough to keep slopes.
_FIXED_POINT = 0.25


@torch.no_grad()
def paired_(weight: Tensor, activation: Activation) -> None:
    n_out, n_in = weight.shape
    if weight.numel() == 0:
        return
    out_pairs, in_pairs = (n_out + 1) // 2, (n_in + 1) // 2
    period = min(out_pairs, in_pairs)
    row = torch.arange(n_out, device=weight.device)[:, None]
    col = torch.arange(n_in, device=weight.device)
    linked = row // 2 % period == col // 2 % period
    # A last input that has no partner gives one unit of a pair its positive half, and the other
    # its negative half, which are the halves that the next layer reads of them.
    side = torch.where(col // 2 == n_in // 2, row, col)
    main = linked * (1.0 - 2.0 * (side % 2))
    # A sum of n pairs grows by n if they are correlated and by √n if not; this errs evenly.
    main *= (linked.sum(1, keepdim=True) / 2).clamp(min=1) ** -0.75
    noise = torch.empty_like(main).uniform_(-1, 1) * (2 * _NOISE / n_in)
    # Correlated inputs gain half the noise's size, so this too errs evenly.
    weight.copy_((main * (1 - _NOISE / 4) + noise) * _pair_gain(activation, weight.device))


def correlated_gain(widths: Sequence[int]) -> float:
    """About how much layers of these widths amplify a signal that all their inputs share."""
    return math.prod(max(1, n_in / max(n_out, 2)) ** 0.25 for n_in, n_out in pairwise(widths))


def _pair_gain(activation: Activation, device: torch.device) -> Tensor:
    z = torch.full((), _FIXED_POINT, device=device)
    return z / (activation.of(z) - activation.of(-z))
