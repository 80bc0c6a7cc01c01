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

from monofast._compat import submodules
from monofast.distributed import fsdp

_PATIENCE = 64  # steps
_UNTRAINED = (
    "The optimizer does not train the model that a MonotoneConstraint holds, so the constraint has "
    "no effect. If that model was copied or replaced, build the constraint afterwards, on the "
    "module that is being trained."
)
_FOLLOWERS: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_replacements(constraint: Any) -> None:
    """From now on, updates `constraint.model`, or sets `constraint.model_was_replaced`."""
    _FOLLOWERS.add(constraint)


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    members = submodules(parent)  # of a scripted module, a mapping that has no `get`
    old = members[name] if name in members else None  # noqa: SIM401
    if old is None or old is new or not _FOLLOWERS:
        return
    paths = {id(module): path for path, module in old.named_modules()}
    for constraint in list(_FOLLOWERS):
        if (path := paths.get(id(constraint.model))) is None:
            continue
        if (successor := _successor(old, new, path)) is not None:
            constraint.__dict__["model"] = successor  # and not as a submodule
        elif not any(module is constraint.model for module in new.modules()):
            constraint.model_was_replaced = True


def _successor(old: nn.Module, new: Any, path: str) -> nn.Module | None:
    """What computes, once `new` stands in the place of `old`, what lay at `path` inside it."""
    if submodules(new).get("original_module") is old and "modules_to_save" in submodules(new):
        return new.modules_to_save[new.active_adapters[0]].get_submodule(path) if path else new
    if path:
        return None
    wraps = submodules(new).get("base_layer") is old
    was_peft = "original_module" in submodules(old) or "base_layer" in submodules(old)
    return new if wraps or (was_peft and any(module is new for module in old.modules())) else None


register_module_module_registration_hook(_on_registration)


class TrainingCheck:
    """Notices a constraint on a model that nothing trains, such as the original of a copy."""

    def __init__(self) -> None:
        self._steps = 0
        self._suspects: list[tuple[list[Tensor], float]] = []  # parameters, and their checksum

    def after_step(self, groups: list[dict[str, Any]], constraints: Sequence[Any]) -> None:
        """Raises if a model has been replaced, or if it collects gradients and never moves."""
        self._steps += 1
        for constraint in constraints:
            if constraint.model_was_replaced:
                if _untrained_parameters(constraint, groups):
                    raise RuntimeError(_UNTRAINED)
                constraint.model_was_replaced = False
        if self._steps == 1:
            for constraint in constraints:
                outside = _untrained_parameters(constraint, groups)
                if learning := [p for p in outside if p.grad is not None]:
                    self._suspects.append((learning, _checksum(learning)))
        elif self._steps == _PATIENCE:  # another optimizer may be in charge of them
            suspects, self._suspects = self._suspects, []
            for learning, before in suspects:
                pushed = any(p.grad is not None and p.grad.any() for p in learning)
                if pushed and _checksum(learning) == before:
                    raise RuntimeError(_UNTRAINED)


def _untrained_parameters(constraint: Any, groups: list[dict[str, Any]]) -> list[Tensor]:
    """The model's parameters, if the optimizer holds none of them."""
    model = constraint.model
    if not constraint.requirements or not isinstance(model, nn.Module) or fsdp.is_sharded(model):
        return []
    optimized = {id(p) for group in groups for p in group["params"]}
    parameters: list[Tensor] = list(model.parameters())
    return parameters if optimized.isdisjoint(map(id, parameters)) else []


def _checksum(parameters: list[Tensor]) -> float:
    return sum(p.detach().double().abs().sum().item() for p in parameters)
