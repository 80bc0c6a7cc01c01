"""The optimizer wrapper that adds the steps of `t` and `mu`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.compiler import is_compiling
from torch.optim import Optimizer

from monofast.sharded import in_process_group
from monofast.training.constraint import MonotoneConstraint
from monofast.training.replicas import Replicas

# Distributed checkpoints drop unknown top-level keys, and keep what the first group holds.
_STATE_KEY = "monofast_constraints"
_SET_BY_GRAD_SCALER = ("grad_scale", "found_inf")


def _of_inner(name: str) -> Any:
    """A property, since an alias goes stale when the wrapped optimizer loads a state."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class PrimalDual(Optimizer):
    """Steps `optimizer`, and then `t` and `mu` of each constraint.

    The dual step uses the forward passes that have been backpropagated since the last step, so it
    costs no second pass; several are averaged with the weights that they had in the loss. Under DDP
    and FSDP2 so are the ranks', by one collective.
    """

    param_groups = _of_inner("param_groups")
    state = _of_inner("state")
    defaults = _of_inner("defaults")
    _replicas: Replicas | None = None  # found at the first step, when any wrapping has been done

    def __init__(self, optimizer: Optimizer, *constraints: MonotoneConstraint) -> None:
        # Optimizer.__init__ is left out: the groups, state and hooks are the wrapped optimizer's.
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
            )
        for constraint in constraints:
            if not isinstance(constraint, MonotoneConstraint):
                raise TypeError(
                    f"constraints must be MonotoneConstraints, got {type(constraint).__name__}"
                )
        if len(set(constraints)) < len(constraints):
            raise ValueError("constraints lists the same constraint twice")
        if isinstance(optimizer, PrimalDual):
            raise TypeError("optimizer is a PrimalDual already; give all constraints to one")
        self.optimizer = optimizer
        self.constraints = constraints

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "constraints": self.constraints}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"PrimalDual({', '.join(map(repr, (self.optimizer, *self.constraints)))})"

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` reads this, and if it is false skips a step by not calling `step`.

        That is the only sign of a skipped step, whose passes must not count toward the next one.
        """
        supported = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        if not supported:
            self._set_ledgers_aside()
        return supported

    def _set_ledgers_aside(self) -> None:
        for constraint in self.constraints:
            constraint.ledger.set_aside()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        inner = self.optimizer
        scaling = {
            name: self.__dict__[name] for name in _SET_BY_GRAD_SCALER if name in self.__dict__
        }
        inner.__dict__.update(scaling)
        try:
            loss = inner.step() if closure is None else inner.step(self._last_counts(closure))
        finally:
            for name in scaling:
                del inner.__dict__[name]
        self._step_constraints(scaling.get("found_inf"))
        return loss

    def _last_counts(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """`closure`, of whose evaluations only the last one reaches the dual step."""
        evaluated = False

        def evaluate() -> Any:
            nonlocal evaluated
            if evaluated:  # the first may complete a batch that was being accumulated
                self._set_ledgers_aside()
            evaluated = True
            return closure()

        return evaluate

    def _step_constraints(self, found_inf: Tensor | None) -> None:
        if is_compiling():  # as a decorator, this would slow the eager step
            return torch.compiler.disable(self._step_constraints)(found_inf)
        used = True
        if in_process_group():
            for constraint in self.constraints:
                used &= constraint.ledger.close() or not constraint.constraints
            if self._replicas is None or self._replicas.world is not dist.group.WORLD:
                self._replicas = Replicas(self.optimizer, self.constraints)
            self._replicas.share(found_inf)
        for constraint in self.constraints:
            used &= constraint.step(found_inf)
        # Distributed checkpoints make a step at a rate of 0, only to create the optimizer's state.
        if not used and any(group.get("lr", 1) != 0 for group in self.param_groups):
            warnings.warn(
                "PrimalDual.step found no backward pass through a constraint, so it was not "
                "enforced. Add constraint(x) to the loss before calling backward().",
                stacklevel=3,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        inner = self.optimizer
        if set_to_none and getattr(inner.zero_grad, "__func__", None) is Optimizer.zero_grad:
            # The same, without the profiler range that costs as much as a small constraint.
            for group in inner.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            inner.zero_grad(set_to_none)
        for constraint in self.constraints:
            constraint.ledger.discard()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with the constraints' in its first parameter group."""
        state = self.optimizer.state_dict()
        state["param_groups"][0][_STATE_KEY] = [dict(c.state_dict()) for c in self.constraints]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads everything, or raises and loads nothing."""
        groups = [dict(group) for group in state_dict["param_groups"]]
        saved = groups[0].pop(_STATE_KEY, [])
        if len(saved) != len(self.constraints):
            raise ValueError(
                f"state_dict holds {len(saved)} constraints, but this optimizer has "
                f"{len(self.constraints)}; a plain optimizer's state goes to "
                "`.optimizer.load_state_dict`"
            )
        for constraint, state in zip(self.constraints, saved, strict=True):
            constraint.check_state_dict(state)
            if odd := state.keys() ^ constraint.state_dict().keys():
                raise ValueError(
                    f"state_dict has missing or unknown constraint keys: {sorted(odd)}"
                )
        self.optimizer.load_state_dict({**state_dict, "param_groups": groups})
        for constraint, state in zip(self.constraints, saved, strict=True):
            constraint.load_state_dict(state)
