"""The network ops in pure PyTorch, differentiable to any order.

They run wherever no kernel does: on other devices, at sizes where the vendor's matrix product
wins, and under export, `torch.func` and `create_graph=True`.
"""

import contextlib
import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops import backend
from monofast.ops.chain import Chain, autocast_dtype
from monofast.ops.engine import real_dtype
from monofast.ops.table import Table


def activate(z: Tensor, slope: float) -> Tensor:
    if slope == 1:
        return z
    return F.relu(z) if slope == 0 else F.leaky_relu(z, slope)


def mlp(chain: Chain, x: Tensor) -> Tensor:
    for weight, bias, slope in zip(chain.weights, chain.biases, [*chain.slopes, 1], strict=True):
        x = activate(F.linear(x, weight, bias), slope)
    return x


def jacobian(chain: Chain, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The partials `[rows, outputs, features]` in closed form, and the detached output."""
    if x.is_cpu:  # like the CPU kernels, and so with the same masks
        chain, x = chain.to(real_dtype(x.dtype)), x.to(real_dtype(x.dtype))
    with full_precision(x):
        gates = []
        y = x.detach()
        layers = zip(chain.weights, chain.biases, [*chain.slopes, 1], strict=True)
        for weight, bias, slope in layers:
            z = F.linear(y, weight.detach(), None if bias is None else bias.detach())
            y = activate(z, slope)
            gates.append((y if slope == 0 else z, slope))
        gates.pop()

        links = [chain.weights[0].index_select(1, features), *chain.weights[1:]]
        from_outputs = y.shape[1] <= features.shape[0]  # whichever end needs fewer sweeps
        links = links[::-1] if from_outputs else [link.T for link in links]
        carried = links[0].unsqueeze(1).expand(-1, x.shape[0], -1)
        for (z, slope), link in zip(gates[::-1] if from_outputs else gates, links[1:], strict=True):
            carried = _pass_gate(carried, z, slope) @ link
    partials = carried.permute(1, 0, 2) if from_outputs else carried.permute(1, 2, 0)
    return partials + poison(x, y) + zero_of([x, *chain.biases]).to(partials.dtype), y


def excess(partials: Tensor, table: Table, gain: Tensor, t: Tensor) -> Tensor:
    """`[t − gain·partial]₊` as `[rows, constraints]`, or `[groups, ...]` for a matrix `t`."""
    partials = partials if partials.ndim == 2 else partials.flatten(1)
    if partials.shape[1] != table.n_constraints:
        partials = partials.index_select(1, table.positions)
    if t.ndim > 1:
        partials, t = partials.unflatten(0, (len(t), len(partials) // len(t))), t.unsqueeze(1)
    if not surely_finite(partials):
        total = partials.detach().sum(-2, keepdim=True, dtype=t.dtype)
        t = t + (total - total)  # an infinite slope becomes NaN
    return torch.addcmul(t, partials, gain, value=-1).relu_()


def mean_over_rows(values: Tensor) -> Tensor:
    return values.mean(-2) if values.shape[-2] else values.sum(-2)


def hinge(partials: Tensor, table: Table, gain: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The mean hinge and the rates, for each row of `t` and its group of rows.

    The rates are `[2, *t.shape]`: the fraction of rows whose hinge is active, and the fraction
    whose slope is below zero as well.
    """
    values = excess(partials, table, gain, t)
    fixed, margin = values.detach(), t.detach().clamp(min=0).unsqueeze(-2)
    flags = torch.stack([fixed != 0, fixed > margin])
    return mean_over_rows(values), mean_over_rows(flags.to(t.dtype))


def surely_finite(tensor: Tensor) -> bool:
    """A quick test that spares the ops which spread a NaN. It is false where it cannot be made."""
    if not tensor.is_cpu or type(tensor) is not Tensor or backend.is_traced():
        return False
    return math.isfinite(tensor.sum().item())


def poison(x: Tensor, y: Tensor) -> Tensor:
    """`[rows, 1, 1]`: NaN for a row whose input or output is not finite, and 0 for the others.

    Whatever `y` is attached to gets a gradient of zeros from it.
    """
    # A subtraction, since a compiler may fold a product with zero.
    x = x.detach()
    return ((x - x).sum(1) + (y - y).sum(1))[:, None, None]


def zero_of(tensors: Iterable[Tensor | None]) -> Tensor:
    """A zero that gives each tensor a gradient of zeros; optimizers and DDP treat None apart."""
    nothing = [tensor[..., :0].sum() for tensor in tensors if tensor is not None]
    return torch.stack(nothing).sum()


def full_precision(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Suspends autocast: rounding a slope near zero to half precision can change its sign."""
    if autocast_dtype(x) is None:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def _pass_gate(carried: Tensor, z: Tensor, slope: float) -> Tensor:
    """`carried` times the activation's derivative at `z`, in one pass over memory."""
    if slope == 1:
        return carried
    if slope == 0:
        return torch.ops.aten.threshold_backward(carried, z, 0)
    return torch.ops.aten.leaky_relu_backward(carried, z, slope, False)
