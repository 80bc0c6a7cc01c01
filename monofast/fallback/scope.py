"""Calls a model in the middle of training, in a state in which autograd can probe it.

That state is eval mode, with FSDP's weights gathered, and with no kernel or checkpoint that would
break a second derivative.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from monofast.distributed import fsdp
from monofast.fallback import checkpointing
from monofast.fallback.eval_mode import eval_mode
from monofast.fallback.sweeps import Model, needs_vjp
from monofast.network.capture import leaves
from monofast.spec.tensors import autocast_dtype, raise_mismatch

_Rest = TypeVar("_Rest")
Probe = Callable[[Tensor, list[Tensor]], tuple[Tensor, _Rest]]
"""A probe takes the input and the running buffers. Only its first result has a gradient."""


def run(model: Model, x: Tensor, probe: Probe[_Rest]) -> tuple[Tensor, _Rest]:
    """Returns the result of `probe`, which calls `model` on `x` or on points like it."""
    if torch.compiler.is_compiling() and _has_rnn(eval_mode(model).modules):
        # The compiler cannot trace a recurrent layer, and a graph break inside a sweep is fatal.
        return torch.compiler.disable(run)(model, x, probe)
    try:
        if fsdp.is_sharded(model):
            return _run_unsharded(model, x, probe)
        return _run(model, x, probe, None)
    except RuntimeError:
        explain_failure(model, x)
        raise


def explain_failure(model: Model, x: Tensor) -> None:
    """Raises a clearer error than torch's if `x` does not fit the model.

    Call it only after the model has failed, since a model may move or cast its input itself.
    """
    check_placement(model, x)
    first = next(iter(leaves(model)), None) if type(model) is nn.Sequential else model
    if type(first) is nn.Linear and first.in_features != x.shape[-1]:
        raise ValueError(
            f"the model's first layer takes {first.in_features} features, "
            f"but x has {x.shape[-1]} features"
        )


def check_placement(model: Model, x: Tensor) -> None:
    """Raises if no parameter of `model` has the device and the dtype of `x`."""
    parameters = list(model.named_parameters()) if isinstance(model, nn.Module) else []
    casts = autocast_dtype(x) is not None or fsdp.is_sharded(model)
    if parameters and not any(
        p.device == x.device and (casts or p.dtype == x.dtype) for _, p in parameters
    ):
        raise_mismatch(parameters[0][1], f"the model's {parameters[0][0]}", x)


@torch.compiler.disable
def _run_unsharded(model: nn.Module, x: Tensor, probe: Probe[Any]) -> tuple[Tensor, Any]:
    unsharded = fsdp.Unsharded(model)
    if unsharded.weights:  # Under FSDP's mixed precision, `x` and the shards differ in dtype.
        x = x.to(unsharded.weights[0].dtype)
    with unsharded.in_place():
        return _run(model, x, probe, unsharded)


def _run(
    model: Model, x: Tensor, probe: Probe[Any], unsharded: fsdp.Unsharded | None
) -> tuple[Tensor, Any]:
    deployed = eval_mode(model)

    def call(points: Tensor) -> tuple[Tensor, Any]:
        return probe(points, deployed.running_buffers)

    if needs_vjp():
        with deployed, sdpa_kernel(SDPBackend.MATH):
            return call(x)
    with deployed, twice_differentiable(deployed.modules):
        if not deployed.modules or not torch.is_grad_enabled():
            return call(x)
        if (found := checkpointing.without_hooks(call, x)) is not None:
            return found

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            in_place = contextlib.nullcontext() if unsharded is None else unsharded.in_place()
            with in_place, deployed, twice_differentiable(deployed.modules):
                yield

        weights = () if unsharded is None else unsharded.weights
        return checkpointing.isolated(call, x, scope, weights)


def _has_rnn(modules: list[nn.Module]) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in modules)


@contextlib.contextmanager
def twice_differentiable(modules: list[nn.Module]) -> Iterator[None]:
    """Steers torch away from the kernels that have no second derivative."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if _has_rnn(modules):
            cudnn = torch.backends.cudnn  # Its `flags` context would reset every other flag.
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        # Any function that the model calls may be compiled. Torch refuses to change the stance
        # from inside a compiled region.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not modules and fsdp.in_process_group() and "torch.distributed.fsdp" in sys.modules:
            # The callable may hide FSDP's hooks, which free the weights that the graph has saved.
            stack.enter_context(saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t))
        yield
