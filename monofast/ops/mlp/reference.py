"""The MLP ops in pure PyTorch, differentiable to any order.

They run wherever no kernel does: on other devices, at sizes where the vendor's matrix product
wins, and under export, `torch.func` and `create_graph=True`.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.network.activations import Activation
from monofast.network.graph import Network
from monofast.ops import backend
from monofast.ops.index import ConstraintIndex
from monofast.spec.tensors import acc_dtype, autocast_dtype

Gate = tuple[Tensor, Activation]
"""Values that are positive where a hidden layer's units are open, and its activation."""

# Gathering a weight's columns costs about as much as multiplying by this many times as many.
_GATHER_COST = 16


def output(network: Network, x: Tensor) -> Tensor:
    """Applies the layers of an MLP to `x`. Its `input_activation` is left to the caller."""
    parameters, depth = network.parameters, len(network.activations)
    for layer, activation in enumerate(network.activations):
        x = activation.of(F.linear(x, parameters[layer], parameters[depth + layer]))
    return x


def jacobian(network: Network, x: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the partials `[rows, outputs, features]` in closed form, and the detached output.

    The network's activations are piecewise linear, and it starts and ends without one. `features`
    is None for all columns.
    """
    traced = backend.is_traced()
    # Half precision is widened as in the CPU kernels, since sums in bfloat16 can be percents off.
    if x.is_cpu and x.dtype.itemsize == 2:
        network, x = network.to(acc_dtype(x.dtype)), x.to(acc_dtype(x.dtype))
    with full_precision(x):
        zero, fixed_x, fixed = None, x, network
        if traced or torch.is_grad_enabled():
            fixed = network.with_parameters(
                [None if p is None else p.detach() for p in network.parameters]
            )
            fixed_x = x.detach()
            unused = [bias for bias in network.biases if bias is not None]
            unused = [torch.cat(unused)] if len(unused) > 1 else unused  # fewer nodes in the graph
            unused += [x] if traced or x.requires_grad else []
            zero = zero_of(unused) if unused else None
        gates, y, finite = _gates(fixed, fixed_x)
        partials = _sweep(network.weights, gates, features, x.shape[0], zero)
    return partials if finite else partials + _nan_for_bad_rows(x, y), y


def _gates(network: Network, x: Tensor) -> tuple[list[Gate], Tensor, bool]:
    """Returns the hidden layers' gates, the output, and whether it and `x` are surely finite."""
    weights, biases = network.weights, network.biases
    z = F.linear(x, weights[0], biases[0])
    # What is not finite in `x` spreads to `z`, so the narrower of the two tells.
    finite = len(weights) == 1 or surely_finite(z if z.shape[1] < x.shape[1] else x)
    gates = []
    for weight, bias, activation in zip(weights[1:], biases[1:], network.activations, strict=False):
        y = z.relu_() if activation.name == "relu" else activation.of(z)
        gates.append((z, activation))
        z = F.linear(y, weight, bias)
    return gates, z, finite and surely_finite(z)


def _sweep(
    weights: Sequence[Tensor],
    gates: list[Gate],
    features: Tensor | None,
    rows: int,
    zero: Tensor | None,
) -> Tensor:
    """Returns the product of the weights and the gates' derivatives, plus `zero`."""
    links, inputs = [*weights], weights[0].shape[1]
    n_features = inputs if features is None else features.shape[0]
    from_outputs = links[-1].shape[0] <= n_features  # whichever end needs fewer sweeps
    if features is not None and not (gates and from_outputs and n_features * _GATHER_COST > inputs):
        links[0], features = _columns(links[0], features), None
    links = links[::-1] if from_outputs else [link.T for link in links]
    first = links[0] if zero is None else links[0] + zero
    carried = first.unsqueeze(1).expand(-1, rows, -1)
    for gate, link in zip(gates[::-1] if from_outputs else gates, links[1:], strict=True):
        carried = _pass_gate(carried, *gate) @ link
    if features is not None:
        carried = _columns(carried, features)
    partials = carried.permute(1, 0, 2) if from_outputs else carried.permute(1, 2, 0)
    return partials if gates else partials.clone()  # which must not be a view of the weight


def excess(partials: Tensor, index: ConstraintIndex, signed_width: Tensor, t: Tensor) -> Tensor:
    """Returns `[t − slope]₊` as `[rows, constraints]`. A matrix `t` groups the rows."""
    partials = partials if partials.ndim == 2 else partials.flatten(1)
    if partials.shape[1] != index.n_constraints:
        partials = _columns(partials, index.positions)
    if t.ndim > 1:
        partials, t = partials.unflatten(0, (len(t), len(partials) // len(t))), t.unsqueeze(1)
    if not surely_finite(partials):
        total = partials.detach().sum(-2, keepdim=True, dtype=t.dtype)
        t = t + (total - total)  # an infinite slope becomes NaN
    return torch.addcmul(t, partials, signed_width, value=-1).relu_()


def mean_over_rows(values: Tensor) -> Tensor:
    return values.mean(-2) if values.shape[-2] else values.sum(-2)


def hinge(
    partials: Tensor, index: ConstraintIndex, signed_width: Tensor, t: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the mean hinge and the rates, for each row of `t` and its group of rows.

    The rates are `[2, *t.shape]`: the fraction of rows whose hinge is active, and the fraction
    whose slope is below zero as well.
    """
    values = excess(partials, index, signed_width, t)
    fixed, margin = values.detach(), t.detach().clamp(min=0).unsqueeze(-2)
    flags = torch.stack([fixed != 0, fixed > margin])
    return mean_over_rows(values), mean_over_rows(flags.to(t.dtype))


def surely_finite(tensor: Tensor) -> bool:
    """Whether `tensor` is known to be finite. It is False on a GPU, and under a trace."""
    if not tensor.is_cpu or type(tensor) is not Tensor or backend.is_traced():
        return False
    return math.isfinite(tensor.sum().item())


def _nan_for_bad_rows(x: Tensor, y: Tensor) -> Tensor:
    """Returns `[rows, 1, 1]`: NaN for a row whose input or output is not finite, or else 0."""
    # A subtraction, since a compiler may fold a product with zero.
    x = x.detach()
    return ((x - x).sum(1) + (y - y).sum(1))[:, None, None]


def zero_of(tensors: Iterable[Tensor | None]) -> Tensor:
    """Returns a zero that gives each tensor a zero gradient, since optimizers and DDP skip None."""
    nothing = [tensor[..., :0].sum() for tensor in tensors if tensor is not None]
    return nothing[0] if len(nothing) == 1 else torch.stack(nothing).sum()


def full_precision(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Suspends autocast: rounding a slope near zero to half precision can change its sign."""
    if autocast_dtype(x) is None:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def _columns(tensor: Tensor, columns: Tensor) -> Tensor:
    """Returns `tensor[..., columns]`. `index_select` would run an op per column in backward."""
    return tensor.gather(-1, columns.long().expand(*tensor.shape[:-1], -1))


def _pass_gate(carried: Tensor, z: Tensor, activation: Activation) -> Tensor:
    """Returns `carried` times the activation's derivative at `z`, in one pass over memory."""
    if activation.is_identity():
        return carried
    if activation.name == "relu":
        return torch.ops.aten.threshold_backward.default(carried, z, 0)
    return torch.ops.aten.leaky_relu_backward.default(carried, z, activation.negative_slope, False)
