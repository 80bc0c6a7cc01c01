"""A forward pass and one reverse sweep per output, which give the partials of any function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from monofast import _compat
from monofast.ops.mlp.reference import surely_finite
from monofast.spec.tensors import acc_dtype

Model = Callable[[Tensor], Tensor]


class Wanted(NamedTuple):
    """Which partials to compute."""

    features: Tensor
    outputs: tuple[int, ...] | None = None  # None stands for all of them.
    # Whether a row's partials become NaN if the partial in any other column is not finite.
    checks_every_column: bool = False

    def select(self, gradient: Tensor) -> Tensor:
        """Returns the wanted columns of a `[rows, columns]` gradient."""
        partials = gradient.index_select(1, self.features)
        if not self.checks_every_column or surely_finite(gradient.detach()):
            return partials
        return partials.where(gradient.isfinite().all(1, keepdim=True), torch.nan)


def needs_vjp() -> bool:
    """Whether to use `func.vjp`, because `autograd.grad` cannot be traced.

    Otherwise `autograd.grad` is used, because `func.vjp` fails under eager checkpointing.
    """
    return is_compiling() or _compat.in_func_transform()


def sweep(
    layers: Sequence[Any], x: Tensor, wanted: Wanted, finite_input: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the wanted partials `[rows, outputs * features]` of `layers`, and all outputs.

    The partials are NaN in a row whose output is not finite, and with `finite_input` also in one
    whose input is not. The output is detached.
    """
    if needs_vjp():
        partials, y = _by_vjp(layers, x, wanted)
    elif torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        partials, y = _by_grad(layers, x, wanted, True)
    else:
        with torch.inference_mode(False), torch.enable_grad():
            wanted = wanted._replace(features=wanted.features.clone())
            partials, y = _by_grad(layers, x.detach(), wanted, False)
        partials = partials.detach()
    if finite_input and not surely_finite(x):
        total = x.detach().sum(1, keepdim=True, dtype=acc_dtype(x.dtype))
        partials = partials + (total - total)
    return partials, y


def _by_grad(
    layers: Sequence[Any], x: Tensor, wanted: Wanted, create_graph: bool
) -> tuple[Tensor, Tensor]:
    x = x.clone() if x.is_inference() else x
    x = x if x.requires_grad else x.detach().requires_grad_()
    value = x.clone()  # The first layer may work in place.
    for layer in layers:
        value = layer(value)
    y = check_output(value, x.shape[0])
    if not y.requires_grad:
        raise ValueError(
            "The model's output is detached from its input, so it has no partials. Remove the "
            "detach() or no_grad() that cuts the graph."
        )

    def pull_back(direction: Tensor) -> Tensor:
        (grad,) = torch.autograd.grad(y, x, direction, True, create_graph, allow_unused=True)
        if grad is None:
            raise ValueError(
                "The model's output does not depend differentiably on its input. If the features "
                "pass through embeddings or comparisons, use MonotoneConstraint."
            )
        return wanted.select(grad)

    return _assemble(pull_back, y, wanted.outputs)


def _by_vjp(layers: Sequence[Any], x: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor]:
    def model(rows: Tensor) -> Tensor:
        value = rows.clone()
        for layer in layers:
            value = layer(value)
        return check_output(value, x.shape[0])

    y, vjp = torch.func.vjp(model, x)[:2]
    return _assemble(lambda direction: wanted.select(vjp(direction)[0]), y, wanted.outputs)


def _assemble(
    pull_back: Model, y: Tensor, outputs: tuple[int, ...] | None
) -> tuple[Tensor, Tensor]:
    if y.shape[1] == 1:
        partials, total = pull_back(torch.ones_like(y)), y
    else:
        columns = torch.arange(y.shape[1], device=y.device)
        directions = [(columns == k).to(y.dtype) for k in outputs or range(y.shape[1])]
        partials = torch.cat([pull_back(direction.expand_as(y)) for direction in directions], 1)
        total = y.sum(1, keepdim=True, dtype=acc_dtype(y.dtype))
    # Adding zero times the total makes a row NaN if its output is not finite. It also gives the
    # last bias a gradient of zeros, which DDP waits for.
    if is_compiling():  # The compiler may fold a product with zero.
        return partials + (total - total), y.detach()
    return partials.add(total, alpha=0), y.detach()


def check_output(y: Any, rows: int | None) -> Tensor:
    """Returns the model's output as `[rows, outputs]`, or as it is if the rows are not known."""
    if not isinstance(y, Tensor) or not y.is_floating_point():
        found = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"model must return a floating-point tensor, got {found}")
    if 0 in y.shape[1:]:
        raise ValueError(f"model must return at least one output, got {[*y.shape]}")
    if rows is None:
        return y
    if rows == 1:  # The model may have squeezed the row dimension away.
        return y.reshape(1, -1)
    if y.ndim == 0 or y.shape[0] != rows:
        raise ValueError(f"model must return one row for each of {rows} rows, got {[*y.shape]}")
    return y if y.ndim == 2 else y.unsqueeze(-1).flatten(1)
