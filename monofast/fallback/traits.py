"""Finds out how a model must be probed, by calling it a few times."""

import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monofast import _compat
from monofast.distributed.fsdp import in_process_group
from monofast.fallback.checkpointing import ends_of_graph
from monofast.fallback.layout import Layout
from monofast.fallback.memory import notes_on
from monofast.fallback.sweeps import Model, check_output, needs_vjp
from monofast.fallback.watcher import UnfitModel, Watcher, not_repeatable, rows_mix, sources_of

Columns = tuple[int, ...]

_TRIAL_ROWS = 16
_LARGEST_LEAK = 0.1  # A smaller fraction of a gradient may be rounding in half precision.
# A model can change, so it is inspected again: on calls 1, 2, 4 and so on, then at this interval.
_LONGEST_INTERVAL = 256


class Traits(NamedTuple):
    """What an inspection found."""

    axes: tuple[int, ...] = ()
    """The axis of the samples in the input and in the output. Empty for a row-wise model."""
    discrete: Columns = ()
    """The columns that need finite differences, because the output may jump in them.

    These are all the columns if the model is scripted or has no usable second derivative.
    """
    without_gradient: Columns = ()
    """The discrete columns that have no partials at all."""
    uses_batch_norm: bool = False
    """Whether the model runs batch norm, or instance norm with running statistics."""
    looked_up: Columns = ()
    """The columns without a gradient that the model tests for equality with its own levels."""
    is_random: bool = False
    """Whether the output is random even in eval mode, as it is with Monte Carlo dropout."""

    def layout(self, x: Tensor) -> Layout:
        if not self.axes:
            return Layout()
        axis, output_axis = self.axes
        return Layout((*x.shape[:axis], *x.shape[axis + 1 : -1]), axis, output_axis)


def traits_of(model: Model, x: Tensor) -> Traits:
    """The traits of `model`, which is in eval mode, on input like `x`."""
    if torch.compiler.is_compiling():  # The callers keep series out of compiled code.
        return Traits()
    entry = notes_on(model).setdefault((x.ndim, x.shape[-1]), [0, None])  # calls, and traits
    if needs_vjp() or x.numel() == 0 or x.is_meta or type(x) not in (Tensor, nn.Parameter):
        if entry[1] is None and x.ndim > 2 and needs_vjp():
            raise RuntimeError(
                "Under torch.func, monofast cannot tell whether this model treats the rows of a "
                f"{x.ndim}-D input alone. Flatten x to [rows, features] if it does, or else make "
                "the same call once outside the transform."
            )
        return entry[1] or Traits()
    calls = entry[0] + 1
    if calls & (calls - 1) == 0 or calls % _LONGEST_INTERVAL == 0:
        entry[1] = inspect(model, x)
    entry[0] = calls
    return entry[1]


def forget(model: Model) -> None:
    """Makes the next call inspect `model` afresh."""
    notes_on(model).clear()


def parameters_of(model: Model) -> list[Tensor]:
    """Returns a module's parameters, or those that a function used when it was last inspected."""
    if isinstance(model, nn.Module):
        return list(model.parameters())
    references = notes_on(model).get("parameters", ())
    return [p for reference in references if (p := reference()) is not None]


def inspect(model: Model, x: Tensor) -> Traits:
    """Inspects `model` on `x`, and leaves no trace in the caller's graph or random numbers.

    Raises:
        ValueError: If the model mixes the samples of a batch, or if its output is not repeatable.
    """
    with (
        _compat.without_dispatch_modes(),  # A selective checkpoint would record these calls.
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        x = x.detach().clone()
        rows = x.reshape(-1, x.shape[-1])
        # The model may refuse the first input, if it needs this whole batch or needs flat rows.
        first, second = (x, rows) if x.ndim > 2 else (rows[:_TRIAL_ROWS], rows)
        try:
            trial = _Trial(model, first)
        except UnfitModel:
            raise
        except Exception as error:
            try:
                trial = _Trial(model, second)
            except Exception:
                raise error from None
        # FSDP computes with other parameters than those that the optimizer holds.
        if not isinstance(model, nn.Module) and trial.y.grad_fn and not in_process_group():
            used = [end for end in ends_of_graph(trial.y) if isinstance(end, nn.Parameter)]
            notes_on(model)["parameters"] = [*map(weakref.ref, used)]
        return trial.traits()


class _Trial:
    """One watched forward pass, and the further passes that are compared with it.

    All passes draw the same random numbers, so that a random module can be compared with itself.
    """

    def __init__(self, model: Model, x: Tensor) -> None:
        self.model, self.x, self.watcher = model, x.requires_grad_(), Watcher()
        with restored_rng(x), self.watcher:
            y = model(x.clone())
        check_output(y, len(x) if x.ndim == 2 else None)
        self.y: Tensor = y

    def traits(self) -> Traits:
        is_module, is_random = isinstance(self.model, nn.Module), self._is_random()
        if is_random and not is_module:
            raise not_repeatable()
        discrete, without_gradient, looked_up = self._discrete_columns()
        if _agree(self._call(self.x), self.y):
            axes = () if self._is_row_wise() else self._sample_axes()
        elif is_module and not discrete:  # It has its own generator, so passes cannot be compared.
            axes = (0, 0) if self.x.ndim > 2 else ()
        else:
            raise not_repeatable()
        uses_batch_norm = self.watcher.uses_batch_norm
        return Traits(axes, discrete, without_gradient, uses_batch_norm, looked_up, is_random)

    def _call(self, x: Tensor) -> Any:
        return self._forward(x)[1]

    def _forward(self, x: Tensor) -> tuple[Tensor, Any]:
        """Returns a new leaf with the values of `x`, and the model's output on that leaf."""
        leaf = x.detach().requires_grad_()
        with restored_rng(x):
            return leaf, self.model(leaf.clone())

    def _is_random(self) -> bool:
        """Whether the output depends on numbers that the model draws from torch's generators."""
        with restored_rng(self.x):
            before = _rng_states(self.x)
            first = self.model(self.x.clone())
            if all(map(torch.equal, before, _rng_states(self.x))):
                return False
            return not torch.equal(first.nan_to_num(), self.model(self.x.clone()).nan_to_num())

    def _discrete_columns(self) -> tuple[Columns, Columns, Columns]:
        """Returns the fields `discrete`, `without_gradient` and `looked_up` of the traits."""
        every = tuple(range(self.x.shape[-1]))
        modules = self.model.modules() if isinstance(self.model, nn.Module) else [self.model]
        scripted = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
        # The watcher cannot see inside TorchScript.
        opaque = any(isinstance(m, scripted) for m in modules) or self._lacks_second_derivative()
        discrete = every if opaque else self._columns_behind(self.watcher.lost)
        smooth = self._columns_behind([self.y]) if discrete else ()
        without_gradient = tuple(column for column in discrete if column not in smooth)
        matched = self._columns_behind(self.watcher.matched) if without_gradient else ()
        return discrete, without_gradient, tuple(c for c in without_gradient if c in matched)

    def _columns_behind(self, values: list[Tensor]) -> Columns:
        mask = sources_of(values, self.x)
        return tuple(mask.flatten(0, -2).any(0).nonzero().flatten().tolist())

    def _lacks_second_derivative(self) -> bool:
        """Whether the model can be trained on its output, but not on its partials.

        Torch has no second derivative for `hardsigmoid`, for example. One infinite partial, as
        `sqrt` has at zero, turns the gradient of all the other partials into NaN.
        """
        x, y = self._forward(self.x)
        if not y.requires_grad:
            return False
        upstream = torch.ones_like(y, requires_grad=True)
        try:
            (first,) = torch.autograd.grad(y, x, upstream, create_graph=True, allow_unused=True)
            if first is None:
                return False
            second, _ = torch.autograd.grad(first.sum(), (upstream, x), allow_unused=True)
        except RuntimeError:
            return self._gradient(self.x, Tensor.sum) is not None
        return second is None or bool(y.isfinite().all() & ~first.isfinite().all())

    def _gradient(self, x: Tensor, reduce: Model) -> Tensor | None:
        """The gradient of `reduce(model(x))` in `x`, or None if autograd cannot compute it."""
        x, y = self._forward(x)
        try:
            return torch.autograd.grad(reduce(y), x)[0]
        except RuntimeError:
            return None

    def _is_row_wise(self) -> bool:
        """Whether flattening the input into rows changes nothing, now or after more training."""
        x, y, rows = self.x, self.y, self.x.flatten(0, -2)
        if x.ndim == 2:
            if len(x) > 1 and self._output_axis(x, 0) != 0:
                raise rows_mix("one row's output changed when the other rows did")
            return True
        try:
            flat = check_output(self._call(rows), len(rows))
            if self._output_axis(rows, 0) != 0:
                return False
        except Exception:  # The model needs the shape that it was given.
            return False
        if not isinstance(self.model, nn.Module) and y.shape[-1] == x.shape[-1] > flat.shape[1]:
            return True  # A formula such as `x[:, 0] * x[:, 1]` has mistaken steps for features.
        if y.shape[: x.ndim - 1] != x.shape[:-1] or y.numel() != flat.numel():
            return False
        y = y.reshape(flat.shape)
        return _agree(flat, y) and bool(sources_of([y[len(y) // 2]], x).any(-1).sum() <= 1)

    def _sample_axes(self) -> tuple[int, int]:
        for axis in range(self.x.ndim - 1):
            if (output_axis := self._output_axis(self.x, axis)) is not None:
                return axis, output_axis
        raise rows_mix("along every axis, one sample's output changed when the others did")

    def _output_axis(self, x: Tensor, axis: int) -> int | None:
        """The output's axis that matches `axis`, if the samples along it are independent."""
        x = x.detach()
        try:
            if x.shape[axis] == 1:
                x = torch.cat([x.flip([*range(x.ndim - 1)]), x], axis)
            count = x.shape[axis]
            before = self._call(x)
            # The middle sample replaces all others, which reveals mixing in either direction.
            after = self._call(x.narrow(axis, count // 2, 1).expand_as(x).contiguous())
        except RuntimeError:
            if x.shape == self.x.shape:
                raise
            return None  # This axis has a fixed size.
        for own in sorted(range(before.ndim), key=lambda own: own != axis):
            agrees = before.shape[own] == count and _agree(before, after, own, count // 2)
            if agrees and not self._gradient_leaks(x, axis, own):
                return own
        return None

    def _gradient_leaks(self, x: Tensor, axis: int, output_axis: int) -> bool:
        """Whether the middle sample's output has a gradient in the other samples.

        This finds the mixing that a large offset or half precision hides in the output's values.
        """
        middle = x.shape[axis] // 2
        gradient = self._gradient(x, lambda y: y.select(output_axis, middle).flatten()[-1])
        if gradient is None:
            return False
        sizes = gradient.float().nan_to_num(0, 0, 0).abs().movedim(axis, 0).flatten(1).sum(1)
        return bool(sizes[middle] > 0 and sizes.sum() > (1 + _LARGEST_LEAK) * sizes[middle])


def restored_rng(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context that puts back the states of the CPU's generator and of the one beside `x`."""
    return torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type)


def _rng_states(x: Tensor) -> list[Tensor]:
    own = [] if x.is_cpu else [torch.get_device_module(x.device).get_rng_state(x.device)]
    return [torch.get_rng_state(), *own]


def _agree(first: Tensor, second: Tensor, axis: int | None = None, index: int = 0) -> bool:
    """Whether two outputs agree to half their digits, everywhere or at `index` of `axis`."""
    first, second = first.detach(), second.detach()
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * first.nan_to_num(0, 0, 0).abs().max()
    wrong = (first - second).abs() > tolerance
    return not (wrong if axis is None else wrong.select(axis, index)).any()
