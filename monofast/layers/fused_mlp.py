"""An `nn.Sequential` whose forward and backward passes are fused."""

# ruff: noqa: ANN001, ANN201 (TorchScript allows no second comment after `type: ignore`)

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from monofast import _compat
from monofast.network import capture, guards
from monofast.network.graph import Network
from monofast.ops.mlp.forward import network_output
from monofast.spec.tensors import autocast_dtype

_CALL = nn.Module.__call__  # `torch.fx` replaces it while it traces


@capture.container
class FusedMLP(nn.Sequential):
    """An `nn.Sequential` with fused forward and backward passes.

    It has the same constructor, results, errors and state dict. Each run of `Linear`, `ReLU` and
    `LeakyReLU` layers is one kernel call forward and one backward, which recomputes the activations
    and so keeps none. Any other layer, a hooked one and active dropout run as usual between the
    runs, and so do layers for which PyTorch's own ops are estimated to be faster. All layers run as
    usual under `torch.fx` and TorchScript, and for an input that is not a plain, dense,
    floating-point tensor.

    Args:
        *args: The layers, or one `OrderedDict` of them.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        >>> fused, x = mf.FusedMLP(*model), torch.rand(256, 4)  # the two have the same layers
        >>> torch.allclose(fused(x), model(x), atol=1e-6)
        True
    """

    # TorchScript must infer the result's type, which is that of the last layer.
    def forward(self, input):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact form)
            if not _is_watched():
                return _run_all(capture.leaves(self), input)
        for layer in self:
            input = layer(input)
        return input


def _is_watched() -> bool:
    """Whether something must see the call of each layer."""
    return guards.has_global_hooks() or torch.jit.is_tracing() or nn.Module.__call__ is not _CALL


def _run_all(modules: list[Any], input: Any) -> Any:
    while True:
        network, taken, reason = capture.match_layers(modules, capture.RELU_MLP, False)
        if reason is None:
            return _run(modules, network, input)
        input = modules[taken](_run(modules[:taken], network, input))
        modules = modules[taken + 1 :]


def _run(modules: list[Any], network: Network, input: Any) -> Any:
    """Returns the output of `modules`, which compute `network`."""
    if not network.parameters or not _is_plain(input):
        return _call_each(modules, input)
    weight = network.parameters[0]
    if weight.dtype.itemsize > 4 and autocast_dtype(input) is not None:
        return _call_each(modules, input)  # the op would cast a float64 weight; autocast does not
    if network.input_activation.name != "identity":  # it may work in place, so it is called
        start = [type(module) for module in modules].index(nn.Linear)
        input, modules = _call_each(modules[:start], input), modules[start:]
    if not weight.requires_grad and _needs_backward([input, *network.parameters]):
        input = input.clone()  # a frozen Linear does not save its input, so callers may edit it
    try:
        return network_output(network, input)
    except (TypeError, ValueError):
        pass  # the op refuses these dtypes or shapes, so torch computes them or words the error
    except RuntimeError:  # how it refuses a sparse weight, which is too rare to look for first
        if all(p is None or p.layout is torch.strided for p in network.parameters):
            raise
    return _call_each(modules, input)


def _call_each(modules: list[Any], input: Any) -> Any:
    for module in modules:
        input = module(input)
    return input


def _is_plain(input: Any) -> bool:
    """Whether `input` is an ordinary tensor, on which nothing overrides `F.linear`."""
    if (type(input) is not Tensor and type(input) is not nn.Parameter) or input.is_nested:
        return False
    if has_torch_function_unary(input) and not torch.compiler.is_compiling():
        # A default device is such a mode too, and a harmless one.
        return _compat.function_modes_are_default_devices()
    return True


def _needs_backward(tensors: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
