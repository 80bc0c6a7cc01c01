"""Keeps activation checkpointing from recomputing a probed model in the wrong mode.

A checkpoint inside the model runs its layers again in the backward pass, by when dropout is back
on. One around the caller runs the caller again in the middle of the probe, while dropout is off.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Scope = Callable[[], AbstractContextManager[object]]
Probe = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From rows to their partials and the detached output."""

_FOUND = "monofast found saved-tensor hooks, and probes again in a way that allows them"
_AUTOGRAD = torch._C._autograd


def without_hooks(probe: Callable[..., tuple[Tensor, Tensor]], *arguments: Any) -> Any:
    """`probe(*arguments)`, or None if it meets saved-tensor hooks, on which checkpoints rest."""
    if not _AUTOGRAD._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return probe(*arguments)
    try:
        _AUTOGRAD._saved_tensors_hooks_disable(_FOUND)
        return probe(*arguments)
    except RuntimeError as error:
        if _FOUND not in str(error):
            raise
        return None
    finally:
        _AUTOGRAD._saved_tensors_hooks_enable()


def isolated(
    probe: Probe, x: Tensor, scope: Scope, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """`probe(x)` on a graph of its own, whose backward pass runs inside `scope()`.

    The graph ends at `x`, at `weights` and at whatever leaves it reaches.
    """
    rows = x.detach().requires_grad_(x.requires_grad)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        partials, y = probe(rows)
    ends = _ends_of_graph(partials, weights)
    inputs = [x if end is rows else end for end in ends]
    return _InScope.apply((partials, ends, scope), *inputs), y


def _ends_of_graph(result: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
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
                "create_graph=True cannot pass through the partials of a model that is no plain "
                "MLP while activation checkpointing or other saved-tensor hooks are in use"
            )
        _ = ctx.saved_tensors  # raises if a weight was edited in place, which hooks would hide
        partials, ends, scope = ctx.inner
        with scope():
            grads = torch.autograd.grad(
                partials, ends, upstream, retain_graph=True, allow_unused=True
            )
        return None, *grads
