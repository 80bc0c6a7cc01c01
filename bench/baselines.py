"""The penalty and the partials, as a careful user would write them without monofast."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Penalty = Callable[[nn.Sequential, Tensor, Tensor, Tensor, float | Tensor], Tensor]
"""Maps (model, x, features, signs, t) to one mean hinge per feature, for a one-output model."""


def autograd_partials(model: nn.Module, x: Tensor, features: Tensor) -> Tensor:
    """Computes the partials with autograd, so that their gradient needs a double backward pass."""
    x = x.detach().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return grad.index_select(1, features)


def autograd_hinge(
    model: nn.Module, x: Tensor, features: Tensor, signs: Tensor, t: float | Tensor
) -> Tensor:
    return F.relu(t - signs * autograd_partials(model, x, features)).mean(0)


def gate(delta: Tensor, activation: Tensor) -> Tensor:
    """Returns `delta` where a ReLU's `activation` is positive, and zero elsewhere."""
    if torch.compiler.is_compiling() and delta.is_cpu:
        # Inductor would keep a boolean mask, which makes its CPU code three times slower.
        return delta * activation.sign()
    return torch.ops.aten.threshold_backward(delta, activation, 0)


def relu(x: Tensor) -> Tensor:
    """Computes `F.relu`. In compiled CPU code it avoids the slow boolean mask, as `gate` does."""
    if torch.compiler.is_compiling() and x.is_cpu:
        return gate(x, x.detach().relu())
    return F.relu(x)


def closed_form_partials(model: nn.Sequential, x: Tensor, features: Tensor) -> Tensor:
    """Computes a ReLU MLP's partials by hand. With the backward pass, a layer costs four GEMMs."""
    *hidden, last = [layer for layer in model if isinstance(layer, nn.Linear)]
    activations = []
    with torch.no_grad():
        for layer in hidden:
            x = F.linear(x, layer.weight, layer.bias).relu_()
            activations.append(x)
    delta = last.weight.expand(len(x), -1)
    weights = [layer.weight for layer in hidden]
    weights[0] = weights[0].index_select(1, features)
    for weight, activation in zip(weights[::-1], activations[::-1], strict=True):
        delta = gate(delta, activation) @ weight
    return delta


def closed_form_hinge(
    model: nn.Sequential, x: Tensor, features: Tensor, signs: Tensor, t: float | Tensor
) -> Tensor:
    return F.relu(t - signs * closed_form_partials(model, x, features)).mean(0)
