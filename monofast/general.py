"""The input partials of any module or callable, by autograd."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend, sdpa_kernel

from monofast import recomputed, sharded
from monofast.deployed import as_deployed
from monofast.ops.chain import autocast_dtype, raise_mismatch
from monofast.structure import leaves, modeless_layers, unwrap
from monofast.sweeps import Model, Wanted, by_grad, by_vjp


def jacobian(
    model: Model, x: Tensor, features: Tensor, outputs: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor]:
    """The partials `[rows, outputs * features]` of the deployed model, and its detached output.

    The partials are NaN in a row whose input or output is not finite. Each output costs a sweep,
    so if `outputs` are given the others get zeros.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
    model, wanted = unwrap(model), Wanted(features, outputs)
    try:
        if sharded.is_sharded(model):
            return _of_sharded(model, x, wanted)
        return _jacobian(model, x, wanted, None)
    except RuntimeError:
        check_placement(model, x)  # only now, since a model may move or cast its input itself
        _check_width(model, x)
        raise


def _check_width(model: Model, x: Tensor) -> None:
    first = next(iter(leaves(model)), None) if type(model) is nn.Sequential else model
    if type(first) is nn.Linear and first.in_features != x.shape[1]:
        raise ValueError(
            f"the model's first layer takes {first.in_features} features, "
            f"but x has {x.shape[1]} features"
        )


def check_placement(model: Model, x: Tensor) -> None:
    """Raises if no parameter of `model` has the device and the dtype of `x`."""
    parameters = list(model.named_parameters()) if isinstance(model, nn.Module) else []
    casts = autocast_dtype(x) is not None or sharded.is_sharded(model)
    if parameters and not any(
        p.device == x.device and (casts or p.dtype == x.dtype) for _, p in parameters
    ):
        raise_mismatch(parameters[0][1], f"the model's {parameters[0][0]}", x)


@torch.compiler.disable
def _of_sharded(model: nn.Module, x: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor]:
    whole = sharded.Whole(model)
    if whole.weights:  # FSDP's mixed precision gives activations another dtype than the shards'
        x = x.to(whole.weights[0].dtype)
    with whole.in_place():
        return _jacobian(model, x, wanted, whole)


def _jacobian(
    model: Model, x: Tensor, wanted: Wanted, whole: sharded.Whole | None
) -> tuple[Tensor, Tensor]:
    # autograd.grad fails when traced, and func.vjp under eager activation checkpointing.
    if is_compiling() or torch._C._are_functorch_transforms_active():
        with as_deployed(model), sdpa_kernel(SDPBackend.MATH):
            return by_vjp(model, x, wanted)
    if whole is None and (layers := modeless_layers(model)) is not None:
        return by_grad(layers, x, wanted)

    deployed = as_deployed(model)
    with deployed, _twice_differentiable(deployed.modules):
        probe = functools.partial(by_grad, [model], wanted=wanted)
        if not deployed.modules or not torch.is_grad_enabled():
            return probe(x)
        if (found := recomputed.without_hooks(probe, x)) is not None:
            return found

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            in_place = contextlib.nullcontext() if whole is None else whole.in_place()
            with in_place, deployed, _twice_differentiable(deployed.modules):
                yield

        return recomputed.isolated(probe, x, scope, () if whole is None else whole.weights)


@contextlib.contextmanager
def _twice_differentiable(modules: list[nn.Module]) -> Iterator[None]:
    """Steers torch away from the kernels that have no second derivative."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in modules):
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)  # `cudnn.flags` would reset every other flag
        if any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in modules):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not modules and sharded.in_process_group() and "torch.distributed.fsdp" in sys.modules:
            # The callable may hide FSDP's hooks, which free the weights that the graph has saved.
            stack.enter_context(saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t))
        yield
