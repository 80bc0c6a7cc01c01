"""Keeps a constraint on the module that is being trained, when its parent swaps that module.

PEFT freezes a head that it is to save, and trains a copy inside a wrapper. It wraps an adapted
layer likewise. Neither tells the original, so a global hook watches the parents.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from monofast._compat import submodules, version
from monofast.distributed import fsdp
from monofast.fallback.traits import parameters_of

_PATIENCE = 64  # A model counts as untrained if nothing has written to it for this many steps.
_UNTRAINED = (
    "The optimizer does not train the model that a MonotoneConstraint holds, so the constraint has "
    "no effect. If that model was copied or replaced, build the constraint afterwards, on the "
    "module that is being trained. If it is frozen, unfreeze it and give it to the optimizer."
)
_SAVED_PART = "_saved_part"  # This attribute of a constraint holds PEFT's wrapper and a path in it.
_FOLLOWERS: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_replacements(constraint: Any) -> None:
    """Keeps `constraint.model` up to date from now on.

    If the model is replaced by an unrelated module, `constraint.model_was_replaced` is set instead.
    """
    _FOLLOWERS.add(constraint)


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    members = submodules(parent)  # For a scripted module, this mapping has no `get`.
    old = members[name] if name in members else None  # noqa: SIM401
    if old is None or old is new or not _FOLLOWERS:
        return
    paths = {id(module): path for path, module in old.named_modules()}
    for constraint in list(_FOLLOWERS):
        if (path := paths.get(id(constraint.model))) is None:
            continue
        constraint.__dict__.pop(_SAVED_PART, None)
        if path and _is_saved_copy(new, old):
            constraint.__dict__[_SAVED_PART] = new, path
            _follow_active_adapter(constraint)
        elif not path and _takes_over(new, old):
            constraint.__dict__["model"] = new  # This avoids registering a submodule.
        elif not any(module is constraint.model for module in new.modules()):
            constraint.model_was_replaced = True


def _is_saved_copy(new: nn.Module, old: nn.Module) -> bool:
    """Whether `new` is PEFT's wrapper that trains copies of `old`."""
    return submodules(new).get("original_module") is old and "modules_to_save" in submodules(new)


def _takes_over(new: nn.Module, old: nn.Module) -> bool:
    """Whether PEFT has wrapped `old` in `new`, or has unwrapped `new` from `old`."""
    if _is_saved_copy(new, old) or submodules(new).get("base_layer") is old:
        return True
    was_peft = "original_module" in submodules(old) or "base_layer" in submodules(old)
    return was_peft and any(module is new for module in old.modules())


def _follow_active_adapter(constraint: Any) -> None:
    """Points a constraint on a part of a saved module at the active adapter's copy of that part."""
    wrapper, path = constraint.__dict__[_SAVED_PART]
    for adapter in wrapper.active_adapters[:1]:
        if adapter in wrapper.modules_to_save:
            constraint.__dict__["model"] = wrapper.modules_to_save[adapter].get_submodule(path)


register_module_module_registration_hook(_on_registration)


class TrainingCheck:
    """Notices a constraint on a model that nothing trains, such as the original of a copy."""

    def __init__(self) -> None:
        self._steps = 0
        self._suspects: list[tuple[Any, tuple[int, float]]] = []  # Each has its `_fingerprint`.

    def after_step(self, groups: list[dict[str, Any]], constraints: Sequence[Any]) -> None:
        """Raises if a model has been replaced, or if nothing has trained it for many steps."""
        self._steps += 1
        for constraint in constraints:
            if _SAVED_PART in constraint.__dict__:
                _follow_active_adapter(constraint)
            if constraint.model_was_replaced:
                if _untrained_parameters(constraint, groups):
                    raise RuntimeError(_UNTRAINED)
                constraint.model_was_replaced = False
        if self._steps == 1:
            for constraint in constraints:
                if outside := _untrained_parameters(constraint, groups):
                    self._suspects.append((constraint, _fingerprint(outside)))
        elif self._steps == _PATIENCE:  # By now, another optimizer would have stepped them.
            suspects, self._suspects = self._suspects, []
            for constraint, before in suspects:
                outside = _untrained_parameters(constraint, groups)
                if outside and _fingerprint(outside) == before and _matters(constraint, outside):
                    raise RuntimeError(_UNTRAINED)


def _matters(constraint: Any, parameters: list[Tensor]) -> bool:
    """Whether it is a mistake that nothing trains these parameters of the constraint's model.

    A model may be frozen on purpose, which is fine as long as it meets the constraint.
    """
    if any(p.requires_grad for p in parameters):
        return any(p.grad is not None for p in parameters)
    return bool((constraint.violation_rate > constraint.alpha).any())


def _untrained_parameters(constraint: Any, groups: list[dict[str, Any]]) -> list[Tensor]:
    """Returns the model's parameters, if the optimizer holds none of them."""
    model = constraint.model
    if not constraint.requirements or fsdp.is_sharded(model):
        return []
    optimized = {id(p) for group in groups for p in group["params"]}
    parameters = parameters_of(model)
    return parameters if optimized.isdisjoint(map(id, parameters)) else []


def _fingerprint(parameters: list[Tensor]) -> tuple[int, float]:
    """Changes with any step: one at a learning rate of zero, or one that writes through `data`."""
    checksum = sum(p.detach().double().abs().sum().item() for p in parameters)
    return sum(map(version, parameters)), checksum
