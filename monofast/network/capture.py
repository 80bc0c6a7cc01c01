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
from monofast.network.activations import (
    IDENTITY,
    KINDS,
    NAME_OF_MODULE,
    activation_of,
)
from monofast.network.graph import Network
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
_PLAIN_OR_NONE = (*_PLAIN_TENSORS, type(None))
_WIDEST_IDENTITY = 256  # an identity layer costs the square of its width

for _type in (*_CONTAINERS, *_KNOWN, *_NORMS, *_ALONG_AN_AXIS):
    remember_forward(_type)


def container(module_type: _ModuleType) -> _ModuleType:
    """Declares that a subclass of `nn.Sequential` computes what `nn.Sequential` does."""
    _CONTAINERS.add(module_type)
    remember_forward(module_type)
    return module_type


def layer(module_type: _ModuleType) -> _ModuleType:
    """Declares that a module is one layer of a network, with parameters `weight` and `bias`.

    Its method `formula()` returns its entries in `Network.activations`, `switches` and `signed`.
    """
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
    weights: list[Any] = []
    switches: list[str | None] = []
    biases, owners, signed = [], [], None
    activations = [IDENTITY]  # the one before the first layer, and then the one after each
    taken, reason = 0, None
    for module in modules:
        module_type = type(module)
        reason = why_not_plain(module) if module_type in accepted else "cannot be fused"
        if reason:
            break
        if module_type in NAME_OF_MODULE:
            both = activations[-1].then(activation_of(module))
            if both is None or (switches and switches[-1]):
                reason = "follows another activation, with which it cannot be merged"
                break
            activations[-1] = both
        elif module_type is nn.Dropout:
            if not deployed and module.training and module.p > 0:
                reason = "drops units"
                break
        else:
            own = _compat.own_parameters(module)
            weight, bias = own.get("weight"), own.get("bias", ...)
            if type(weight) not in _PLAIN_TENSORS or type(bias) not in _PLAIN_OR_NONE:
                reason = "has a weight or bias that is not a plain parameter"
                break
            activation, switch = IDENTITY, None
            if module_type is not nn.Linear:
                activation, switch, own_signed = module.formula()
                if own_signed is not None and weights:
                    reason = "is signed, which only a first layer can be"
                    break
                signed = signed or own_signed
            weights.append(weight)
            biases.append(bias)
            activations.append(activation)
            owners.append(module)
            switches.append(switch)
        taken += 1
    network = Network(weights + biases, activations[1:], owners, switches, signed, activations[0])
    return network, taken, reason


class Captured(NamedTuple):
    """A model's network, or None and the reason why it has none."""

    network: Network | None
    reason: str = ""


def capture(model: Any, accepted: Collection[type] = _KNOWN, gather: bool = True) -> Captured:
    """Reads `model` as it will be deployed, from modules of the `accepted` types.

    Sharded weights are gathered, which every rank must then do. Without `gather` they have their
    shapes and no values.
    """
    if type(model) not in _CONTAINERS:
        model = unwrap(model)
    if not isinstance(model, nn.Module):
        return Captured(None, "the model is not an nn.Module")
    if has_global_hooks():
        return Captured(None, "global module hooks are registered")
    opened = type(model) in _CONTAINERS and why_not_plain(model) is None
    modules = leaves(model) if opened else [model]
    network, taken, reason = match_layers(modules, accepted, True)
    if reason is None:
        return Captured(network) if network.parameters else Captured(None, "the model has no layer")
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
    network = captured.network
    if network is None or network.input_activation is network.activations[-1] is IDENTITY:
        return captured
    before, weights, biases = network.input_activation, network.weights, network.biases
    activations, modules = network.activations, network.modules
    ends = [(before, weights[0].shape[-1]), (activations[-1], weights[-1].shape[0])]
    if any(not end.is_identity() and width > _WIDEST_IDENTITY for end, width in ends):
        reason = f"an activation at the model's end is more than {_WIDEST_IDENTITY} units wide"
        return Captured(None, reason)
    if not before.is_identity():
        weights, biases = [_identity(weights[0], -1), *weights], [None, *biases]
        activations, modules = [before, *activations], [None, *modules]
    if not activations[-1].is_identity():
        weights, biases = [*weights, _identity(weights[-1], 0)], [*biases, None]
        activations, modules = [*activations, IDENTITY], [*modules, None]
    padded = Network([*weights, *biases], activations, modules, is_gathered=network.is_gathered)
    return Captured(padded)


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
