"""Finds a model's DDP wrapper, and averages the gradients that the wrapper does not see."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from monofast import _compat
from monofast.distributed.fsdp import in_process_group

# DDP leaves no mark on the module that it wraps, so every wrapper is noted as it is built.
_WRAPPERS: weakref.WeakValueDictionary[int, DDP] = weakref.WeakValueDictionary()


def note_wrapper(module: nn.Module, *_: Any) -> None:
    """Records `module` if it is a DDP wrapper. This serves as a global module hook."""
    if isinstance(module, DDP) and not torch.compiler.is_compiling():
        _WRAPPERS[id(module)] = module


register_module_module_registration_hook(note_wrapper)


class _OlderWrappers:
    """Notes the wrappers that were built before monofast was imported, as they are called."""

    def __init__(self) -> None:
        self._may_exist = in_process_group()
        self._handle: Any = None

    def watch(self) -> None:
        if self._may_exist and self._handle is None:
            self._handle = register_module_forward_pre_hook(note_wrapper)

    def stop(self) -> None:
        """Removes the hook. A global forward hook slows every module, so it lasts for one step."""
        if self._handle is not None:
            self._handle.remove()
            self._handle = None


OLDER_WRAPPERS = _OlderWrappers()


def wrapper_of(parameters: Sequence[Tensor]) -> DDP | None:
    """Returns the DDP wrapper that trains any of `parameters`."""
    if _WRAPPERS:
        gc.collect()  # Otherwise only some ranks might still find a discarded wrapper.
    wanted = set(map(id, parameters))
    for wrapper in reversed(list(_WRAPPERS.values())):
        if not wanted.isdisjoint(map(id, wrapper.parameters())):
            return wrapper
    return None


def averaged(model: Any, result: Tensor) -> Tensor:
    """Returns `result`. If `model` is a DDP wrapper, its backward pass averages the gradients.

    DDP averages only the one backward pass that follows its own forward pass, and a penalty
    bypasses that. If DDP is averaging anyway, as it is for a penalty added to a loss, this is free.
    """
    model = _compat.inside_compile_wrapper(model) if in_process_group() else None
    if not (isinstance(model, DDP) and model.require_backward_grad_sync and result.requires_grad):
        return result
    note_wrapper(model)
    return _average_after_backward(result, id(model))


@torch.library.custom_op("monofast::average_after_backward", mutates_args=())
def _average_after_backward(result: Tensor, wrapper: int) -> Tensor:
    return result.clone()


@torch.library.custom_op("monofast::queue_average", mutates_args=())
def _queue_average(upstream: Tensor, wrapper: int) -> Tensor:
    if (model := _WRAPPERS.get(wrapper)) is not None:
        before = _gradient_versions(model)
        # This is queued before any gradient is ready, so it runs before DDP finishes its reduction.
        _compat.after_backward(lambda: _average(model, before))
    return upstream.clone()


def _gradient_versions(model: DDP) -> list[int | None]:
    return [None if p.grad is None else _compat.version(p.grad) for p in model.parameters()]


def _average(model: DDP, before: list[int | None]) -> None:
    if _compat.ddp_is_averaging(model):
        return
    if _gradient_versions(model) == before:  # `autograd.grad` accumulates nothing.
        return
    # What DDP has averaged already is equal on all ranks, and so stays as it is.
    for parameter in model.parameters():
        if parameter.grad is not None:
            gradient = parameter.grad.detach().div_(model.process_group.size())
            dist.all_reduce(gradient, group=model.process_group)


for _op in (_average_after_backward, _queue_average):
    _op.register_fake(lambda tensor, wrapper: torch.empty_like(tensor))
    _op.register_autograd(
        lambda ctx, upstream: (_queue_average(upstream, ctx.wrapper), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "wrapper", inputs[1]),
    )
