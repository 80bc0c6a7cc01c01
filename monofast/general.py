"""The input partials of any module or callable, by autograd."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward, saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend, sdpa_kernel

from monofast import recomputed, sharded
from monofast.deployed import as_deployed
from monofast.ops.chain import autocast_dtype, raise_mismatch
from monofast.ops.engine import real_dtype
from monofast.structure import unwrap

Model = Callable[[Tensor], Tensor]

# Modules that call no attention, no cuDNN RNN and no compiled code, and so need no settings.
_ELEMENTARY = {nn.Sequential, nn.Linear, nn.Identity, nn.Dropout, nn.LayerNorm, nn.BatchNorm1d} | {
    getattr(nn, name) for name in nn.modules.activation.__all__ if name != "MultiheadAttention"
}


def jacobian(model: Model, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The partials `[rows, outputs * features]` of the deployed model, and its detached output.

    The partials are at least float32, and NaN in a row whose input or output is not finite.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
    model = unwrap(model)
    try:
        if sharded.is_sharded(model):
            return _of_sharded(model, x, features)
        return _jacobian(model, x, features, None)
    except RuntimeError:
        check_placement(model, x)  # only now, since a model may move or cast its input itself
        raise


def check_placement(model: Model, x: Tensor) -> None:
    """Raises if no parameter of `model` has the device and the dtype of `x`."""
    parameters = list(model.named_parameters()) if isinstance(model, nn.Module) else []
    casts = autocast_dtype(x) is not None or sharded.is_sharded(model)
    if parameters and not any(
        p.device == x.device and (casts or p.dtype == x.dtype) for _, p in parameters
    ):
        raise_mismatch(parameters[0][1], f"the model's {parameters[0][0]}", x)


@torch.compiler.disable
def _of_sharded(model: nn.Module, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    whole = sharded.Whole(model)
    if whole.weights:  # FSDP's mixed precision gives activations another dtype than the shards'
        x = x.to(whole.weights[0].dtype)
    with whole.in_place():
        return _jacobian(model, x, features, whole)


def _jacobian(
    model: Model, x: Tensor, features: Tensor, whole: sharded.Whole | None
) -> tuple[Tensor, Tensor]:
    deployed = as_deployed(model)
    with deployed:
        if _is_elementary(deployed.modules):
            return _differentiate(model, x, features, deployed, whole)
        with _twice_differentiable(deployed.modules):
            return _differentiate(model, x, features, deployed, whole)


def _is_elementary(modules: list[nn.Module]) -> bool:
    for module in modules:
        if type(module) not in _ELEMENTARY or "_compiled_call_impl" in module.__dict__:
            return False
    return bool(modules)


@contextlib.contextmanager
def _twice_differentiable(modules: list[nn.Module]) -> Iterator[None]:
    """Steers torch away from the kernels that have no second derivative."""
    if is_compiling():
        with sdpa_kernel(SDPBackend.MATH):
            yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in modules):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        if any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in modules):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not modules and sharded.in_process_group() and "torch.distributed.fsdp" in sys.modules:
            # The callable may hide FSDP's hooks, which free the weights that the graph has saved.
            stack.enter_context(saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t))
        yield


def _differentiate(
    model: Model, x: Tensor, features: Tensor, deployed: as_deployed, whole: sharded.Whole | None
) -> tuple[Tensor, Tensor]:
    # autograd.grad fails when traced, and func.vjp under eager activation checkpointing.
    if is_compiling() or torch._C._are_functorch_transforms_active():
        return _by_vjp(model, x, features)
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.enable_grad():
            partials, y = _by_grad(model, x.detach(), features.clone(), False)
        return partials.detach(), y
    if not deployed.modules:
        return _by_grad(model, x, features, True)
    if (found := recomputed.without_hooks(_by_grad, model, x, features, True)) is not None:
        return found

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        in_place = contextlib.nullcontext() if whole is None else whole.in_place()
        with in_place, deployed, _twice_differentiable(deployed.modules):
            yield

    weights = () if whole is None else whole.weights
    return recomputed.isolated(lambda x: _by_grad(model, x, features, True), x, scope, weights)


def _by_grad(
    model: Model, x: Tensor, features: Tensor, create_graph: bool
) -> tuple[Tensor, Tensor]:
    if x.requires_grad:
        x, rows = x.detach(), x.view_as(x)
    else:
        rows = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
    y = _outputs(model, rows)
    if not y.requires_grad:
        raise ValueError("model's output is detached from its input, so it has no partials")

    def pull_back(direction: Tensor) -> Tensor:
        # `autograd.grad`, without argument checks that cost a twentieth of a small penalty.
        (grad,) = _engine_run_backward(
            (y,), (direction,), True, create_graph, (rows,), True, accumulate_grad=False
        )
        if grad is None:
            raise ValueError("model's output does not depend differentiably on its input")
        return grad

    return _assemble(pull_back, x, y, features)


def _by_vjp(model: Model, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    y, vjp = torch.func.vjp(lambda rows: _outputs(model, rows), x)[:2]
    return _assemble(lambda direction: vjp(direction)[0], x.detach(), y, features)


def _assemble(pull_back: Model, x: Tensor, y: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    real, outputs = real_dtype(x.dtype), y.shape[1]
    if outputs == 1:
        partials, total = pull_back(torch.ones_like(y)).index_select(1, features), y
    else:
        directions = torch.eye(outputs, dtype=y.dtype, device=y.device)
        grads = [pull_back(one.expand_as(y)).index_select(1, features) for one in directions]
        partials, total = torch.cat(grads, 1), y.sum(1, keepdim=True, dtype=real)
    # Zero times this is the NaN of a bad row, and gives the last bias its gradient of zeros.
    total = x.sum(1, keepdim=True, dtype=real) + total
    if is_compiling():  # which may fold a product with zero
        return partials + (total - total), y.detach()
    return partials.add(total, alpha=0), y.detach()


def _outputs(model: Model, x: Tensor) -> Tensor:
    """The model's output as `[rows, outputs]`."""
    y: Any = model(x.clone())  # a copy, since a first layer may work in place
    if not isinstance(y, Tensor) or not y.is_floating_point():
        found = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"model must return a floating-point tensor, got {found}")
    rows = x.shape[0]
    if rows == 1:  # the model may have squeezed the row dimension away
        return y.reshape(1, -1)
    if y.ndim == 0 or y.shape[0] != rows:
        raise ValueError(f"model must return one row for each of {rows} rows, got {[*y.shape]}")
    return y if y.ndim == 2 else y.unsqueeze(-1).flatten(1)
