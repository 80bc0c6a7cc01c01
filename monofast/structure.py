"""Recognises a plain MLP: a module that provably is a chain of Linear and ReLU-like layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as module_globals

from monofast.distributed import ddp, fsdp
from monofast.ops.chain import Chain, check_floating

CONTAINERS: set[type] = {nn.Sequential}
"""Exact types that call their children in order."""

# As they were at import, to notice a class whose `forward` has been patched since.
_FORWARDS = {
    kind: kind.forward
    for kind in (nn.Sequential, nn.Linear, nn.ReLU, nn.LeakyReLU, nn.Identity, nn.Dropout)
}
# Layers that are continuous, treat each row alone, and act the same in training and in eval mode.
_ROW_WISE = {
    *(nn.Linear, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.ELU, nn.CELU, nn.SELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign),
    *(nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Softshrink, nn.Tanhshrink),
}
_LINEAR, _RELU = nn.Linear, nn.ReLU
_WIDEST_IDENTITY = 256  # its cost is the square of its width
_ORDINARY_TENSORS = (nn.Parameter, Tensor, FakeTensor)


def read_run(layers: Iterator[Any], deployed: bool) -> tuple[list[Any], list[float], Any, str]:
    """Takes plain layers from `layers`, with dropout off if `deployed`.

    Returns their weights and then their biases; the slope of the activation before each weight and
    after the last; and the first layer that is not plain, with the reason, or else None and "".
    """
    weights: list[Any] = []
    biases, slopes, problem = [], [1.0], ""
    for layer in layers:
        kind = type(layer)
        if kind not in _FORWARDS and kind not in CONTAINERS:
            problem = "is not exactly Linear, ReLU, LeakyReLU, Dropout, Identity or Sequential"
        elif altered := alteration(layer):
            problem = altered
        elif kind is _LINEAR:
            own = layer._parameters
            weight, bias = own.get("weight"), own.get("bias", ...)
            if type(weight) in _ORDINARY_TENSORS and (
                bias is None or type(bias) in _ORDINARY_TENSORS
            ):
                weights.append(weight)
                biases.append(bias)
                slopes.append(1.0)
            else:
                problem = "has a weight or bias that is no parameter, or of a tensor subclass"
        elif kind is _RELU or kind is nn.LeakyReLU:
            if slopes[-1] >= 0:
                slopes[-1] *= 0.0 if kind is _RELU else layer.negative_slope
            else:
                problem = "follows a LeakyReLU of negative slope"
        elif kind is nn.Dropout and not deployed and layer.training and layer.p > 0:
            problem = "drops units"
        if problem:
            return weights + biases, slopes, layer, problem
    return weights + biases, slopes, None, ""


def alteration(module: nn.Module) -> str | None:
    """What, if anything, makes calling `module` differ from what its type says."""
    state = module.__dict__  # twice as quick as attributes, on a class with `__getattr__`
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return "has hooks"
    kind = type(module)
    if "forward" in state or (kind in _FORWARDS and kind.forward is not _FORWARDS[kind]):
        return "has its forward replaced"
    return None


def has_global_hooks() -> bool:
    pre_hooks = module_globals._global_forward_pre_hooks
    return bool(
        module_globals._global_forward_hooks
        or (pre_hooks and any(hook is not ddp.note_wrapper for hook in pre_hooks.values()))
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def leaves(container: nn.Module) -> list[Any]:
    """The layers of a container in order, with unaltered containers inside it opened."""
    found = []
    for child in container._modules.values():
        if type(child) in CONTAINERS and child is not None and alteration(child) is None:
            found += leaves(child)
        else:
            found.append(child)
    return found


def row_wise_layers(model: Any) -> list[Any] | None:
    """The deployed layers of a `Sequential` that needs no inspection and no change of mode."""
    if type(model) is not nn.Sequential or alteration(model) is not None or has_global_hooks():
        return None
    layers = []
    for layer in leaves(model):
        kind = type(layer)
        known = kind in _ROW_WISE or kind is nn.Dropout or _acts_on_last_axis(layer)
        if not known or alteration(layer) is not None:
            return None
        if kind is not nn.Dropout:
            layers.append(layer)
    return None if fsdp.is_sharded(model) else layers


def _acts_on_last_axis(layer: Any) -> bool:
    if type(layer) in (nn.LayerNorm, nn.RMSNorm):
        return len(layer.normalized_shape) == 1
    return type(layer) in (nn.Softmax, nn.LogSoftmax, nn.GLU) and layer.dim == -1


def unwrap(model: Any) -> Any:
    """The module inside `torch.compile` and DDP, neither of which can be differentiated twice."""
    while isinstance(model, nn.Module) and type(model) not in CONTAINERS:
        if model._forward_hooks or model._forward_pre_hooks:
            break
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._modules["_orig_mod"]
        else:
            break
    return model


def read_mlp(model: Any, gather: bool = True) -> Chain | str:
    """The deployed `model` as a chain, or the reason why it is not a plain MLP.

    Sharded weights are gathered, which every rank must do; without `gather` they are only shapes.
    """
    if type(model) not in CONTAINERS:
        model = unwrap(model)
    if not isinstance(model, nn.Module):
        return "the model is not an nn.Module"
    if has_global_hooks():
        return "global module hooks are registered"
    opened = type(model) in CONTAINERS and alteration(model) is None
    parameters, slopes, layer, problem = read_run(iter(leaves(model) if opened else [model]), True)
    if problem:
        if fsdp.is_sharded(model):
            return _read_sharded(model, gather)
        return f"{type(layer).__name__} {problem}"
    if not parameters:
        return "the model has no Linear layer"
    if slopes[0] == slopes[-1] == 1:
        return Chain(parameters, slopes[1:-1])
    # The kernels put activations between layers only, so one at either end gets an identity layer.
    weights, biases = parameters[: len(slopes) - 1], parameters[len(slopes) - 1 :]
    ends = [(slopes[0], weights[0].shape[-1]), (slopes[-1], weights[-1].shape[0])]
    if any(slope != 1 and width > _WIDEST_IDENTITY for slope, width in ends):
        return f"an activation at the model's end is more than {_WIDEST_IDENTITY} units wide"
    if slopes[0] != 1:
        weights, biases, slopes = (
            [_identity(weights[0], -1), *weights],
            [None, *biases],
            [1.0, *slopes],
        )
    if slopes[-1] != 1:
        weights, biases, slopes = (
            [*weights, _identity(weights[-1], 0)],
            [*biases, None],
            [*slopes, 1.0],
        )
    return Chain(weights + biases, slopes[1:-1])


@torch.compiler.disable
def _read_sharded(model: nn.Module, gather: bool) -> Chain | str:
    with fsdp.Unsharded(model, gather=False).in_place():
        chain = read_mlp(model)
    if gather and not isinstance(chain, str):
        with fsdp.Unsharded(model).in_place():
            chain = read_mlp(model)
    return chain if isinstance(chain, str) else GatheredChain(*chain)


class GatheredChain(Chain):
    """A chain whose weights were gathered from shards."""

    def penalty_rows(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        check_floating(x, "x")  # FSDP's mixed precision gives it another dtype than the shards'
        return super().penalty_rows(x.to(self.parameters[0].dtype))


def _identity(weight: Tensor, dim: int) -> Tensor:
    return torch.eye(weight.shape[dim], dtype=weight.dtype, device=weight.device)
