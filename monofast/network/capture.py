"""Reads a model's modules as a `Network`, if they provably compute one.

The modules are read again on every call, so a new hook or a swapped layer is never missed. Only
exact types count, since a subclass may compute anything.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from monofast import _compat
from monofast.distributed import fsdp
from monofast.network.activations import IDENTITY, KINDS, NAME_OF_MODULE, activation_of
from monofast.network.graph import Layer, Network
from monofast.network.guards import has_global_hooks, remember_forward, why_not_plain

_ModuleType = TypeVar("_ModuleType", bound=type[nn.Module])

_CONTAINERS: set[type] = {nn.Sequential}
_KNOWN: set[type] = {nn.Linear, nn.Dropout, *NAME_OF_MODULE}
RELU_MLP = frozenset(
    [nn.Linear, nn.Dropout, *(kind.module for kind in KINDS.values() if kind.is_piecewise_linear)]
)
"""The types of module that the MLP kernels and the closed form of the partials can take."""

_NORMS, _ALONG_AN_AXIS = (nn.LayerNorm, nn.RMSNorm), (nn.Softmax, nn.LogSoftmax, nn.GLU)
_PLAIN_TENSORS = (nn.Parameter, Tensor, _compat.FakeTensor)
_WIDEST_IDENTITY = 256  # an identity layer costs the square of its width

for _type in (*_CONTAINERS, *_KNOWN, *_NORMS, *_ALONG_AN_AXIS):
    remember_forward(_type)


def container(module_type: _ModuleType) -> _ModuleType:
    """Declares that a subclass of `nn.Sequential` computes what `nn.Sequential` does."""
    _CONTAINERS.add(module_type)
    remember_forward(module_type)
    return module_type


def layer(module_type: _ModuleType) -> _ModuleType:
    """Declares that a module computes the `Layer` which its `as_layer(weight, bias)` returns."""
    _KNOWN.add(module_type)
    remember_forward(module_type)
    return module_type


def leaves(sequential: Any) -> list[Any]:
    """Returns the modules of a `Sequential` in order, with plain containers inside it opened."""
    found = []
    for child in sequential:
        if type(child) in _CONTAINERS and why_not_plain(child) is None:
            found += leaves(child)
        else:
            found.append(child)
    return found


def match_layers(
    modules: Sequence[Any], accepted: Collection[type], deployed: bool
) -> tuple[Network, int, str | None]:
    """Reads as many of `modules` as make up one network.

    Args:
        modules: Modules that are called one after another.
        accepted: The types that the caller can compute.
        deployed: Whether dropout counts as off, whatever its mode.

    Returns:
        The network, the number of modules in it, and what is wrong with the next one, if any.
    """
    layers: list[Layer] = []
    input_activation = activation = IDENTITY
    linear: Any = None  # the last `nn.Linear`, whose activation is not yet known in full
    weight: Any = None
    bias: Any = None
    taken, reason = 0, None
    for module in modules:
        module_type = type(module)
        if module_type not in accepted:
            reason = "is not a layer that can be fused"
        elif reason := why_not_plain(module):
            pass
        elif module_type is nn.Dropout:
            reason = "drops units" if not deployed and module.training and module.p > 0 else None
        elif module_type in NAME_OF_MODULE:
            both = (
                activation.then(activation_of(module)) if linear is not None or not layers else None
            )
            if both is None:
                reason = "follows another activation, with which it cannot be merged"
            else:
                activation = both
        else:
            own = _compat.own_parameters(module)
            new_weight, new_bias = own.get("weight"), own.get("bias", ...)
            if type(new_weight) not in _PLAIN_TENSORS or (
                new_bias is not None and type(new_bias) not in _PLAIN_TENSORS
            ):
                reason = "has a weight or bias that is not a plain parameter"
            else:
                if linear is not None:
                    layers.append(Layer(weight, bias, activation, linear))
                elif not layers:
                    input_activation = activation
                linear, weight, bias, activation = module, new_weight, new_bias, IDENTITY
                if module_type is not nn.Linear:
                    layers.append(module.as_layer(weight, bias))
                    linear = None
        if reason:
            break
        taken += 1
    if linear is not None:
        layers.append(Layer(weight, bias, activation, linear))
    return Network(layers, input_activation if layers else activation), taken, reason


class Captured(NamedTuple):
    """A model's network, or None and the reason why it has none."""

    network: Network | None
    reason: str = ""


def capture(model: Any, accepted: Collection[type] = _KNOWN, gather: bool = True) -> Captured:
    """Reads `model` as it will be deployed, from modules of the `accepted` types.

    Sharded weights are gathered, which every rank must then do. Without `gather` they have their
    shapes and no values.
    """
    model = unwrap(model)
    if not isinstance(model, nn.Module):
        return Captured(None, "the model is not an nn.Module")
    if has_global_hooks():
        return Captured(None, "global module hooks are registered")
    opened = type(model) in _CONTAINERS and why_not_plain(model) is None
    modules = leaves(model) if opened else [model]
    network, taken, reason = match_layers(modules, accepted, True)
    if reason is None:
        return Captured(network) if network.layers else Captured(None, "the model has no layer")
    if fsdp.is_sharded(model):
        return _capture_sharded(model, accepted, gather)
    return Captured(None, f"{type(modules[taken]).__name__} {reason}")


@torch.compiler.disable
def _capture_sharded(model: nn.Module, accepted: Collection[type], gather: bool) -> Captured:
    with fsdp.Unsharded(model, gather=False).in_place():
        network, reason = capture(model, accepted)
    if gather and network is not None:
        with fsdp.Unsharded(model).in_place():
            network, reason = capture(model, accepted)
    return Captured(network and network._replace(is_gathered=True), reason)


def capture_relu_mlp(model: Any, gather: bool = True) -> Captured:
    """`capture` for the closed form of the partials, whose network starts and ends linear.

    An activation at either end of the model gets an identity layer beyond it.
    """
    captured = capture(model, RELU_MLP, gather)
    if captured.network is None:
        return captured
    layers, before, is_gathered = captured.network
    after = layers[-1].activation
    if before.is_identity() and after.is_identity():
        return captured
    ends = [(before, layers[0].weight.shape[-1]), (after, layers[-1].weight.shape[0])]
    if any(not end.is_identity() and width > _WIDEST_IDENTITY for end, width in ends):
        reason = f"an activation at the model's end is more than {_WIDEST_IDENTITY} units wide"
        return Captured(None, reason)
    if not before.is_identity():
        layers = [Layer(_identity(layers[0].weight, -1), None, before), *layers]
    if not after.is_identity():
        layers = [*layers, Layer(_identity(layers[-1].weight, 0), None)]
    return Captured(Network(layers, IDENTITY, is_gathered))


def _identity(weight: Tensor, dim: int) -> Tensor:
    return torch.eye(weight.shape[dim], dtype=weight.dtype, device=weight.device)


def row_wise_modules(model: Any) -> list[Any] | None:
    """Returns the modules of a `Sequential` that autograd can probe as they are, or else None.

    Each is continuous, treats every row alone, and acts alike in training and in eval mode. Dropout
    is left out, as it is when the model is deployed.
    """
    if type(model) is not nn.Sequential or why_not_plain(model) or has_global_hooks():
        return None
    modules = leaves(model)
    if any(not _is_row_wise(module) or why_not_plain(module) for module in modules):
        return None
    return None if fsdp.is_sharded(model) else [m for m in modules if type(m) is not nn.Dropout]


def _is_row_wise(module: Any) -> bool:
    if type(module) in _NORMS:
        return len(module.normalized_shape) == 1
    return module.dim == -1 if type(module) in _ALONG_AN_AXIS else type(module) in _KNOWN


def unwrap(model: Any) -> Any:
    """Returns the module inside `torch.compile` and DDP, which cannot be differentiated twice."""
    while type(model) not in _CONTAINERS and isinstance(model, nn.Module):
        is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
        inner = model.module if is_ddp else _compat.inside_compile_wrapper(model)
        if inner is model or _compat.has_forward_hooks(model):
            break
        model = inner
    return model
