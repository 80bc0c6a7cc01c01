"""Holds a constraint's buffers, and moves, saves and loads them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monofast import _compat
from monofast.layers.initialised import Initialised, is_pretrained
from monofast.ops.backend import is_traced
from monofast.ops.dual.accumulator import DualAccumulator
from monofast.ops.dual.arguments import SOURCES
from monofast.ops.index import ConstraintIndex
from monofast.spec.monotone import Requirement, constrained_outputs
from monofast.spec.tensors import acc_dtype
from monofast.training import rounding

FORMAT_VERSION = 2
"""The version of the saved buffers. docs/large-models.md describes them."""

# These buffers identify the constraint. Loading compares them, and never overwrites them.
_IDENTITY = ("format_version", "constrained", "source_kinds")
_RESTORED = (*_IDENTITY, "box", "pinned", "counter")


class ConstraintState(Initialised):
    """The buffers of a `MonotoneConstraint`, and the tensors that are derived from them.

    Floating-point buffers stay in float32 or float64, whatever the model's dtype.

    Weight averaging writes to every buffer, which truncates the integers and turns the ends of an
    empty box into NaN. It calls no hook, so the damage is undone when the buffers are next used.
    """

    mu: Tensor
    t: Tensor
    first_mu: Tensor
    violation_rate: Tensor
    box: Tensor
    pinned: Tensor
    output_scale: Tensor
    counter: Tensor
    _half_loaded = False  # `from_pretrained` has begun to assign buffers, and has not finished

    def __init__(
        self,
        requirements: tuple[Requirement, ...],
        out_features: int,
        sources: list[int],
        t: float,
        box: Tensor,
        seed: int,
        like: Tensor,
    ) -> None:
        super().__init__()
        self.requirements, self._sources = requirements, sources
        self.in_features, self.out_features = box.shape[1], out_features
        self._first_t, self._bounds, self._seed = t, box, seed
        self._buffers.update(self._first_values())  # accelerate's `register_buffer` drops values
        self._place(like.device, acc_dtype(like.dtype))
        if like.is_meta or torch.get_default_device().type == "meta":
            self._expect_empty_tensors()

    def _first_values(self) -> dict[str, Tensor]:
        """Returns the value of every buffer before the first step."""
        shape = (len(self._sources), len(self.requirements))
        with torch.device("cpu"), torch.inference_mode(False):
            return {
                "format_version": torch.tensor(FORMAT_VERSION),
                "constrained": torch.tensor(self.requirements, dtype=torch.int64).view(-1, 3),
                "source_kinds": torch.tensor(self._sources),
                "mu": torch.zeros(shape, dtype=torch.float64),
                "t": torch.full(shape, self._first_t, dtype=torch.float64),
                "first_mu": torch.zeros(shape, dtype=torch.float64),
                "violation_rate": torch.zeros(shape, dtype=torch.float64),
                "box": self._bounds.clone(),
                "pinned": self._bounds[0].isfinite().to(torch.uint8),
                "output_scale": torch.zeros(2, self.out_features, dtype=torch.float64),
                "counter": torch.tensor([self._seed, 0]),
            }

    def reset_parameters(self) -> None:
        """Returns to the state before the first step, with the same bounds and seed."""
        super().reset_parameters()
        self.discard()

    def discard(self) -> None:
        """Forgets the backward passes since the last step, as `zero_grad` forgets gradients."""
        self.accumulator.discard()

    # Moving

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the buffers, and rebuilds the derived, unsaved tensors on the same device."""
        if device.type == "meta":  # the buffers keep real values while the model is on meta
            device = torch.device("cpu")
        self._move_buffers(device, dtype)
        with torch.inference_mode(False):
            self._index = ConstraintIndex.of(self.requirements, self.out_features, dtype, device)
            constrained = {feature for _, feature, _ in self.requirements}
            free = [feature not in constrained for feature in range(self.in_features)]
            self._free = torch.tensor(free, dtype=torch.uint8, device=device)
            # The kernels see only the outputs that have a constraint, and number them in order.
            ranks = {output: i for i, output in enumerate(constrained_outputs(self.requirements))}
            outputs = [ranks[output] for output, _, _ in self.requirements]
            self._outputs = torch.tensor(outputs, dtype=torch.int32, device=device)
            self.accumulator = DualAccumulator(self.mu, len(ranks), self.in_features)
        self._source_names = tuple(SOURCES[code] for code in self._sources)
        self._placed = self.mu.device, dtype

    def _move_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            for name, buffer in self._buffers.items():
                self._buffers[name] = None if buffer is None else _moved(buffer, device, dtype)
            first = self._first_values()
            self._exact = {name: _moved(first[name], device, dtype) for name in _RESTORED}
        self._restore()

    @property
    def _placement(self) -> tuple[torch.device, torch.dtype]:
        """The buffers' device and dtype. Every use reads this first, so it also restores them."""
        self._restore_if_written()
        return self._placed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ConstraintState":
        # `fn` either works in place, as for `share_memory`, or only tells us the new device and
        # dtype. We discard the tensors that it returns, because those from `to_empty` have no
        # values, and those in half precision would lose small dual steps.
        kept = dict(self._buffers)
        try:
            super()._apply(fn, recurse)
            like = self.mu
        finally:
            self._buffers.update(kept)
        if (like.device, acc_dtype(like.dtype)) != self._placed:
            self._place(like.device, acc_dtype(like.dtype))
        return self

    # Averaging

    def _restore(self) -> None:
        """Undoes what averaging does to the buffers, and changes nothing else."""
        state: dict[str, Any] = self._buffers
        self._seen_version = _compat.version(state["constrained"])
        if self._half_loaded:
            return
        # Write through `data`, so that a pending backward pass sees no new version of a tensor.
        found = {name: state[name].data for name in _RESTORED}
        exact = {name: self._exact[name].to(found[name].device) for name in _RESTORED}
        for name in _IDENTITY:
            found[name].copy_(exact[name])
        rounding.restore_box(found["box"], found["pinned"], exact["box"])
        rounding.restore_seed(found["counter"][:1], exact["counter"][:1])

    def _restore_if_written(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        sentinel: Any = self._buffers["constrained"]  # only weight averaging writes to this one
        if _compat.version(sentinel) != self._seen_version and not is_traced():
            self._restore()

    def __getattr__(self, name: str) -> Any:
        if name in _RESTORED and "_seen_version" in self.__dict__:
            self._restore_if_written()
        return super().__getattr__(name)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        self._restore_if_written()  # a parent's `buffers()` calls no other method of ours
        return super().named_modules(*arguments, **options)

    # Saving and loading

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not is_traced():
            self._restore()  # unconditionally, since a write through `data` bumps no version
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # Return copies, so that a checkpoint that is loaded in place is still checked.
            for name in _IDENTITY:
                destination[prefix + name] = destination[prefix + name].clone()

    def check_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Raises if `state` was saved by a constraint with other signs, sources or shapes."""
        state = upgraded(state, prefix)
        for name, own in self._own_tensors().items():
            saved = state.get(prefix + name)
            if saved is None:
                continue
            if name in _IDENTITY:
                if rounding.stands_for(saved, self._exact[name]):
                    continue
                found, expected = saved.tolist(), self._exact[name].tolist()
            elif saved.shape == own.shape:
                continue
            else:
                found, expected = [*saved.shape], [*own.shape]
            if name == "format_version":
                raise ValueError(
                    f"the saved constraint has format version {found}, and this monofast reads "
                    f"versions 1 to {expected}; upgrade monofast to load it"
                )
            raise ValueError(
                f"the saved state is for other constraints: its {name} is {found}, not {expected}. "
                "Build the constraint as the saved one was built, or leave its keys out."
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        self.check_state_dict(state_dict, prefix)
        state_dict.update(upgraded(state_dict, prefix))
        self._restore_if_written()
        for name in self._exact.keys() - {"box"}:
            if (saved := state_dict.get(prefix + name)) is not None:
                exact = self._exact[name]
                state_dict[prefix + name] = (
                    exact.clone() if name in _IDENTITY else rounding.as_integers(saved, exact)
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._adopt_bounds_and_seed()
        self._move_buffers(*self._placed)  # `assign=True` brings the saved device and dtype
        self.discard()

    def _adopt_bounds_and_seed(self) -> None:
        """Takes the bounds and the seed from the buffers that have just been loaded."""
        state: dict[str, Any] = self._buffers
        self._bounds = rounding.pinned_bounds(state["box"], state["pinned"])
        with torch.inference_mode(state["pinned"].is_inference()):
            state["pinned"].data.copy_(self._bounds[0].isfinite())  # a cast may have overflowed
        self._seed, self._half_loaded = int(state["counter"][0]), False

    def __setattr__(self, name: str, value: Any) -> None:
        # `from_pretrained` loads by assignment, and assigns empty memory for a missing key.
        if isinstance(value, Tensor) and is_pretrained(value) and name in self._buffers:
            self.check_state_dict({name: value})
            self._half_loaded = True
        elif name in _IDENTITY:
            self._expect_empty_tensors()
        if name not in _IDENTITY:
            # The kernels update the buffers' memory, which must therefore hold the values.
            super().__setattr__(name, value.resolve_neg() if type(value) is Tensor else value)

    def _finish_pretrained(self) -> None:
        if self._maybe_empty or self._half_loaded:
            super()._finish_pretrained()
            self._adopt_bounds_and_seed()
            self._place(self.mu.device, acc_dtype(self.mu.dtype))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "constraints" in state:  # format version 1 had other names, and saved derived state
            state = {**state, "requirements": state["constraints"]}
            for name in ("constraints", "ledger", "_table", "_placement"):
                state.pop(name, None)
        super().__setstate__(state)
        buffers = state["_buffers"]
        if "_bounds" not in state:  # pickled by a release that kept these in the buffers only
            self._first_t = min(buffers["t"].flatten().tolist(), default=0.0)
            self._adopt_bounds_and_seed()
        self._bounds = self._bounds.cpu()  # `map_location` may have moved it
        self._buffers = {**self._first_values(), **upgraded(buffers)}
        self._place(buffers["mu"].device, buffers["mu"].dtype)


def upgraded(state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a constraint's entries of `state`, upgraded to the current format version."""
    own = {key: value for key, value in state.items() if key.startswith(prefix)}
    version = own.get(prefix + "format_version")
    if version is None or not rounding.stands_for(version, torch.tensor(1, device="cpu")):
        return own
    own[prefix + "format_version"] = torch.full_like(version, FORMAT_VERSION)
    if (mu := own.get(prefix + "mu")) is not None:
        # The next step takes `mu` as its first value. The rate is unknown, so it starts from the
        # worst one, and no checkpoint looks clean by mistake.
        own.setdefault(prefix + "first_mu", torch.zeros_like(mu))
        own.setdefault(prefix + "violation_rate", torch.ones_like(mu))
    return own


def _moved(buffer: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    own = dtype if buffer.is_floating_point() else buffer.dtype
    return buffer.resolve_neg().to(
        device, own, copy=buffer.is_inference()
    )  # inference tensors are read-only
