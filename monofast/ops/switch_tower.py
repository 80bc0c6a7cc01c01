"""A linear layer and the sign switches after it, as a single step of autograd.

At the widths of a tabular model, a step of autograd per layer would cost more than the kernels do.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops import backend, switch_reference
from monofast.ops.chain import Chain, as_rows, autocast_dtype
from monofast.ops.mlp import mlp_backward, mlp_forward
from monofast.ops.switch import switch_backward, switch_forward
from monofast.ops.switch_activation import Activation

Switches = Sequence[tuple[Activation, bool]]
"""Each switch's activation, and whether that is on its output."""


def fused_tower(x: Tensor, parameters: Sequence[Any], switches: Switches) -> Tensor | None:
    """The output, or None unless the kernels can run every layer of this eager call.

    `parameters` are the weights of all layers, the linear one first, and then their biases.
    """
    if (dtype := autocast_dtype(x)) is not None:
        x, parameters = x.to(dtype), Chain(parameters, ()).to(dtype).parameters
    rows = as_rows(x)
    widths = backend.ordinary_widths(rows, parameters)
    if not widths or 0 in widths:
        return None
    engine = backend.pick("mlp_forward", rows, (), widths[:2])
    if engine is None:
        return None
    for sizes in itertools.pairwise(widths[1:]):
        if not engine.takes("switch_forward", rows, sizes, 0):
            return None
    if torch.is_grad_enabled():
        y = Tower.call(switches, rows, *parameters)
    else:
        y = _forward(rows, parameters, switches, None)
    return y if rows is x else y.reshape(*x.shape[:-1], widths[-1])


def _forward(
    x: Tensor, parameters: Sequence[Any], switches: Switches, kept: list[Any] | None
) -> Tensor:
    """Appends to `kept`, if given, each switch's input and what else its backward pass reads."""
    depth = len(switches) + 1
    x = mlp_forward(x, parameters[::depth], (), parameters[0].shape[0])
    for layer, ((_, family, shape), on_output) in enumerate(switches, 1):
        save = on_output and kept is not None
        weight, bias = parameters[layer::depth]
        results = switch_forward(x, weight, bias, family, shape, on_output, save)
        if kept is not None:
            kept += x, results[1] if save else None
        x = results[0]
    return x


def _reference(switches: Switches, x: Tensor, *parameters: Any) -> Tensor:
    depth = len(switches) + 1
    x = F.linear(x, parameters[0], parameters[depth])
    for layer, how in enumerate(switches, 1):
        x = switch_reference.switch(x, parameters[layer], parameters[layer + depth], *how)
    return x


class Tower(backend.Function):
    @staticmethod
    def forward(ctx: Any, switches: Switches, x: Tensor, *parameters: Any) -> Tensor:
        ctx.switches = switches
        kept = [x, *parameters]
        y = _forward(x, parameters, switches, kept)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        switches, kept, wanted = ctx.switches, list(ctx.saved_tensors), ctx.needs_input_grad[1:]
        if backend.backward_needs_reference(upstream):
            forward = functools.partial(_reference, switches)
            inputs = kept[: len(wanted)]
            return None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        # In `kept`, `wanted` and `grads`, x comes first, then the weights and then the biases.
        depth = len(switches) + 1
        grads: list[Any] = [None] * len(wanted)
        weight = depth
        for (_, family, shape), on_output in reversed(switches):
            saved, x, bias = kept.pop(), kept.pop(), weight + depth
            own = True, wanted[weight], wanted[bias]
            layer = x, kept[weight], kept[bias], family, shape, on_output
            found = switch_backward(upstream, saved, *layer, own)
            upstream, (_, grads[weight], grads[bias]) = found[0], backend.spread(found, own)
            weight -= 1
        own = wanted[0], wanted[1], wanted[1 + depth]
        if any(own):
            found = mlp_backward(upstream, (kept[0], kept[1], kept[1 + depth]), (), own)
            grads[0], grads[1], grads[1 + depth] = backend.spread(found, own)
        return None, *grads
