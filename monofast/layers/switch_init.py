"""Initialises sign-switch layers so that a deep stack of them keeps the scale of its signal.

A monotone layer's Jacobian has no negative entry, so nothing cancels in it. Dense weights that are
small enough not to amplify correlated inputs therefore almost erase independent ones, and only
sparse weights preserve both. So the units start in identical pairs that compute `σ(x) − σ(−x)`,
which is `x` for ReLU, and weak dense noise breaks the symmetry. For an ELU, the biases shift each
pair to where it is nearly linear too.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from monofast.network.activations import Activation

# The L1 norm of a unit's noise weights, when its two main weights have magnitude 1.
_NOISE = 0.1
# The input magnitude that a pair preserves. With a curved σ, larger inputs shrink towards it and
# smaller ones grow. It is large enough to keep the signal, and small enough to keep the gradients.
_FIXED_POINT = 0.25
# A shifted pair of ELUs has derivative 1 at 0 and far from 0, and up to 1.25 in between.
_SHIFTED_GAIN = 0.935


@torch.no_grad()
def paired_(weight: Tensor, bias: Tensor | None, activation: Activation, on_output: bool) -> None:
    """Initialises `weight` and `bias` in place. `on_output` selects the output switch."""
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
    # With an odd number of inputs, the last has no partner. One unit of a pair gets its positive
    # part and the other its negative part, which are the parts that the next layer reads from them.
    side = torch.where(col // 2 == n_in // 2, row, col)
    main = linked * (1.0 - 2.0 * (side % 2))
    # Scale by n^-0.75, the geometric mean of 1/n (correlated inputs) and 1/√n (independent ones).
    main *= (linked.sum(1, keepdim=True) / 2).clamp(min=1) ** -0.75
    noise = torch.empty_like(main).uniform_(-1, 1) * (2 * _NOISE / n_in)
    gain = _SHIFTED_GAIN if shift else _pair_gain(activation, weight.device)
    # The noise amplifies correlated inputs by _NOISE / 2 but not independent ones, so offset half.
    weight.copy_((main * (1 - _NOISE / 4) + noise) * gain)


def correlated_gain(widths: Sequence[int]) -> float:
    """Estimates how much freshly initialised layers of these widths amplify correlated inputs."""
    sums = (max(1, n_in / max(n_out, 2)) ** 0.25 for n_in, n_out in pairwise(widths))
    return math.prod(gain * (1 + _NOISE / 4) for gain in sums)


def _shift(activation: Activation) -> float:
    """Returns the `c` that makes a smooth ELU's `σ(x − c) − σ(−x − c)` as steep at 0 as at ±∞."""
    scale, negative_slope, rate = activation.params
    smooth = (
        activation.kind.family == "elu" and scale == 1 and math.isclose(negative_slope * rate, 1)
    )
    return math.log(2) / rate if smooth else 0.0


def _pair_gain(activation: Activation, device: torch.device) -> Tensor:
    z = torch.full((), _FIXED_POINT, device=device)
    return z / (activation.of(z) - activation.of(-z))
