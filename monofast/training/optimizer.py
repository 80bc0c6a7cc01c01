"""The optimizer wrapper that adds the steps of `t` and `mu`."""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from monofast.distributed.fsdp import in_process_group
from monofast.distributed.sync import Replicas
from monofast.training.constraint import MonotoneConstraint
from monofast.training.replacement import TrainingCheck
from monofast.training.state import upgraded

# Distributed checkpoints drop unknown top-level keys, and keep what the first group holds.
_STATE_KEY = "monofast_constraints"
_SET_BY_GRAD_SCALER = ("grad_scale", "found_inf")


def _of_inner(name: str) -> Any:
    """Returns a property, since an alias goes stale when the wrapped optimizer loads a state."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class PrimalDual(Optimizer):
    """An optimizer that steps another one, and then `mu`, `t` and the box of each constraint.

    The dual step uses the backward passes since the last step, so it costs no second pass. Several
    passes are averaged with the weights that they had in the loss, and under DDP and FSDP2 so are
    those of the ranks. Everything else, such as `param_groups`, is the wrapped optimizer's.

    A hook that is registered here surrounds both steps, or sees the whole state dict. A hook on the
    wrapped optimizer surrounds only that optimizer's part.

    Args:
        optimizer: Any `torch.optim.Optimizer`, which steps the weights.
        *constraints: The `MonotoneConstraint`s whose terms are in the loss.

    Attributes:
        optimizer: The wrapped optimizer.
        constraints: The constraints.

    Raises:
        TypeError: If an argument has the wrong type, or `optimizer` is a `PrimalDual` already.
        ValueError: If a constraint is given twice.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        >>> constraint = mf.MonotoneConstraint(model, {0: +1})
        >>> optimizer = mf.PrimalDual(torch.optim.Adam(model.parameters()), constraint)
        >>> x, y = torch.rand(128, 4), torch.rand(128, 1)
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     (nn.functional.mse_loss(model(x), y) + constraint(x)).backward()
        ...     optimizer.step()
    """

    param_groups = _of_inner("param_groups")
    state = _of_inner("state")
    defaults = _of_inner("defaults")
    _replicas: Replicas | None = None  # found at the first step, when any wrapping has been done
    _stepped_groups: tuple[Any, ...] = ()  # the parameter groups since the last dual step

    def __init__(self, optimizer: Optimizer, *constraints: MonotoneConstraint) -> None:
        # Optimizer.__init__ is left out: the groups and the state are the wrapped optimizer's.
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
        self.__setstate__({"optimizer": optimizer, "constraints": constraints})

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "constraints": self.constraints}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer: Optimizer = state["optimizer"]
        self.constraints: tuple[MonotoneConstraint, ...] = state["constraints"]
        self._training_check = TrainingCheck()
        for event in ("step", "state_dict", "load_state_dict"):
            for moment in ("pre", "post"):
                setattr(self, f"_optimizer_{event}_{moment}_hooks", OrderedDict())

    def __repr__(self) -> str:
        return f"PrimalDual({', '.join(map(repr, (self.optimizer, *self.constraints)))})"

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` whether `step` handles an overflow itself.

        If it does not, `GradScaler` skips a step by not calling `step`. Its reading this property
        is then the only sign of a step whose passes must not count toward the next one, so they
        are stashed. Any other reader changes nothing. Returning True for every optimizer would
        avoid this, but Lightning then refuses to clip gradients.
        """
        supported = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        if not supported and isinstance(sys._getframe(1).f_locals.get("self"), GradScaler):
            self._stash_passes()
        return supported

    def _stash_passes(self) -> None:
        for constraint in self.constraints:
            constraint.accumulator.stash()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the wrapped optimizer's step, with all the arguments, and then the dual step.

        It warns if a constraint has had no backward pass since the last step.

        Returns:
            What the wrapped optimizer's step returns.

        Raises:
            RuntimeError: If nothing trains a constraint's model, or DDP's ranks have drifted apart.
        """
        args = (self, *args)  # as torch shows them to hooks
        for pre_hook in self._optimizer_step_pre_hooks.values():
            args, kwargs = pre_hook(self, args, kwargs) or (args, kwargs)
        scaling = {
            name: self.__dict__[name] for name in _SET_BY_GRAD_SCALER if name in self.__dict__
        }
        loss = self._step_weights(args[1:], kwargs, scaling)
        self._step_constraints(scaling.get("found_inf"))
        for post_hook in self._optimizer_step_post_hooks.values():
            post_hook(self, args, kwargs)
        return loss

    def _step_weights(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], scaling: dict[str, Any]
    ) -> Any:
        if args and callable(args[0]):
            args = (self._last_counts(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._last_counts(kwargs["closure"])}
        inner = self.optimizer
        inner.__dict__.update(scaling)
        try:
            return inner.step(*args, **kwargs)
        finally:
            for name in scaling:
                del inner.__dict__[name]

    def _last_counts(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `closure` so that only its last evaluation reaches the dual step."""
        evaluated = False

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluated
            if evaluated:  # the first may complete a batch that was being accumulated
                self._stash_passes()
            evaluated = True
            return closure(*args, **kwargs)

        return evaluate

    def _step_constraints(self, found_inf: Tensor | None) -> None:
        if is_dynamo_compiling():  # as a decorator, this would slow the eager step
            return torch.compiler.disable(self._step_constraints)(found_inf)
        groups = self.optimizer.param_groups
        used = True
        for constraint in self.constraints:
            used &= constraint.accumulator.finalize() or not constraint.requirements
        if not used and self._continues_step(groups):
            self._stepped_groups += tuple(groups)
            return
        self._stepped_groups = tuple(groups)
        for constraint in self.constraints:
            constraint.measure_loss_scale(groups)
        if in_process_group():
            if self._replicas is None or self._replicas.world is not dist.group.WORLD:
                self._replicas = Replicas(self.optimizer, self.constraints)
            self._replicas.synchronize(found_inf)
        for constraint in self.constraints:
            constraint.commit(found_inf)
        self._training_check.after_step(groups, self.constraints)
        # Distributed checkpoints make a step at a rate of 0, only to create the optimizer's state.
        if not used and any(group.get("lr", 1) != 0 for group in groups):
            warnings.warn(
                "PrimalDual.step found no backward pass through a constraint, so it was not "
                "enforced. Add constraint(x) to the loss before calling backward().",
                stacklevel=3,
            )

    def _continues_step(self, groups: list[dict[str, Any]]) -> bool:
        """Whether these are further groups of one step, as DeepSpeed's ZeRO takes them in turn."""
        done = {id(p) for group in self._stepped_groups for p in group["params"]}
        return bool(done) and not any(id(p) in done for group in groups for p in group["params"])

    def zero_grad(self, set_to_none: bool = True, **kwargs: Any) -> None:
        """Clears the gradients, and the constraints' record of the passes that made them."""
        inner = self.optimizer
        is_torchs = getattr(inner.zero_grad, "__func__", None) is Optimizer.zero_grad
        if set_to_none and is_torchs and not kwargs:
            # What torch does, without the profiler range that adds 5% to a small model's step.
            for group in inner.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            inner.zero_grad(set_to_none, **kwargs)
        for constraint in self.constraints:
            constraint.accumulator.discard()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns the wrapped optimizer's state, with the constraints' in its first group."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        saved = [dict(constraint.state_dict()) for constraint in self.constraints]

        def add_constraints(_: Optimizer, state: dict[str, Any]) -> None:
            state["param_groups"][0][_STATE_KEY] = saved

        # As a hook, since the wrapped optimizer's own hooks may give the state another form.
        with self.optimizer.register_state_dict_post_hook(add_constraints, prepend=True):
            state = self.optimizer.state_dict(*args, **kwargs)
        if "param_groups" in state:  # an optimizer with a `state_dict` of its own runs no hooks
            add_constraints(self, state)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Loads the state of the wrapped optimizer and of the constraints.

        Raises:
            ValueError: If the state is for other constraints. Nothing is loaded then.
        """
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved: list[list[dict[str, Any]]] = []

        def take_constraints(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
            if saved:
                return state
            groups = [dict(group) for group in state["param_groups"]]
            saved.append(self._checked(groups[0].pop(_STATE_KEY, [])))
            return {**state, "param_groups": groups}

        if "param_groups" in state_dict:
            state_dict = take_constraints(self, state_dict)
        with self.optimizer.register_load_state_dict_pre_hook(take_constraints):
            self.optimizer.load_state_dict(state_dict, *args, **kwargs)
        for constraint, state in zip(self.constraints, saved[0], strict=True):
            constraint.load_state_dict(state)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _checked(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Raises unless every constraint can load its part of `saved`."""
        if len(saved) != len(self.constraints):
            raise ValueError(
                f"state_dict holds {len(saved)} constraints, but this optimizer has "
                f"{len(self.constraints)}; a plain optimizer's state goes to "
                "`.optimizer.load_state_dict`"
            )
        for constraint, state in zip(self.constraints, saved, strict=True):
            constraint.check_state_dict(state)
            if odd := upgraded(state).keys() ^ constraint.state_dict().keys():
                raise ValueError(
                    f"state_dict has missing or unknown constraint keys: {sorted(odd)}"
                )
        return saved
