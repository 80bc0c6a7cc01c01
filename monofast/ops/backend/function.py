"""What the ops' autograd Functions share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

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
        """`apply`, which also compiles when no argument needs a gradient.

        In that case Dynamo guesses from the number of arguments whether `forward` takes a context.
        """
        if is_compiling():
            needed = any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
            if not (needed and torch.is_grad_enabled()):
                return cls.forward(_NoContext(), *arguments)
        return cls.apply(*arguments)


def distinct(tensors: Sequence[Any]) -> Sequence[Any]:
    """Returns `tensors` as arguments for a Function, which Dynamo will not give a tensor twice."""
    if is_compiling():
        return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    return tensors


def backward_needs_reference(upstream: Tensor) -> bool:
    """Whether a backward pass is itself differentiated (`create_graph=True`) or batched."""
    if is_compiling():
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
