"""Keeps activation checkpointing from recomputing a probed model in the wrong mode.

A checkpoint inside the model runs its layers again in the backward pass, when dropout is back on.
A checkpoint around the caller runs the caller again in the middle of the probe, when it is off.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from monofast import _compat

Scope = Callable[[], AbstractContextManager[object]]
Probe = Callable[[Tensor], tuple[Tensor, Any]]
"""A probe maps the model's input to one differentiable result and other, detached results."""

_FOUND = "monofast found saved-tensor hooks, and probes again in a way that allows them"


def outside_checkpoints() -> AbstractContextManager[object]:
    """Returns a context in which operations save their tensors out of any checkpoint's sight."""
    if torch.compiler.is_compiling() or not _compat.saved_tensor_hooks_allowed():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def without_hooks(probe: Probe, x: Tensor) -> tuple[Tensor, Any] | None:
    """Returns `probe(x)`, or None if it meets saved-tensor hooks, which checkpoints use."""
    if not _compat.saved_tensor_hooks_allowed():
        return probe(x)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(_FOUND):
            return probe(x)
    except RuntimeError as error:
        if _FOUND not in str(error):
            raise
        return None


def isolated(
    probe: Probe, x: Tensor, scope: Scope, weights: Sequence[Tensor]
) -> tuple[Tensor, Any]:
    """Returns `probe(x)`, computed on a separate graph whose backward pass runs in `scope()`.

    The graph ends at `x`, at `weights` and at whatever leaves it reaches.
    """
    rows = x.detach().requires_grad_(x.requires_grad)
    with outside_checkpoints():
        partials, rest = probe(rows)
    ends = ends_of_graph(partials, weights)
    inputs = [x if end is rows else end for end in ends]
    return _InScope.apply((partials, ends, scope), *inputs), rest


def ends_of_graph(result: Tensor, weights: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns the leaves and the `weights` at which the graph of `result` ends."""
    stops = {weight.grad_fn: weight for weight in weights if weight.grad_fn is not None}
    nodes: list[Any] = [result.grad_fn]
    ends, seen = [], {None, result.grad_fn}
    for node in nodes:
        if (end := stops.get(node, getattr(node, "variable", None))) is not None:
            ends.append(end)
            continue
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return ends


class _InScope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: tuple[Tensor, list[Tensor], Scope], *inputs: Tensor) -> Tensor:
        ctx.inner = inner
        ctx.save_for_backward(*inputs)
        return inner[0].detach().clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot pass through the partials of this model while "
                "activation checkpointing or other saved-tensor hooks are in use. Turn them off."
            )
        # Reading these raises if a weight was edited in place, which the hooks would hide.
        _ = ctx.saved_tensors
        partials, ends, scope = ctx.inner
        with scope():
            grads = torch.autograd.grad(
                partials, ends, upstream, retain_graph=True, allow_unused=True
            )
        return None, *grads
