"""What the ops' autograd Functions share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from monofast import _compat
from monofast.ops.backend.tracing import is_transformed


class _NoContext:
    """Stands for autograd's context where no backward pass will follow."""

    def save_for_backward(self, *_: Tensor | None) -> None:
        pass


class Function(torch.autograd.Function):
    """An autograd Function whose `forward` takes any number of parameters."""

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """`apply`, for a call that `select_backend` has accepted."""
        if not is_dynamo_compiling():
            return _compat.apply_outside_transforms(cls)(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            # Dynamo would guess from the number of arguments whether `forward` takes a context.
            return cls.forward(_NoContext(), *arguments)
        # Dynamo refuses to give a Function one tensor twice, as tied weights would.
        return cls.apply(*[a.view_as(a) if isinstance(a, Tensor) else a for a in arguments])


def backward_needs_reference(upstream: Tensor) -> bool:
    """Whether a backward pass is itself differentiated (`create_graph=True`) or batched."""
    if is_dynamo_compiling():
        return False
    return torch.is_grad_enabled() or not _compat.has_storage(upstream) or is_transformed()


def reference_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    upstream: Tensor,
) -> Sequence[Tensor | None]:
    """Returns autograd's gradients of `function(*inputs)`, differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the gradients of inputs that are, or derive from, one tensor.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = function(*aliases)
    targets = [cast(Tensor, alias) for alias, want in zip(aliases, wanted, strict=True) if want]
    found = torch.autograd.grad(
        result, targets, upstream, create_graph=create_graph, materialize_grads=True
    )
    return spread(found, wanted)


def empty_gradients(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """Returns uninitialised results for a backward kernel, and None where none is wanted."""
    if all(wanted):
        return [*map(torch.empty_like, tensors)]
    return [torch.empty_like(t) if want else None for t, want in zip(tensors, wanted, strict=True)]


def present(tensors: list[Any]) -> list[Tensor]:
    """Leaves out the Nones, which a registered op cannot return. `spread` puts them back."""
    return [tensor for tensor in tensors if tensor is not None]


def spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """Returns `values` at the wanted places, and None at the others."""
    if len(values) == len(wanted):
        return values
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]
