"""The input partials of any module or callable, by autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from monofast.deployed import as_deployed
from monofast.ops.chain import autocast_dtype, raise_mismatch
from monofast.ops.reference import poison
from monofast.structure import unwrap

Model = Callable[[Tensor], Tensor]


def jacobian(model: Model, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The partials `[rows, outputs, features]` of the deployed model, and its detached output."""
    if not callable(model):
        raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
    model = unwrap(model)
    try:
        return _jacobian(model, x, features)
    except RuntimeError:
        check_placement(model, x)  # only now, since a model may move or cast its input itself
        raise


def check_placement(model: Model, x: Tensor) -> None:
    """Raises if no parameter of `model` has the device and the dtype of `x`."""
    parameters = list(model.named_parameters()) if isinstance(model, nn.Module) else []
    casts = autocast_dtype(x) is not None
    if parameters and not any(
        p.device == x.device and (casts or p.dtype == x.dtype) for _, p in parameters
    ):
        raise_mismatch(parameters[0][1], f"the model's {parameters[0][0]}", x)


def _jacobian(model: Model, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    # Only the math kernel of attention can be differentiated twice.
    with as_deployed(model), sdpa_kernel(SDPBackend.MATH):
        # autograd.grad fails when traced, and func.vjp under eager activation checkpointing.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return _by_vjp(model, x, features)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            return _by_grad(model, x, features, create_graph=True)
        with torch.inference_mode(False), torch.enable_grad():
            partials, y = _by_grad(model, x.detach(), features.clone(), create_graph=False)
        return partials.detach(), y


def _by_grad(
    model: Model, x: Tensor, features: Tensor, create_graph: bool
) -> tuple[Tensor, Tensor]:
    x = x.view_as(x) if x.requires_grad else x.clone().requires_grad_()
    y = _outputs(model, x)
    if not y.requires_grad:
        raise ValueError("model's output is detached from its input, so it has no partials")

    def pull_back(direction: Tensor) -> Tensor:
        (grad,) = torch.autograd.grad(
            y, x, direction, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
        if grad is None:
            raise ValueError("model's output does not depend differentiably on its input")
        return grad

    return _assemble(pull_back, x, y, features)


def _by_vjp(model: Model, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    y, vjp = torch.func.vjp(lambda rows: _outputs(model, rows), x)[:2]
    return _assemble(lambda direction: vjp(direction)[0], x, y, features)


def _assemble(pull_back: Model, x: Tensor, y: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    directions = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
    grads = [
        pull_back(direction.expand_as(y)).index_select(1, features) for direction in directions
    ]
    return torch.stack(grads, 1) + poison(x, y).to(x.dtype), y.detach()


def _outputs(model: Model, x: Tensor) -> Tensor:
    """The model's output as `[rows, outputs]`."""
    y: Any = model(x.clone())  # a copy, since a first layer may work in place
    if not isinstance(y, Tensor) or not y.is_floating_point():
        found = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"model must return a floating-point tensor, got {found}")
    rows = x.shape[0]
    if rows == 1:  # the model may have squeezed the row dimension away
        return y.reshape(1, -1)
    if y.ndim == 0 or y.shape[0] != rows:
        raise ValueError(f"model must return one row for each of {rows} rows, got {[*y.shape]}")
    return y.unsqueeze(-1).flatten(1)
