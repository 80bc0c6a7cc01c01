"""Consecutive sign switches as one native call and one node of the autograd graph.

At the widths of a tabular model, a call per layer would cost more than the kernels do. The stack
of a `SwitchMLP` starts with a signed layer, and a lone `SwitchLinear` is a stack of one.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monofast.network.activations import Activation
from monofast.network.graph import Network, SignedColumns, count_outputs, widths_if_plain
from monofast.ops import backend
from monofast.ops.backend.engine import Engine
from monofast.ops.switch import reference
from monofast.spec.tensors import as_rows, autocast_dtype

_LEAST_UNFUSED_WORK = 2**24  # multiply-adds in a layer; fewer cannot repay a call per layer
_LEAST_SIGNED_ROWS = 256  # fewer cannot repay making the signed weight with torch's ops


def run_if_supported(network: Network, x: Tensor) -> Tensor | None:
    """Applies a `SwitchMLP`'s stack, or returns None if its layers should be called one by one."""
    if network.signed is None:
        return None
    rows, parameters, log_scale = as_rows(x), network.parameters, network.signed[1]
    if log_scale.dtype is not x.dtype or autocast_dtype(x) is not None:
        return None
    if torch.compiler.is_dynamo_compiling():
        widths: tuple[int, ...] | None = network.check(x)
    else:
        widths = widths_if_plain(rows, parameters)
    if not widths or 0 in widths:
        return None
    engine = backend.select_backend("mlp_forward", rows, (log_scale, *parameters), widths[:2])
    if engine is None:
        return None
    for sizes in itertools.pairwise(widths[1:]):
        if not engine.supports("switch_forward", rows, sizes, 0):
            return None
    if x.dtype.itemsize == 2 and not _is_faster(engine, rows, widths):
        return None
    y = run(network, widths, rows)
    return y if rows is x else y.reshape(*x.shape[:-1], widths[-1])


def _is_faster(engine: Engine, x: Tensor, widths: tuple[int, ...]) -> bool:
    """Whether the largest layer's kernel is the faster way. In half precision it may not be."""
    layers = [*itertools.pairwise(widths)]
    work = [math.prod(sizes) for sizes in layers]
    largest, rows = work.index(max(work)), x.shape[0]
    if rows * work[largest] < _LEAST_UNFUSED_WORK or (largest == 0 and rows < _LEAST_SIGNED_ROWS):
        return True
    kernel = "mlp_forward" if largest == 0 else "switch_forward"
    return engine.is_faster(kernel, x, layers[largest], 0, (rows, ()))


class _Formulas(NamedTuple):
    """What the layers of a stack compute, apart from their tensors."""

    activations: Sequence[Activation]
    switches: Sequence[str | None]
    columns: SignedColumns | None
    for_kernels: tuple[Sequence[float], Sequence[bool], Tensor | None, Sequence[float]]
    """The arguments `activations`, `on_output`, `signs` and `scaling` of the ops below."""
    for_tape: tuple[Any, ...]
    """The last arguments of `tape_bytes`."""


def _formulas(
    activations: tuple[Activation, ...],
    switches: tuple[str | None, ...],
    columns: SignedColumns | None,
    device: torch.device,
) -> _Formulas:
    on_output = tuple([switch == "output" for switch in switches])
    signs = None if columns is None else backend.constant(columns.signs, torch.int32, device)
    scaling = () if columns is None else backend.specialized(columns[1:])
    for_kernels = backend.encode(activations).numbers, on_output, signs, scaling
    families = tuple([activation.kind.family for activation in activations])
    for_tape = families, on_output, columns is not None
    return _Formulas(activations, switches, columns, for_kernels, for_tape)


_remembered_formulas = functools.lru_cache(maxsize=256)(_formulas)


def run(network: Network, widths: tuple[int, ...], x: Tensor) -> Tensor:
    """Applies `network` to the rows `x`, for which `select_backend` has chosen the kernels."""
    columns, log_scale = network.signed or (None, None)
    describe = _formulas if torch.compiler.is_dynamo_compiling() else _remembered_formulas
    formulas = describe(tuple(network.activations), tuple(network.switches), columns, x.device)
    if not torch.is_grad_enabled():
        return switch_forward(x, log_scale, network.parameters, *formulas.for_kernels, 0)[0]
    size = backend.tape_bytes("switch", x.shape[0], widths, x.dtype, *formulas.for_tape)
    return SwitchStack.call(formulas, size, x, log_scale, *network.parameters)


@backend.registered()
def switch_forward(
    x: Tensor,
    log_scale: Tensor | None,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    on_output: Sequence[bool],
    signs: Tensor | None,
    scaling: Sequence[float],
    tape_bytes: int,
) -> list[Tensor]:
    """Returns the output, and then the tape unless `tape_bytes` is 0."""
    y = x.new_empty(x.shape[0], count_outputs(parameters))
    tape = x.new_empty(tape_bytes, dtype=torch.uint8) if tape_bytes else None
    layers = parameters, activations, on_output, x, log_scale, signs, scaling
    backend.launch("switch_forward", x, *layers, y, tape)
    return [y] if tape is None else [y, tape]


@backend.registered()
def switch_backward(
    upstream: Tensor,
    tape: Tensor | None,
    x: Tensor,
    log_scale: Tensor | None,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    on_output: Sequence[bool],
    signs: Tensor | None,
    scaling: Sequence[float],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Returns the wanted ones among the gradients of `x`, `log_scale` and the parameters."""
    shaped_like: list[Any] = [x, log_scale, *parameters]
    grads = backend.empty_gradients(shaped_like[:-1], wanted[:-1])
    # The last bias may be None because it was not saved, so its size comes from the output.
    grads.append(x.new_empty(upstream.shape[1]) if wanted[-1] else None)
    layers = parameters, activations, on_output, x, log_scale, signs, scaling
    backend.launch("switch_backward", x, *layers, tape, upstream, grads[0], grads[1], grads[2:])
    return backend.present(grads)


class SwitchStack(backend.Function):
    """Saves each layer's input. A switch on the input activates that again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        formulas: _Formulas,
        tape_bytes: int,
        x: Tensor,
        log_scale: Tensor | None,
        *parameters: Any,
    ) -> Tensor:
        ctx.formulas = formulas
        y, *tape = switch_forward(x, log_scale, parameters, *formulas.for_kernels, tape_bytes)
        if formulas.switches[-1] != "output":
            # No gradient depends on the last bias, so it may be edited in place, as in `nn.Linear`.
            parameters = (*parameters[:-1], None)
        ctx.save_for_backward(tape[0] if tape else None, x, log_scale, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, x, log_scale, *parameters = ctx.saved_tensors
        formulas: _Formulas = ctx.formulas
        wanted = ctx.needs_input_grad[2:]
        if backend.backward_needs_reference(upstream):
            last_weight = parameters[len(formulas.switches) - 1]
            parameters[-1] = reference.bias_for_gradient(last_weight, parameters[-1], wanted[-1])

            def forward(x: Tensor, log_scale: Tensor, *parameters: Tensor) -> Tensor:
                signed = None if formulas.columns is None else (formulas.columns, log_scale)
                network = Network(parameters, formulas.activations, (), formulas.switches, signed)
                return reference.output(network, x)

            inputs = [x, log_scale, *parameters]
            return None, None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        how = formulas.for_kernels
        found = switch_backward(upstream, tape, x, log_scale, parameters, *how, wanted)
        return None, None, *backend.spread(found, wanted)
