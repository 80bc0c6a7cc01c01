"""Initial weights under which a deep stack of sign switches keeps the scale of its signal.

A monotone layer's Jacobian has no negative entry, so nothing cancels in it: dense weights small
enough not to amplify correlated inputs all but erase independent ones. Only sparse weights pass
both. So units start in equal pairs that compute `σ(x) − σ(−x)`, which for ReLU is `x`, and
faint dense noise tells them apart. Biases shift an ELU's pair to where it is nearly linear too.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from monofast.network.activations import Activation

# The sum of the sizes of a unit's noise weights, where its two main weights have size 1.
_NOISE = 0.1
# The input size that a pair passes unchanged. Where σ bends, larger ones shrink towards it and
# smaller ones grow, so it is far enough from 0 to keep the signal and near enough to keep slopes.
_FIXED_POINT = 0.25
# A shifted pair of ELUs has a slope of 1 at 0 and far from it, and up to 1.25 between.
_SHIFTED_GAIN = 0.935


@torch.no_grad()
def paired_(weight: Tensor, bias: Tensor | None, activation: Activation, on_output: bool) -> None:
    n_out, n_in = weight.shape
    shift = 0.0 if bias is None else _shift(activation)
    if bias is not None:
        bias.fill_(-shift if on_output else 0)
        if not on_output:  # for the next layer, which negates the second unit of each pair
            bias[: n_out // 2 * 2 : 2], bias[1::2] = -shift, shift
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
    gain = _SHIFTED_GAIN if shift else _pair_gain(activation, weight.device)
    weight.copy_((main * (1 - _NOISE / 4) + noise) * gain)


def correlated_gain(widths: Sequence[int]) -> float:
    """About how much layers of these widths amplify a signal that all their inputs share."""
    sums = (max(1, n_in / max(n_out, 2)) ** 0.25 for n_in, n_out in pairwise(widths))
    return math.prod(gain * (1 + _NOISE / 4) for gain in sums)


def _shift(activation: Activation) -> float:
    """The `c` for which a smooth ELU's `σ(x − c) − σ(−x − c)` is as steep at 0 as far from it."""
    scale, negative_slope, rate = activation.params
    smooth = (
        activation.kind.family == "elu" and scale == 1 and math.isclose(negative_slope * rate, 1)
    )
    return math.log(2) / rate if smooth else 0.0


def _pair_gain(activation: Activation, device: torch.device) -> Tensor:
    z = torch.full((), _FIXED_POINT, device=device)
    return z / (activation.of(z) - activation.of(-z))
