"""A layer with signed weights and the sign switches after it, as one call and one step of autograd.

At the widths of a tabular model, a call per layer would cost more than the kernels do.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monofast.ops import backend, switch_reference
from monofast.ops.chain import as_rows, autocast_dtype
from monofast.ops.engine import Engine
from monofast.ops.switch_activation import Activation
from monofast.ops.switch_reference import Columns

Switches = Sequence[tuple[Activation, bool]]
"""Each switch's activation, and whether that is on its output."""

_LEAST_UNFUSED_WORK = 2**24  # multiply-adds in a layer; fewer cannot repay a call per layer
_LEAST_SIGNED_ROWS = 256  # fewer cannot repay making the signed weight by torch's ops


def fused_tower(
    x: Tensor, gain: Tensor, parameters: Sequence[Any], columns: Columns, switches: Switches
) -> Tensor | None:
    """The output, or None unless this is an ordinary eager call with a kernel for every layer.

    `parameters` are the weights of all layers, the signed one first, and then their biases.
    """
    rows = as_rows(x)
    widths = backend.ordinary_widths(rows, parameters)
    if not widths or 0 in widths or gain.dtype is not x.dtype or autocast_dtype(x) is not None:
        return None
    engine = backend.pick("tower_forward", rows, (gain,), widths[:2])
    if engine is None:
        return None
    for sizes in itertools.pairwise(widths[1:]):
        if not engine.takes("switch_forward", rows, sizes, 0):
            return None
    if x.dtype.itemsize == 2 and not _pays(engine, rows, widths):
        return None
    signs = backend.constant(columns.signs, torch.int32, x.device)
    plan = engine, columns, (signs, columns[1:]), switches, widths[-1]
    if torch.is_grad_enabled():
        y = Tower.call(plan, rows, gain, *parameters)
    else:
        y, _ = _forward(plan, rows, gain, parameters, False)
    return y if rows is x else y.reshape(*x.shape[:-1], widths[-1])


Plan = tuple[Engine, Columns, Any, Switches, int]
"""The engine, the columns, those again as the kernels read them, the switches, the outputs."""


def _pays(engine: Engine, x: Tensor, widths: tuple[int, ...]) -> bool:
    """Whether the largest layer's kernel is the faster way. In half precision it may not be."""
    layers = [*itertools.pairwise(widths)]
    largest = max(layers, key=math.prod)
    rows, is_signed = x.shape[0], largest is layers[0]
    if rows * math.prod(largest) < _LEAST_UNFUSED_WORK or (is_signed and rows < _LEAST_SIGNED_ROWS):
        return True
    return engine.pays("mlp_forward" if is_signed else "switch_forward", x, largest, 0, (rows, ()))


def _forward(
    plan: Plan, x: Tensor, gain: Tensor, parameters: Sequence[Any], save: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, if `save`, the values between the layers."""
    engine, _, first, switches, outputs = plan
    y = x.new_empty(x.shape[0], outputs)
    launch = engine.launch(x)
    return y, engine.module.tower_forward(launch, first, switches, x, gain, parameters, save, y)


class Tower(backend.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, gain: Tensor, *parameters: Any) -> Tensor:
        ctx.plan = plan
        y, tape = _forward(plan, x, gain, parameters, True)
        ctx.save_for_backward(tape, x, gain, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        engine, columns, first, switches, _ = ctx.plan
        tape, *inputs = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if backend.backward_needs_reference(upstream):

            def forward(x: Tensor, gain: Tensor, *parameters: Tensor) -> Tensor:
                weights, biases = parameters[: len(switches) + 1], parameters[len(switches) + 1 :]
                x = F.linear(
                    x, switch_reference.signed_weight(weights[0], gain, columns), biases[0]
                )
                for weight, bias, how in zip(weights[1:], biases[1:], switches, strict=True):
                    x = switch_reference.switch(x, weight, bias, *how)
                return x

            return None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        grads = backend.empty_gradients(inputs, wanted)
        layers = first, switches, inputs[0], inputs[1], inputs[2:]
        engine.module.tower_backward(
            engine.launch(upstream), *layers, tape, upstream, grads[0], grads[1], grads[2:]
        )
        return None, *grads
