"""Checks that calling a module does what its type says, and nothing else."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from monofast import _compat
from monofast.distributed import ddp

_FORWARDS: dict[type, Callable[..., Any]] = {}


def remember_forward(module_type: type[nn.Module]) -> None:
    """Notes the present `forward` of a type, so that a later patch of the class is noticed."""
    _FORWARDS[module_type] = module_type.forward


def why_not_plain(module: nn.Module) -> str | None:
    """Says what makes calling `module` differ from what its type says, if anything does."""
    if _compat.has_hooks(module):
        return "has hooks"
    module_type = type(module)
    if "forward" in module.__dict__ or (
        module_type in _FORWARDS and module_type.forward is not _FORWARDS[module_type]
    ):
        return "has its forward replaced"
    return None


has_global_hooks = functools.partial(_compat.has_global_hooks, ddp.note_wrapper)
"""Whether a hook is registered for all modules, other than the one that looks for DDP."""
