"""An `nn.Sequential` whose forward and backward passes are fused."""

# ruff: noqa: ANN001, ANN201 (TorchScript allows no second comment after `type: ignore`)

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, has_torch_function_unary
from torch.utils._device import DeviceContext

from monofast import structure
from monofast.ops.chain import Chain, autocast_dtype
from monofast.ops.mlp import chain_mlp
from monofast.ops.reference import activate

_CALL = nn.Module.__call__  # `torch.fx` replaces it while it traces


class FusedMLP(nn.Sequential):
    """`nn.Sequential`, with the same constructor, results, errors and `state_dict`.

    Each run of `Linear`, `ReLU` and `LeakyReLU` layers is one kernel call. Any other layer, a
    hooked one and active dropout run as usual between the runs. So do all layers for a tracer or
    TorchScript, and for an input that is not a plain, dense, floating-point tensor.
    """

    # TorchScript must infer the result's type, which is that of the last layer.
    def forward(self, input):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact form)
            if not _is_watched():
                return _run_all(structure.leaves(self), input)
        for layer in self:
            input = layer(input)
        return input


def _is_watched() -> bool:
    """Whether something must see the call of each layer."""
    return structure.has_global_hooks() or torch.jit.is_tracing() or nn.Module.__call__ is not _CALL


def _run_all(layers: list[Any], input: Any) -> Any:
    while True:
        unread = iter(layers)
        parameters, slopes, other, problem = structure.read_run(unread, False)
        if not problem:
            return _run(layers, parameters, slopes, input)
        rest = list(unread)
        input = other(_run(layers[: -len(rest) - 1], parameters, slopes, input))
        layers = rest


def _run(layers: list[Any], parameters: list[Any], slopes: list[float], input: Any) -> Any:
    """The output of plain layers, of which `read_run` gave the parameters and slopes."""
    if not parameters or not _is_plain(input):
        return _call_each(layers, input)
    weight = parameters[0]
    if weight.dtype.itemsize > 4 and autocast_dtype(input) is not None:
        return _call_each(layers, input)  # the op would cast a float64 weight; autocast does not
    if slopes[0] != 1:  # an activation before the first Linear may work in place
        first = [type(layer) for layer in layers].index(nn.Linear)
        input, layers = _call_each(layers[:first], input), layers[first:]
    if not weight.requires_grad and _needs_backward([input, *parameters]):
        input = input.clone()  # a frozen Linear does not save its input, so callers may edit it
    try:
        output = chain_mlp(Chain(parameters, slopes[1:-1]), input)
    except (TypeError, ValueError):
        pass  # the op refuses these dtypes or shapes, so torch computes them or words the error
    except RuntimeError:  # how it refuses a sparse weight, which is too rare to look for first
        if all(p is None or p.layout is torch.strided for p in parameters):
            raise
    else:
        return output if slopes[-1] == 1 else activate(output, slopes[-1])
    return _call_each(layers, input)


def _call_each(layers: list[Any], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input


def _is_plain(input: Any) -> bool:
    """Whether `input` is an ordinary tensor, on which nothing overrides `F.linear`."""
    if (type(input) is not Tensor and type(input) is not nn.Parameter) or input.is_nested:
        return False
    if has_torch_function_unary(input) and not torch.compiler.is_compiling():
        # A default device is such a mode too, and a harmless one.
        return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
    return True


def _needs_backward(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


structure.CONTAINERS.add(FusedMLP)
