"""Consecutive sign switches as one native call and one node of the autograd graph.

At the widths of a tabular model, a call per layer would cost more than the kernels do. The stack
of a `SwitchMLP` starts with a signed layer, and a lone `SwitchLinear` is a stack of one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monofast.network.graph import Layer, Network, SignedColumns, count_outputs, widths_if_plain
from monofast.ops import backend
from monofast.ops.backend.engine import Engine
from monofast.ops.switch import reference
from monofast.spec.tensors import as_rows, autocast_dtype

_LEAST_UNFUSED_WORK = 2**24  # multiply-adds in a layer; fewer cannot repay a call per layer
_LEAST_SIGNED_ROWS = 256  # fewer cannot repay making the signed weight with torch's ops


def run_if_supported(network: Network, x: Tensor) -> Tensor | None:
    """Applies a `SwitchMLP`'s stack, or returns None if its layers should be called one by one."""
    rows, parameters, log_scale = as_rows(x), network.parameters(), network.layers[0].log_scale
    if log_scale is None or log_scale.dtype is not x.dtype or autocast_dtype(x) is not None:
        return None
    if any(layer.switch is None for layer in network.layers[1:]):
        return None
    if torch.compiler.is_compiling():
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
    y = run(network, parameters, widths, rows)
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
    """What the layers of a stack compute, apart from their parameters."""

    encoded: backend.Encoded
    on_output: Sequence[bool]
    columns: SignedColumns | None
    signs: Tensor | None  # these two are `columns` as the kernels read them
    scaling: Sequence[float]

    def kernel_arguments(self) -> tuple[Any, Any, Any, Any]:
        return self.encoded.numbers, self.on_output, self.signs, self.scaling

    def network(self, log_scale: Tensor | None, parameters: Sequence[Any]) -> Network:
        layers = [
            layer._replace(switch="output" if on_output else "input")
            for layer, on_output in zip(
                Network.of_parameters(parameters, self.encoded.activations).layers,
                self.on_output,
                strict=True,
            )
        ]
        if self.columns is not None:
            layers[0] = Layer(*layers[0][:2], columns=self.columns, log_scale=log_scale)
        return Network(layers)


def run(network: Network, parameters: Sequence[Any], widths: tuple[int, ...], x: Tensor) -> Tensor:
    """Applies `network` to the rows `x`, for which `select_backend` has chosen the kernels."""
    activations, on_output = [], []
    for layer in network.layers:
        activations.append(layer.activation)
        on_output.append(layer.switch == "output")
    columns, log_scale = network.layers[0].columns, network.layers[0].log_scale
    signs = None if columns is None else backend.constant(columns.signs, torch.int32, x.device)
    scaling = () if columns is None else backend.specialized(columns[1:])
    formulas = _Formulas(backend.encode(activations), on_output, columns, signs, scaling)
    if not torch.is_grad_enabled():
        return switch_forward(x, log_scale, parameters, *formulas.kernel_arguments(), 0)[0]
    families = tuple([activation.kind.family for activation in activations])
    size = backend.tape_bytes(
        "switch", x.shape[0], widths, x.dtype, families, tuple(on_output), columns is not None
    )
    return SwitchStack.call(formulas, size, *backend.distinct([x, log_scale, *parameters]))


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
    depth = len(on_output)
    weights: Sequence[Any] = parameters[:depth]
    grads = backend.empty_gradients([x, log_scale, *weights], wanted[:-depth])
    for weight, wants_bias in zip(weights, wanted[-depth:], strict=True):
        grads.append(weight.new_empty(weight.shape[0]) if wants_bias else None)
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
        ctx.formulas, depth = formulas, len(formulas.on_output)
        y, *tape = switch_forward(
            x, log_scale, parameters, *formulas.kernel_arguments(), tape_bytes
        )
        # A bias that is only added is not saved, so it may be edited in place, as in `nn.Linear`.
        biases = [parameters[depth + i] if formulas.on_output[i] else None for i in range(depth)]
        if depth > 1:  # the layers after it see its value
            biases = [*parameters[depth:]]
        ctx.save_for_backward(tape[0] if tape else None, x, log_scale, *parameters[:depth], *biases)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, x, log_scale, *parameters = ctx.saved_tensors
        formulas: _Formulas = ctx.formulas
        wanted = ctx.needs_input_grad[2:]
        if backend.backward_needs_reference(upstream):
            last_weight = parameters[len(formulas.on_output) - 1]
            parameters[-1] = reference.bias_for_gradient(last_weight, parameters[-1], wanted[-1])

            def forward(x: Tensor, log_scale: Tensor | None, *parameters: Tensor) -> Tensor:
                return reference.output(formulas.network(log_scale, parameters), x)

            inputs = [x, log_scale, *parameters]
            return None, None, *backend.reference_gradients(forward, inputs, wanted, upstream)
        how = formulas.kernel_arguments()
        found = switch_backward(upstream, tape, x, log_scale, parameters, *how, wanted)
        return None, None, *backend.spread(found, wanted)
