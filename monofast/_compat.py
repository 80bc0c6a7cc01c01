"""Every private name of torch that monofast uses, each with a stand-in for when it is missing.

A release of torch that drops one of these names costs a feature, which the comment on it names,
and never the import. Protected members that our own subclasses override or inherit, such as
`Module._apply`, stay with those subclasses.
"""

import contextlib
import itertools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

MISSING: list[str] = []
"""The names that this release of torch lacks."""


def _find(name: str, stand_in: Any) -> Any:
    """The object called `module:attribute`, or else `stand_in`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return stand_in


def _has(owner: object, *names: str) -> bool:
    absent = [name for name in names if not hasattr(owner, name)]
    MISSING.extend(absent)
    return not absent


# Transforms. Without any of these, a kernel might hide from one, so only the reference runs.

in_func_transform = _find("torch._C:_are_functorch_transforms_active", lambda: False)
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
has_storage = _find("torch._C:_has_storage", lambda _: False)
SEES_TRANSFORMS = _has(forward_ad, "_current_level") and not MISSING
# The public function is slower, and every op asks in both of its passes.
_is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)


def in_eager_transform() -> bool:
    """Whether eager code runs under `torch.func`, a dispatch mode, forward-mode AD or a tracer."""
    return (
        not SEES_TRANSFORMS
        or in_func_transform()
        or count_dispatch_modes() > 0
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


_NEEDS_EXPORT_FLAG = torch.__version__ < "2.13" and _has(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11 traces as True under `torch.compile` too."""
    if _NEEDS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


# Without it, a model of fake tensors is differentiated by autograd.
FakeTensor = _find("torch._subclasses:FakeTensor", Tensor)
# Without it, a model cannot be inspected inside a selective checkpoint.
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
# Without it, a model cannot be probed where saved-tensor hooks have been disabled.
saved_tensor_hooks_allowed = _find(
    "torch._C:_autograd._saved_tensors_hooks_is_enabled", lambda: True
)

# Without these, `FusedMLP` is not fused while a default device is set.
_function_modes = _find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DeviceContext = _find("torch.utils._device:DeviceContext", None)


def function_modes_are_default_devices() -> bool:
    return all(type(mode) is _DeviceContext for mode in _function_modes())


# Only builds with CUDA have it. The public way makes a `Stream` first, which takes longer.
current_stream_handle: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)


def apply_outside_transforms(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its wrapper for `torch.func`, which adds 5% to a small op."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_HAS_VERSION = _has(Tensor, "_version")
_NEW_VERSIONS = itertools.count(1)


def version(tensor: Tensor) -> int:
    """How often `tensor` has been written in place. Without it, a tensor always looks written."""
    return tensor._version if _HAS_VERSION else next(_NEW_VERSIONS)


# Hooks. Without these every module counts as hooked, so no model is fused.

_MODULE = nn.Module()
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
_SEES_HOOKS = _has(_MODULE, *_HOOK_TABLES)
_SEES_GLOBAL_HOOKS = _has(module_globals, *[f"_global{name}" for name in _HOOK_TABLES])


def has_hooks(module: nn.Module) -> bool:
    state = module.__dict__  # twice as quick as attributes, on a class with `__getattr__`
    return not _SEES_HOOKS or bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return not _SEES_HOOKS or bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks(harmless_pre_hook: Callable[..., Any]) -> bool:
    if not _SEES_GLOBAL_HOOKS:
        return True
    pre_hooks = module_globals._global_forward_pre_hooks
    return bool(
        module_globals._global_forward_hooks
        or (pre_hooks and any(hook is not harmless_pre_hook for hook in pre_hooks.values()))
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


# A module's own members by name. The public iterators give copies, ten times as slowly.

PARAMETER_TABLE = "_parameters"
_SEES_MEMBERS = _has(_MODULE, PARAMETER_TABLE, "_buffers", "_modules")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters if _SEES_MEMBERS else dict(module.named_parameters(recurse=False))


class _BufferTable(dict[str, Any]):
    """A copy of a module's buffers that, like the original, passes assignments on."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module.named_buffers(recurse=False))
        self.module = module

    def __setitem__(self, name: str, buffer: Any) -> None:
        setattr(self.module, name, buffer)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers if _SEES_MEMBERS else _BufferTable(module)


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules if _SEES_MEMBERS else dict(module.named_children())


# Compiled modules. Without this, a compiled MLP takes the autograd route.


def inside_compile_wrapper(module: Any) -> Any:
    """The module that `torch.compile` wrapped to make `module`, or else `module` itself."""
    is_wrapper = isinstance(module, nn.Module) and "_orig_mod" in submodules(module)
    return submodules(module)["_orig_mod"] if is_wrapper else module


# DDP. Without the first, a backward pass of a penalty alone is not averaged over the ranks, and
# `PrimalDual` raises when they drift apart. Without the second, every pass is averaged twice.

after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback", lambda _: None)
_check_reducer = _find(
    "torch.nn.parallel:DistributedDataParallel._check_reducer_finalized", lambda _: None
)


def ddp_is_averaging(wrapper: nn.Module) -> bool:
    try:
        _check_reducer(wrapper)
    except RuntimeError:
        return True
    return False


# FSDP2. Without these, a model that is itself an FSDP unit cannot be constrained.


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on `module`. Importing its class would take a second."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_shards(unit: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """For each parameter of an FSDP unit: what its module shows now, and the optimizer's shard."""
    try:
        state = unit._get_fsdp_state()
        several = hasattr(state, "_fsdp_param_groups")  # not in torch 2.11
        for group in state._fsdp_param_groups if several else [state._fsdp_param_group]:
            for managed in group.fsdp_params if group is not None else ():
                owner = managed._module_info
                yield getattr(owner.module, owner.param_name), managed.sharded_param
    except AttributeError as error:
        raise RuntimeError(
            f"monofast cannot read FSDP's parameters in torch {torch.__version__}. Keep the "
            "constrained model out of fully_shard, with ignored_params."
        ) from error
